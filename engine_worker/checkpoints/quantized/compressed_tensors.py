"""The checkpoints of llm-compressor: [output, input], as eight-bit floats, as int8, or packed along the inputs."""

import re
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field, PositiveInt, field_validator

from engine_worker.checkpoints.quantized.fp8 import FP8_TYPES, as_grid, scaled_floats
from engine_worker.checkpoints.quantized.scheme import (
    FLOAT_TYPES,
    Module,
    Scheme,
    codes_of,
    integer_type,
    scaled_integers,
)
from engine_worker.checkpoints.reader import Region, Shape
from engine_worker.quantization.code_types import CodeType
from engine_worker.quantization.quantize import Weights
from engine_worker.quantization.stored_types import IN_A_LAYER, StoredTypes

_Format = Literal["pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"]


class _Rounding(BaseModel):
    num_bits: Literal[4, 8] = 8
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block"] = "tensor"
    group_size: int = -1
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    actorder: str | bool = False

    @property
    def code_type(self) -> CodeType:
        is_scattered = self.actorder in (True, "group", "dynamic")
        return integer_type(self.num_bits, self.symmetric, self.block_size[1], is_scattered)

    @property
    def block_size(self) -> Shape:
        return self.block_structure or (1, self.group_size)


class _Group(BaseModel):
    targets: tuple[str, ...]
    weights: _Rounding | None = None
    format: _Format | None = None


class _Sparsity(BaseModel):
    format: Literal["dense"] = "dense"


class CompressedTensors(Scheme):
    tensors = (
        *("weight", "weight_packed", "weight_shape", "weight_scale", "weight_zero_point", "weight_g_idx"),
        *("input_scale", "input_zero_point", "output_scale", "output_zero_point"),
    )

    format: _Format = "pack-quantized"
    config_groups: dict[str, _Group] = Field(default_factory=dict)
    ignore: tuple[str, ...] = ()
    sparsity_config: _Sparsity = _Sparsity()
    transform_config: dict[str, Any] = Field(default_factory=dict)

    @field_validator("transform_config")
    @classmethod
    def _refuse_transforms(cls, given: dict[str, Any]) -> dict[str, Any]:
        if given:
            raise ValueError("rotations, such as QuIP's and SpinQuant's, are not supported")
        return given

    @property
    def stored_types(self) -> StoredTypes:
        """A layer that a group names comes before those of the class `Linear`."""
        typed = [(group.targets, group.weights.code_type) for group in self.config_groups.values() if group.weights]
        named = [(self.ignore, None), *typed]
        rules = [("|".join(map(_pattern, names)), kind) for names, kind in named if names]
        return *rules, *((IN_A_LAYER, kind) for targets, kind in typed if "Linear" in targets)

    def read(self, module: Module, shape: Shape, region: Region) -> Weights | None:
        (outputs, inputs), (rows, columns) = shape, region
        roundings = [group.weights for group in self.config_groups.values() if group.weights]
        block_sizes = [each.block_size for each in roundings]
        if is_packed := "weight_packed" in module:
            bits = 8 if module.get("weight_packed", "int32").shape[-1] == -(-inputs // 4) else 4
            words = module.get("weight_packed", "int32", shape=(outputs, -(-inputs * bits // 32)))
            codes = codes_of(words[rows], bits, columns)
        elif "weight" not in module or module.tensors["weight"].dtype.name in FLOAT_TYPES:
            return None
        elif module.tensors["weight"].dtype.name in FP8_TYPES:
            return scaled_floats(module, shape, region, block_sizes)
        else:
            levels = module.get("weight", "int8", shape=shape)[region]
            bits = max((each.num_bits for each in roundings), default=8)
            codes = levels.view(np.uint8) + np.uint8(2 ** (bits - 1))

        scales = as_grid(module.get("weight_scale", *FLOAT_TYPES))
        own = module.blocks(len(scales), outputs, rows, [size for size, _ in block_sizes])
        if "weight_g_idx" in module:
            groups = module.listed_groups("weight_g_idx", scales.shape[1], inputs, columns)
        else:
            groups = module.blocks(scales.shape[1], inputs, columns, [size for _, size in block_sizes])
        zeros = np.full((len(own), scales.shape[1]), 2 ** (bits - 1))
        if "weight_zero_point" in module or (roundings and not any(each.symmetric for each in roundings)):
            stored = module.get("weight_zero_point", "int8", "int32")
            if is_packed and stored.dtype == np.int32:  # along the outputs
                stored = module.get("weight_zero_point", "int32", shape=(-(-outputs * bits // 32), scales.shape[1]))
                zeros = codes_of(stored.T, bits, rows).T
            else:
                zeros += stored.reshape(scales.shape)[own]
        return scaled_integers(bits, codes, zeros, scales[own], groups)


def _pattern(target: str) -> str:
    return f"(?:{target[3:]})" if target.startswith("re:") else f"{re.escape(target)}$"
