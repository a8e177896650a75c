"""Eight-bit floats, with a scale for each block, each output or the whole tensor."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import PositiveInt

from engine_worker.checkpoints.quantized.scheme import FLOAT_TYPES, Module, Scheme, skipping
from engine_worker.checkpoints.reader import Region, Shape
from engine_worker.quantization.code_types import INT8
from engine_worker.quantization.quantize import Weights
from engine_worker.quantization.stored_types import IN_A_LAYER, StoredTypes

FP8_TYPES = ("float8_e4m3fn", "float8_e5m2")


class Fp8(Scheme):
    tensors = ("weight", "weight_scale", "weight_scale_inv", "input_scale", "activation_scale")

    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    modules_to_not_convert: tuple[str, ...] = ()
    ignored_layers: tuple[str, ...] = ()
    store_dtype: Literal["fp8"] = "fp8"

    @property
    def stored_types(self) -> StoredTypes:
        return *skipping(self.modules_to_not_convert + self.ignored_layers), (IN_A_LAYER, INT8)

    def read(self, module: Module, shape: Shape, region: Region) -> Weights | None:
        if "weight" not in module or module.tensors["weight"].dtype.name in FLOAT_TYPES:
            return None
        return scaled_floats(module, shape, region, [self.weight_block_size] if self.weight_block_size else [])


def scaled_floats(module: Module, shape: Shape, region: Region, block_sizes: Sequence[Shape]) -> np.ndarray:
    values = module.get("weight", *FP8_TYPES, shape=shape)[region].astype(np.float32)
    # Despite its name, `weight_scale_inv` multiplies too.
    part = "weight_scale_inv" if "weight_scale_inv" in module else "weight_scale"
    scales = as_grid(module.get(part, *FLOAT_TYPES, "float8_e8m0fnu"))
    rows, columns = (
        module.blocks(scales.shape[axis], shape[axis], region[axis], [each[axis] for each in block_sizes])
        for axis in range(2)
    )
    return values * scales[rows].astype(np.float32)[:, columns]


def as_grid(scales: np.ndarray) -> np.ndarray:
    """Those for a tensor or for its outputs may have fewer than two axes."""
    return scales.reshape(scales.shape[0] if scales.ndim else 1, -1)
