"""Opens a device, or picks a target, by its name."""

import re
from pathlib import Path

import tvm

from engine_worker.config import DEVICE_PATTERN, EngineConfig
from engine_worker.devices.cpu import CpuDevice, CpuTarget
from engine_worker.devices.device import Device, Target
from engine_worker.devices.gpu import GpuTarget
from engine_worker.errors import Fixable, loading
from engine_worker.kernels.cpu.processors import PROCESSORS
from engine_worker.kernels.gpu.hardware import cuda_gpu


def open_device(device: str | tvm.runtime.Device, config: EngineConfig, threads: int, groups: int = 1) -> Device:
    """Never falls back to the CPU: `auto` means CUDA wherever an NVIDIA GPU is present."""
    name = device if isinstance(device, str) else str(device).replace("cpu:0", "cpu")
    if not re.match(DEVICE_PATTERN, name):
        raise ValueError(f"the device {name!r} is not supported; use auto, cpu, cuda or cuda:N")
    if name == "cpu" or (name == "auto" and not any(Path("/dev").glob("nvidia[0-9]*"))):
        return CpuDevice(threads, groups)
    with loading("library"):
        try:
            from engine_worker.devices.cuda import CudaDevice
        except ImportError as error:
            remedy = 'install the extra with pip install ".[cuda]", or set the device to cpu'
            raise Fixable(f"CUDA support is missing ({error})", remedy) from error
        return CudaDevice(int(name.partition(":")[2] or 0), config)


def target_named(name: str) -> Target:
    if gpu := re.fullmatch(r"sm_([0-9]{2,3})(-plain)?", name):
        return GpuTarget(cuda_gpu(int(gpu[1]), tensor_cores=not gpu[2]))
    processors = {processor.name: processor for processor in PROCESSORS}
    if name not in processors:
        raise Fixable(f"there is no target {name!r}", f"use {', '.join(processors)}, or a GPU's such as sm_90")
    return CpuTarget(processors[name])
