"""Describes the GPU, and measures its memory bandwidth. It only reads the card's settings."""

import subprocess
from contextlib import suppress
from importlib.metadata import version

import numpy as np
from cuda.bindings import runtime

from engine_worker.compiler.cubins import checked
from gpu_kit.contents import ROOT, Contents, attention_library
from gpu_kit.results import Unavailable, attempt, record
from gpu_kit.stages.gpu import KitDevice
from gpu_kit.tools import find_tool

SETTINGS = ("driver_version", "power.limit", "clocks.max.sm", "clocks.max.memory", "memory.used")


def run(contents: Contents) -> None:
    record("machine", **{name: version(name) for name in ("apache-tvm", "cuda-bindings")})
    with attempt("nvidia-smi"), suppress(Unavailable):
        command = [find_tool("nvidia-smi"), f"--query-gpu={','.join(SETTINGS)}", "--format=csv,noheader"]
        output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=15).stdout
        record("machine", **dict(zip(SETTINGS, output.splitlines()[0].split(", "), strict=True)))

    device = KitDevice()
    gpu = checked(runtime.cudaGetDeviceProperties(0))
    record(
        "machine",
        gpu=gpu.name.partition(b"\0")[0].decode(),
        gpus=checked(runtime.cudaGetDeviceCount()),
        target=device.target.name,
        multiprocessors=gpu.multiProcessorCount,
        memory_mib=gpu.totalGlobalMem >> 20,
        l2_mib=gpu.l2CacheSize >> 20,
        cuda_driver=checked(runtime.cudaDriverGetVersion()),
    )
    with device.in_use():
        size = 2 * contents.plan.rotated_bytes
        block = np.random.default_rng(0).integers(256, size=2**16, dtype=np.uint8)
        source, target = (device.repeated(block, size) for _ in range(2))
        timing = device.time(lambda: device.copy(source.data_ptr(), target.data_ptr(), size), 1, contents.plan.repeats)
        record("machine", copy_gb_per_s=round(2 * size / timing["microseconds"] / 1000, 3))  # read and written
        library = device.functions(ROOT / attention_library(device.target.name))
        record("machine", compiled_by=str(library["toolchain"]()))
