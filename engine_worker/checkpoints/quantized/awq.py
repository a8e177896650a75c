"""AutoAWQ's layout: [input, output], with eight outputs in each word, the even ones first."""

from typing import Annotated, Literal

import numpy as np
from pydantic import AliasChoices, BeforeValidator, Field

from engine_worker.checkpoints.quantized.scheme import (
    FLOAT_TYPES,
    Module,
    Scheme,
    integer_type,
    scaled_integers,
    skipping,
)
from engine_worker.checkpoints.reader import Region, Shape, unpacked
from engine_worker.quantization.quantize import Weights
from engine_worker.quantization.stored_types import IN_A_LAYER, StoredTypes

NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]
_Gemm = Annotated[Literal["gemm"], BeforeValidator(lambda name: str(name).lower())]


class Awq(Scheme):
    tensors = ("qweight", "qzeros", "scales")

    bits: Literal[4] = Field(default=4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: int = Field(default=128, validation_alias=AliasChoices("group_size", "q_group_size"))
    version: _Gemm = "gemm"
    format: _Gemm = "gemm"  # its later name
    zero_point: Literal[True] = True
    modules_to_not_convert: tuple[str, ...] = ()

    @property
    def stored_types(self) -> StoredTypes:
        return *skipping(self.modules_to_not_convert), (IN_A_LAYER, integer_type(self.bits, False, self.group_size))

    def read(self, module: Module, shape: Shape, region: Region) -> Weights | None:
        if "qweight" not in module:
            return None
        (outputs, inputs), (rows, columns) = shape, region
        zeros = module.get("qzeros", "int32")
        scales = module.get("scales", *FLOAT_TYPES, shape=(len(zeros), outputs))
        zeros = module.get("qzeros", "int32", shape=(len(zeros), outputs // 8))
        words = module.get("qweight", "int32", shape=(inputs, outputs // 8))
        groups = module.blocks(len(scales), inputs, columns, [self.group_size])
        return scaled_integers(self.bits, _rows(words[columns], rows), _rows(zeros, rows), scales[:, rows].T, groups)


def _rows(words: np.ndarray, rows: slice) -> np.ndarray:
    """As [output, input]."""
    first = rows.start // 8
    nibbles = unpacked(words[:, first : -(-rows.stop // 8), None], 4)[..., NIBBLE_OF_OUTPUT]
    return nibbles.reshape(len(words), -1).T[rows.start - 8 * first : rows.stop - 8 * first]
