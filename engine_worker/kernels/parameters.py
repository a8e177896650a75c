"""What operations take besides activations. It is plain data, so describing a model needs no compiler."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias

import numpy as np

from engine_worker.constants import GROUP, TILE
from engine_worker.quantization.formats import WeightFormat

Activation: TypeAlias = Literal["silu", "gelu", "gelu_pytorch_tanh", "quick_gelu"]
PoolingMode: TypeAlias = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@dataclass(frozen=True)
class WeightSlice:
    """A rectangle of a checkpoint's matrix. Rows and columns past its end read as zeros."""

    name: str
    shape: tuple[int, int]  # of the whole matrix
    rows: range
    columns: range
    is_transposed: bool = False  # a `Matrix` then has its columns as outputs, and its rows as inputs

    @property
    def outputs(self) -> int:
        return len(self.columns if self.is_transposed else self.rows)

    @property
    def inputs(self) -> int:
        return len(self.rows if self.is_transposed else self.columns)

    @classmethod
    def of_rows(cls, name: str, shape: tuple[int, int], rows: range) -> "WeightSlice":
        return cls(name, shape, rows, range(shape[1]))

    @classmethod
    def of_columns(cls, name: str, shape: tuple[int, int], columns: range) -> "WeightSlice":
        return cls(name, shape, range(shape[0]), columns)


@dataclass(frozen=True)
class VectorSlice:
    """Part of a checkpoint's vector. Items past its end read as zeros."""

    name: str
    size: int  # of the whole vector
    items: range

    @classmethod
    def whole(cls, name: str, size: int) -> "VectorSlice":
        return cls(name, size, range(size))


@dataclass(frozen=True)
class Matrix:
    """[outputs, inputs], both whole groups. Its slices are stacked. If interleaved, each pair alternates by group."""

    slices: tuple[WeightSlice, ...]
    format: WeightFormat
    is_interleaved: bool = False
    is_rotated: bool = False  # its weights and inputs are both turned, as `quantization/rotation.py` describes

    @property
    def shape(self) -> tuple[int, ...]:
        """As packed: [tiles, groups, elements of a weight block]."""
        outputs = sum(each.outputs for each in self.slices)
        return outputs // TILE, self.slices[0].inputs // GROUP, self.format.block[0]

    @property
    def dtype(self) -> str:
        return self.format.block[1]


@dataclass(frozen=True)
class Vector:
    """Floats that are never quantized: its slices one after another, plus `offset`."""

    slices: tuple[VectorSlice, ...]
    offset: float = 0
    rows: int | None = None  # if set, it is reshaped to this many rows
    is_interleaved: bool = False  # as for a `Matrix`

    dtype: ClassVar[str] = "float32"

    @property
    def shape(self) -> tuple[int, ...]:
        size = sum(len(each.items) for each in self.slices)
        return (self.rows, size // self.rows) if self.rows else (size,)


Parameter = Matrix | Vector


def size_in_bytes(parameter: Parameter) -> int:
    return math.prod(parameter.shape) * np.dtype(parameter.dtype).itemsize
