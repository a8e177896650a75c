"""Compiles a Relax module for a GPU, real or simulated, to test its kernels without an engine."""

import tempfile
from pathlib import Path

from engine_worker.compiler.cubins import cuda_as_cubins
from engine_worker.compiler.passes import write_library
from engine_worker.runtime import load_module, virtual_machine


def build_for(device, module):
    """Returns the module's functions, by name."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "library.so"
        write_library(module, device.targets[0], "g++", path)
        with cuda_as_cubins():
            return virtual_machine(load_module(path), device.tvm_device)
