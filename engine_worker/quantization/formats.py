"""The formats of weights: a type, and a layout in memory. Packing them needs no compiler.

A matrix is [tile of 32 outputs, group of 32 inputs, weight block], and each kind of device orders a tile its own way.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import ClassVar

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np

from engine_worker.constants import GROUP, STRIP, TILE
from engine_worker.errors import FixableError
from engine_worker.quantization.code_types import INT4, INT5, INT8, CodeType, common_type
from engine_worker.quantization.planes import Planes
from engine_worker.quantization.quantize import Weights, as_floats, quantize
from engine_worker.quantization.stored_types import StoredTypes, stored_type

WeightType = str | CodeType  # a float type, or a type of code


class Sensitivity(IntEnum):
    """How much rounding a matrix costs the model, for each of its weights."""

    LOW = 0
    MEDIUM = 1
    HIGH = 2


# For each quantization, the type of a matrix by its sensitivity.
WEIGHT_TYPES: dict[str, tuple[WeightType, ...]] = {
    "q0f32": ("float32",) * 3,
    "q0f16": ("float16",) * 3,
    "q0bf16": ("bfloat16",) * 3,
    "q8": (INT8,) * 3,
    "q4": (INT4, INT5, INT8),
}
STORED = "stored"  # the quantization that keeps the types of a quantized checkpoint


@dataclass(frozen=True)
class WeightFormat(ABC):
    type: WeightType

    beside_codes: ClassVar[WeightType]  # for the matrices that a quantized checkpoint has as floats

    @property
    @abstractmethod
    def block(self) -> tuple[int, str]:
        """The element count and element type of one weight block."""

    @abstractmethod
    def pack(self, matrix: Weights) -> np.ndarray:
        """Quantizes and lays out a matrix, or any range of its tiles."""


class GpuWeightFormat(WeightFormat):
    """A tile is two strips of 16 outputs, one after the other, each in the order that a warp's lanes read it.

    A fragment is what one `mma` takes: a strip's weights for eight 32-bit words of inputs. Lane `4 * g + t` holds four
    registers of it, and register `2 * k + o` is word `4 * k + t` of output `8 * o + g`. A strip has, for each group:

    - floats: [fragment, lane, register]
    - 8 bits: [lane, fragment, register, half] bytes, and then the scales
    - 4 bits: [lane, fragment, half, register] nibbles, low one first, and then the scales
    - 5 bits: the same nibbles, the fifth bits as [pair of lanes, half, lane, fragment, register], and then the scales

    Codes are widened to 16 bits, so a register has two halves. Scales are float16, as [g, o]. Any offsets follow
    them, in the same order.
    """

    beside_codes = "bfloat16"  # as codes are widened to, so that all matmuls take one type of activations

    @property
    def block(self) -> tuple[int, str]:
        if isinstance(self.type, CodeType):
            return self.type.bits * TILE + self.type.group_floats * TILE // 2, "int32"
        return GROUP * TILE * np.dtype(self.type).itemsize // 4, "int32"

    def pack(self, matrix: Weights) -> np.ndarray:
        if isinstance(self.type, CodeType):
            strips = _pack_strips(matrix, self.type)
        else:
            weights = as_floats(matrix).astype(self.type)
            strips = _as_words(_fragments(weights, 4 // weights.itemsize))
        return strips.reshape(len(matrix) // TILE, -1, self.block[0])


class CpuWeightFormat(WeightFormat):
    """The outputs of a weight block lie side by side, one for each lane. A tile is then split over planes."""

    beside_codes = INT8

    @property
    def planes(self) -> Planes:
        """A slice is one word of codes, or one float, of every output."""
        if isinstance(self.type, CodeType):
            return Planes(self.type.bits, 4 * TILE, tail_size=2 * TILE * self.type.group_floats)
        return Planes(GROUP, TILE)

    @property
    def block(self) -> tuple[int, str]:
        # TVM would rewrite every use of a bfloat16, so those are kept as their bits.
        element = "uint8" if isinstance(self.type, CodeType) else "uint16" if self.type == "bfloat16" else self.type
        return self.planes.block_size, element

    def pack(self, matrix: Weights) -> np.ndarray:
        if isinstance(self.type, CodeType):
            return self.planes.arrange(_pack_codes(matrix, self.type))
        weights = as_floats(matrix).astype(self.type).view(self.block[1])
        return self.planes.arrange(_tiled(weights.reshape(len(matrix), -1, GROUP)))


@dataclass(frozen=True)
class Formats:
    """What a quantization means on one kind of device."""

    quantization: str
    layout: type[WeightFormat] = GpuWeightFormat
    stored: StoredTypes = ()
    kv_cache_dtype: str = "auto"

    def __post_init__(self) -> None:
        if self.kv_cache_dtype != "auto" and not self.attends_in_integers:
            here = f"the quantization {self.quantization}" if self.layout is CpuWeightFormat else "a GPU"
            cause = f"kv_cache_dtype {self.kv_cache_dtype} is for q8, q4 or a quantized checkpoint on a CPU"
            raise FixableError(f"{cause}, not for {here}", "set kv_cache_dtype to auto")

    @property
    def name(self) -> str:
        return self.quantization + ("" if self.kv_cache_dtype == "auto" else f"-kv-{self.kv_cache_dtype}")

    def weights(self, sensitivity: Sensitivity = Sensitivity.LOW, tensors: Iterable[str] = ()) -> WeightFormat:
        """Of a matrix that is made of these tensors of the checkpoint."""
        if self.quantization != STORED:
            return self.layout(WEIGHT_TYPES[self.quantization][sensitivity])
        kinds = {stored_type(self.stored, name) for name in tensors}
        codes = set(filter(None, kinds))
        return self.layout(common_type(codes) if codes and None not in kinds else self.layout.beside_codes)

    @property
    def rounds_activations(self) -> bool:
        """Whether every matmul takes them in 8 bits, with weights that are quantized here."""
        return self.layout is CpuWeightFormat and self.quantization in ("q8", "q4")

    @property
    def attends_in_integers(self) -> bool:
        return self.layout is CpuWeightFormat and self.quantization in ("q8", "q4", STORED)

    @property
    def cache_dtype(self) -> str:
        """Of keys and values that are kept as floats."""
        return "float32" if self.quantization == "q0f32" else "float16"


def _fragments(weights: np.ndarray, per_word: int) -> np.ndarray:
    """From [output, input] to [strip, group, fragment, lane, register, part of the register]."""
    strips, fragments = len(weights) // STRIP, GROUP // per_word // 8
    split = weights.reshape(strips, 2, 8, -1, fragments, 2, 4, per_word)  # strip, o, g, group, fragment, k, t, part
    return split.transpose(0, 3, 4, 2, 6, 5, 1, 7).reshape(strips, -1, fragments, 32, 4, per_word)


def _as_words(items: np.ndarray) -> np.ndarray:
    """From [strip, group, ...] to [strip, group, word]."""
    return np.ascontiguousarray(items).reshape(*items.shape[:2], -1).view(np.int32)


def _tiled(items: np.ndarray) -> np.ndarray:
    """From [output, group, item] to weight blocks of [item, output]."""
    blocks = items.reshape(-1, TILE, *items.shape[1:]).transpose(0, 2, 3, 1)
    return np.ascontiguousarray(blocks).reshape(*blocks.shape[:2], -1)


def _pack_strips(matrix: Weights, kind: CodeType) -> np.ndarray:
    """[strip, group, word], as `GpuWeightFormat` describes."""
    quantized = quantize(matrix, kind)
    codes = _fragments(kind.codes(quantized.levels), 2).swapaxes(2, 3)  # strip, group, lane, fragment, register, half
    parts = [codes]
    if kind.bits < 8:
        nibbles = codes.swapaxes(-1, -2) & 15
        parts = [nibbles[..., 0::2] | nibbles[..., 1::2] << 4]
    if kind.bits == 5:
        fifths = (codes >> 4).reshape(*codes.shape[:2], 16, 16, 2).swapaxes(-1, -2)
        parts.append(np.packbits(fifths, axis=-1, bitorder="little"))
    parts += [each.reshape(len(codes), 2, 8, -1).transpose(0, 3, 2, 1) for each in quantized.group_floats]
    return np.concatenate([_as_words(part) for part in parts], axis=-1)


def _pack_codes(matrix: Weights, kind: CodeType) -> np.ndarray:
    """Weight blocks of bytes: [word, output, 4], a float16 scale for each output, and then any offset for each.

    A word holds the 8-bit codes of one quad (four inputs), or the nibbles of two quads, the first in the low bits.
    Five-bit codes have one more word, in whose bytes bit n is the fifth bit of quad n.
    """
    quantized = quantize(matrix, kind)
    words: np.ndarray
    words = quads = kind.codes(quantized.levels).view(np.uint32)
    if kind.bits < 8:
        nibbles = quads & np.uint32(0x0F0F0F0F)
        words = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
    if kind.bits == 5:
        fifths = (quads >> 4 & 0x01010101) << np.arange(quads.shape[-1], dtype=np.uint32)
        words = np.concatenate([words, np.bitwise_or.reduce(fifths, axis=-1, keepdims=True)], axis=-1)
    parts = [words, *(each[..., None] for each in quantized.group_floats)]
    return np.concatenate([_tiled(part).view(np.uint8) for part in parts], axis=-1)
