"""Runs the CUDA path on the CPU: kernels, TVM's CUDA runtime, graphs and NCCL. See docs/development.md."""

from tests.cudasim.installation import environment, install, is_installed, open_device, uninstall
from tests.cudasim.native import configure, configured, take_fault, why_unavailable
from tests.cudasim.observation import Call, record

__all__ = [
    "Call",
    "configure",
    "configured",
    "environment",
    "install",
    "is_installed",
    "open_device",
    "record",
    "take_fault",
    "uninstall",
    "why_unavailable",
]
