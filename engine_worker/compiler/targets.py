"""The kinds of hardware to compile for."""

import re

from engine_worker.config import QUANTIZATION_BY_DTYPE, Quantization
from engine_worker.errors import FixableError
from engine_worker.kernels.cpu.processors import PROCESSORS, Processor
from engine_worker.kernels.gpu.hardware import cuda_gpu
from engine_worker.kernels.target import CompileTarget
from engine_worker.models.architectures.base import Architecture


def default_quantization(target: CompileTarget, model: Architecture) -> Quantization:
    return "q8" if isinstance(target, Processor) else QUANTIZATION_BY_DTYPE.get(model.dtype, "q0f32")


def target_named(name: str) -> CompileTarget:
    if gpu := re.fullmatch(r"sm_([0-9]{2,3})(-plain)?", name):
        return cuda_gpu(int(gpu[1]), tensor_cores=not gpu[2])
    processors = {processor.name: processor for processor in PROCESSORS}
    if name not in processors:
        raise FixableError(f"there is no target {name!r}", f"use {', '.join(processors)}, or a GPU's such as sm_90")
    return processors[name]
