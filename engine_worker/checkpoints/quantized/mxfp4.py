"""gpt-oss's experts: four-bit floats, and a power of two for each 32. A stack is [expert, output, group, byte]."""

import numpy as np

from engine_worker.checkpoints.quantized.scheme import Module, Scheme
from engine_worker.checkpoints.reader import Region, Shape, narrowed, unpacked
from engine_worker.constants import GROUP
from engine_worker.quantization.code_types import E2M1
from engine_worker.quantization.quantize import Quantized, Weights
from engine_worker.quantization.stored_types import IN_A_LAYER, StoredTypes


class Mxfp4(Scheme):
    tensors = ("blocks", "scales")

    @property
    def stored_types(self) -> StoredTypes:
        return ((rf"{IN_A_LAYER}\d+\.mlp\.experts\.", E2M1),)

    def read(self, module: Module, shape: Shape, region: Region) -> Weights | None:
        if "blocks" not in module:
            return None
        shape, region = narrowed(shape, region, GROUP)
        pairs = module.get("blocks", "uint8", shape=(*shape, GROUP // 2))[region]
        return scaled_e2m1(unpacked(pairs, 4), module.get("scales", "uint8", shape=shape)[region])


def scaled_e2m1(codes: np.ndarray, exponents: np.ndarray) -> Quantized:
    """An exponent is 127 too high, and one more is taken off since the levels are doubled."""
    return Quantized(E2M1, E2M1.levels(codes), np.ldexp(np.float32(1), exponents.astype(np.int32) - 128))
