"""The GPUs that kernels are compiled for."""

from dataclasses import dataclass
from typing import Any

from engine_worker.kernels.target import CompileTarget
from engine_worker.quantization.formats import GpuWeightFormat

FIRST_WITH_TENSOR_CORES = 80  # older GPUs have them too, but not the instructions that the kernels use
# The most that one thread block can have, from the CUDA programming guide's table of compute capabilities.
SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}
LEAST_SHARED_KIB = 99  # for 8.6, 8.9 and 12.0, and assumed for any other


@dataclass(frozen=True)
class Gpu(CompileTarget):
    name: str
    capability: int  # 90 for 9.0
    has_tensor_cores: bool
    blocks_to_fill: int = 96  # with fewer thread blocks than this, much of a large GPU is idle

    ops_module = "engine_worker.kernels.gpu.ops"
    layout = GpuWeightFormat

    @property
    def options(self) -> dict[str, Any]:
        return {"kind": "cuda", "arch": f"sm_{self.capability}", "max_threads_per_block": 1024, "host": "llvm"}

    @property
    def shared_bytes(self) -> int:
        return 1024 * SHARED_KIB.get(self.capability, LEAST_SHARED_KIB)


def cuda_gpu(capability: int, *, tensor_cores: bool = True) -> Gpu:
    has_tensor_cores = tensor_cores and capability >= FIRST_WITH_TENSOR_CORES
    return Gpu(f"sm_{capability}" if has_tensor_cores else f"sm_{capability}-plain", capability, has_tensor_cores)
