"""Opens a device by its name."""

import re
from pathlib import Path

import tvm_ffi

from engine_worker.config import DEVICE_PATTERN, EngineConfig
from engine_worker.devices.cpu import CpuDevice
from engine_worker.devices.device import Device
from engine_worker.errors import FixableError, loading


def device_name(device: str | tvm_ffi.Device) -> str:
    name = device if isinstance(device, str) else str(device).replace("cpu:0", "cpu")
    if not re.match(DEVICE_PATTERN, name):
        raise ValueError(f"the device {name!r} is not supported; use auto, cpu, cuda or cuda:N")
    return name


def open_device(device: str | tvm_ffi.Device, config: EngineConfig, threads: int, groups: int = 1) -> Device:
    """Never falls back to the CPU: `auto` means CUDA wherever an NVIDIA GPU is present."""
    name = device_name(device)
    if name == "cpu" or (name == "auto" and not any(Path("/dev").glob("nvidia[0-9]*"))):
        with loading("library"):
            return CpuDevice(threads, groups, config.cpu_kind)
    with loading("library"):
        try:
            from engine_worker.devices.cuda import CudaDevice
        except ImportError as error:
            remedy = 'install the extra with pip install ".[cuda]", or set the device to cpu'
            raise FixableError(f"CUDA support is missing ({error})", remedy) from error
        return CudaDevice(int(name.partition(":")[2] or 0), config)
