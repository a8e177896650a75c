"""The GPUs that kernels are compiled for."""

from dataclasses import dataclass
from typing import Any

from engine_worker.kernels.target import CompileTarget
from engine_worker.quantization.formats import WeightFormat

FIRST_WITH_TENSOR_CORES = 80  # older ones have them too, but not the instructions that the kernels use


@dataclass(frozen=True)
class Gpu(CompileTarget):
    name: str
    capability: int  # 90 for 9.0
    has_tensor_cores: bool

    ops_module = "engine_worker.kernels.gpu.ops"
    layout = WeightFormat

    @property
    def options(self) -> dict[str, Any]:
        return {"kind": "cuda", "arch": f"sm_{self.capability}", "max_threads_per_block": 1024, "host": "llvm"}


def cuda_gpu(capability: int, *, tensor_cores: bool = True) -> Gpu:
    has_tensor_cores = tensor_cores and capability >= FIRST_WITH_TENSOR_CORES
    return Gpu(f"sm_{capability}" if has_tensor_cores else f"sm_{capability}-plain", capability, has_tensor_cores)
