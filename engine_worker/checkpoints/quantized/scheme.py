"""What the tools that quantize Transformers' checkpoints have in common."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from pydantic import BaseModel, ConfigDict

from engine_worker.checkpoints.reader import Region, Shape, check_shape, unpacked
from engine_worker.constants import GROUP
from engine_worker.errors import FixableError
from engine_worker.quantization.code_types import INT8, CodeType
from engine_worker.quantization.quantize import Quantized, Weights
from engine_worker.quantization.stored_types import StoredTypes

FLOAT_TYPES = ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Module:
    """A linear layer's tensors, by the last part of their names. They are mapped, so only what is indexed is read."""

    name: str
    tensors: Mapping[str, np.ndarray]

    def __contains__(self, part: str) -> bool:
        return part in self.tensors

    def get(self, part: str, *dtypes: str, shape: Shape | None = None) -> np.ndarray:
        if (tensor := self.tensors.get(part)) is None:
            raise ValueError(f"the checkpoint has no tensor {self.name}.{part}")
        if tensor.dtype.name not in dtypes:
            cause = f"{self.name}.{part} has the type {tensor.dtype.name}, which is not supported"
            raise FixableError(cause, f"use a checkpoint that has it in {' or '.join(dtypes)}")
        check_shape(f"{self.name}.{part}", tensor.shape, shape or tensor.shape)
        return tensor

    def blocks(self, count: int, size: int, items: slice, block_sizes: Iterable[int]) -> np.ndarray:
        """Which of an axis's `count` scales each item has. There is one for all, for each, or for each block."""
        fitting = [each for each in (size, 1, *block_sizes) if each > 0 and -(-size // each) == count]
        if not fitting:
            raise ValueError(f"{self.name} has {count} scales along {size} weights, which quantization_config denies")
        return np.arange(size)[items] // min(fitting, key=lambda each: size % each)

    def listed_groups(self, part: str, count: int, size: int, items: slice) -> np.ndarray:
        """Likewise, from a tensor that lists them."""
        groups = self.get(part, "int32", "int64", shape=(size,))
        if groups.min() < 0 or groups.max() >= count:
            raise ValueError(f"{self.name}.{part} names groups that have no scales")
        return groups[items]


class QuantizationConfig(BaseModel, ABC):
    """The fields of a `quantization_config`. A `Literal` field lists the only values that are supported."""

    model_config = ConfigDict(frozen=True)

    @property
    @abstractmethod
    def stored_types(self) -> StoredTypes: ...


class Scheme(QuantizationConfig):
    """A way to keep a quantized matrix in safetensors files."""

    # Of a layer. Those for quantizing activations are not read, since the kernels have their own way.
    tensors: ClassVar[tuple[str, ...]]

    @abstractmethod
    def read(self, module: Module, shape: Shape, region: Region) -> Weights | None:
        """None if this layer is not quantized."""


def skipping(names: Iterable[str]) -> StoredTypes:
    """A rule for modules whose names contain any of these. The router `gate` does not stand for `gate_proj`."""
    patterns = "|".join(re.escape(name).replace(r"\*", ".*") for name in names)
    return ((f".*(?:{patterns})(?!_proj)", None),) if patterns else ()


def integer_type(bits: int, is_symmetric: bool, group_size: int, is_scattered: bool = False) -> CodeType:
    """Weights whose groups are not made of ours are rounded again, in eight bits so that they lose little."""
    fits = bits == 4 and not is_scattered and (group_size < 0 or group_size % GROUP == 0)
    return CodeType(4, has_offsets=not is_symmetric) if fits else INT8


def codes_of(words: np.ndarray, bits: int, items: slice) -> np.ndarray:
    """Some of the codes that are packed along the last axis, low bits first."""
    per_word = 8 * words.itemsize // bits
    first = items.start // per_word
    codes = unpacked(words[..., first : -(-items.stop // per_word)], bits)
    return codes[..., items.start - first * per_word : items.stop - first * per_word]


def scaled_integers(bits: int, codes: np.ndarray, zeros: np.ndarray, scales: np.ndarray, groups: np.ndarray) -> Weights:
    """`(code - zero) * scale`. Zeros and scales are [row, group], and `groups` has each column's."""
    zeros, scales = zeros.astype(np.float32), scales.astype(np.float32)
    ours = groups[::GROUP]
    offsets = 2 ** (bits - 1) - zeros[:, ours]
    kind = CodeType(bits, has_offsets=bool(offsets.any()))
    if not np.array_equal(ours.repeat(GROUP), groups):
        return (codes - zeros[:, groups]) * scales[:, groups]
    levels = kind.levels(np.ascontiguousarray(codes)).reshape(*offsets.shape, GROUP)
    return Quantized(kind, levels, scales[:, ours], offsets if kind.has_offsets else None)
