"""GGML's types of tensor. Those with a scale for each 32 weights keep their integers, and the rest give floats."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from engine_worker.checkpoints.gguf.header import Tensor
from engine_worker.checkpoints.quantized.mxfp4 import scaled_e2m1
from engine_worker.checkpoints.reader import unpacked
from engine_worker.constants import GROUP
from engine_worker.quantization.code_types import E2M1, INT4, INT4_OFFSET, INT5, INT5_OFFSET, INT8, CodeType
from engine_worker.quantization.quantize import Quantized, Weights


def _half(blocks: np.ndarray, number: int) -> np.ndarray:
    """The float16 at this place in each block."""
    return blocks[..., 2 * number : 2 * number + 2].view(np.float16)[..., 0].astype(np.float32)


def _nibbles(pairs: np.ndarray) -> np.ndarray:
    """All the low halves come first."""
    return np.concatenate([pairs & 15, pairs >> 4], axis=-1)


def _small_blocks(kind: CodeType, blocks: np.ndarray) -> Quantized:
    """A scale, any minimum, any fifth bits, and the nibbles."""
    codes = _nibbles(blocks[..., -16:])
    if kind.bits == 5:
        codes |= unpacked(blocks[..., -20:-16], 1) << 4
    if kind.has_offsets:
        return Quantized.from_minimums(kind, codes, _half(blocks, 0), _half(blocks, 1))
    return Quantized(kind, kind.levels(codes), _half(blocks, 0))


def _k_blocks(kind: CodeType, blocks: np.ndarray) -> Quantized:
    """Eight groups: a unit of scales and one of minimums, six bits of each for a group, any fifth bits, the nibbles."""
    from gguf.quants import Q4_K

    rows = len(blocks)
    scales, minimums = (each.reshape(rows, -1, 8) for each in Q4_K.get_scale_min(blocks[..., 4:16].reshape(-1, 12)))
    codes = _nibbles(blocks[..., -128:].reshape(rows, -1, 4, GROUP)).reshape(rows, -1, 8, GROUP)
    if kind.bits == 5:
        codes |= unpacked(blocks[..., 16:48, None], 1).swapaxes(-1, -2) << 4
    scales, minimums = _half(blocks, 0)[..., None] * scales, -_half(blocks, 1)[..., None] * minimums
    by_group = codes.reshape(rows, -1, GROUP), scales.reshape(rows, -1), minimums.reshape(rows, -1)
    return Quantized.from_minimums(kind, *by_group)


class _Type(NamedTuple):
    held_as: CodeType | None
    integers: Callable[[np.ndarray], Quantized] | None = None  # from [row, block, byte]


TYPES = {
    "F32": _Type(None),
    "F16": _Type(None),
    "BF16": _Type(None),
    "Q8_0": _Type(INT8, lambda blocks: Quantized(INT8, blocks[..., 2:].view(np.int8), _half(blocks, 0))),
    "Q4_0": _Type(INT4, partial(_small_blocks, INT4)),
    "Q4_1": _Type(INT4_OFFSET, partial(_small_blocks, INT4_OFFSET)),
    "Q5_0": _Type(INT5, partial(_small_blocks, INT5)),
    "Q5_1": _Type(INT5_OFFSET, partial(_small_blocks, INT5_OFFSET)),
    "Q4_K": _Type(INT4_OFFSET, partial(_k_blocks, INT4_OFFSET)),
    "Q5_K": _Type(INT5_OFFSET, partial(_k_blocks, INT5_OFFSET)),
    "MXFP4": _Type(E2M1, lambda blocks: scaled_e2m1(_nibbles(blocks[..., 1:]), blocks[..., 0])),
    # These are rounded again, with at least two more bits, so that the new error is small beside their own.
    "Q2_K": _Type(INT4_OFFSET),
    "Q3_K": _Type(INT5),
    "Q6_K": _Type(INT8),
    "IQ4_NL": _Type(INT8),
    "IQ4_XS": _Type(INT8),
}


def read_rows(tensor: Tensor, rows: np.ndarray, columns: slice) -> Weights:
    """All axes but the last count as rows."""
    import gguf

    kind = gguf.GGMLQuantizationType[tensor.type]
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    *outer, width = tensor.shape
    # Mapped for each read, so that the pages of a large file do not pile up in this process.
    mapped = np.memmap(tensor.file, np.uint8, "r", tensor.offset, (math.prod(outer), width // size, block_bytes))
    first = columns.start // size
    blocks = np.ascontiguousarray(mapped[rows, first : -(-columns.stop // size)])
    start, stop = columns.start - first * size, columns.stop - first * size
    if (integers := TYPES[tensor.type].integers) and start % GROUP == stop % GROUP == 0:
        return integers(blocks).map(lambda each: np.ascontiguousarray(each[:, start // GROUP : stop // GROUP]))
    return gguf.dequantize(blocks.reshape(len(rows), -1), kind)[:, start:stop]
