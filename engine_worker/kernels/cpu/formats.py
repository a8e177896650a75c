"""How each weight format lies in memory, and how its products are summed.

A matrix is stored as [tiles of 32 outputs, groups of 32 inputs, block]. Within a block the outputs lie side by
side, so one load feeds a vector of outputs and no sum crosses lanes.
"""

from typing import Protocol

import ml_dtypes
import numpy as np
from tvm.tirx.script import builder as T

from engine_worker.kernels.cpu.processors import Processor
from engine_worker.kernels.cpu.vectors import Sums, convert, fma, lanes, nearest_int, reduce, splat, view, width
from engine_worker.kernels.ir import Buffer, Expr, let, loop, store
from engine_worker.kernels.quantize import quantize, zero_point
from engine_worker.models.layout import GROUP

TILE = GROUP
QUADS = GROUP // 4


class Block:
    """One tile's weights for one group of inputs."""

    def __init__(self, matrix: Buffer, tile: Expr, group: Expr) -> None:
        self.matrix, self.tile, self.group = matrix, tile, group

    def __getitem__(self, at: Expr) -> Expr:
        return self.matrix[self.tile, self.group, at]


class Format(Protocol):
    block: tuple[int, str]  # size and type
    input_block: tuple[int, str]  # the same, for one group of a row of activations

    def pack(self, matrix: np.ndarray) -> np.ndarray: ...

    def unpack(self, block: Block, output: Expr, position: Expr) -> Expr:
        """One weight as a float."""

    def store_input(self, values: Expr, inputs: Buffer, row: Expr, group: Expr) -> None:
        """Stores one group of activations in the form that `accumulate` reads."""

    def accumulate(self, sums: Sums, inputs: Buffer, rows: list[Expr], block: Block, outputs: list[Expr]) -> None:
        """Adds the block's products to `sums[row, vector]`, for the vectors that begin at `outputs`."""


class Floats:
    """A block is [input, output]. Activations and sums are float32, whatever the weights are."""

    input_block = (GROUP, "float32")

    def __init__(self, processor: Processor, dtype: str) -> None:
        self._lanes, self._is_bfloat16 = processor.lanes, dtype == "bfloat16"
        # TVM would rewrite every use of a bfloat16, so those are kept as their bits.
        self.block = (GROUP * TILE, "uint16" if self._is_bfloat16 else dtype)

    def pack(self, matrix: np.ndarray) -> np.ndarray:
        size, dtype = self.block
        weights = matrix.astype(ml_dtypes.bfloat16 if self._is_bfloat16 else dtype).view(dtype)
        tiles = weights.reshape(-1, TILE, matrix.shape[1])
        return tiles.transpose(0, 2, 1).reshape(len(tiles), -1, size)

    def unpack(self, block: Block, output: Expr, position: Expr) -> Expr:
        return self._widen(block[position * TILE + output])

    def store_input(self, values: Expr, inputs: Buffer, row: Expr, group: Expr) -> None:
        store(inputs, [row, group, lanes(0, GROUP)], values)

    def accumulate(self, sums: Sums, inputs: Buffer, rows: list[Expr], block: Block, outputs: list[Expr]) -> None:
        with loop(GROUP) as position:
            weights = [self._widen(block[lanes(position * TILE + output, self._lanes)]) for output in outputs]
            sums.add_products([inputs[row, block.group, position] for row in rows], weights)

    def _widen(self, weights: Expr) -> Expr:
        if self._is_bfloat16:
            return view(convert(weights, "int32") << 16, "float32", width(weights))
        return convert(weights, "float32")


class Codes:
    """A block is bytes [word, output, 4] and then a float16 scale for each output.

    A word holds the 8-bit codes of one quad of inputs, or the 4-bit codes of two, the first in the low bits.
    A group of activations is eight quads of int8, its scale, and the offset that cancels the codes' zero point.
    """

    INPUT_SCALE, INPUT_OFFSET = QUADS, QUADS + 1
    input_block = (QUADS + 2, "int32")

    def __init__(self, processor: Processor, bits: int) -> None:
        self._lanes, self._bits, self._dot = processor.lanes, bits, processor.dot_by_bits[bits]
        self._quads_per_word, self._scales_at = 8 // bits, GROUP * TILE * bits // 8
        self.block = (self._scales_at + 2 * TILE, "uint8")

    def pack(self, matrix: np.ndarray) -> np.ndarray:
        codes, scales = quantize(matrix, self._bits)
        groups, quads, step = scales.shape[1], codes.view(np.uint32), self._quads_per_word
        words = np.bitwise_or.reduce([quads[..., n::step] << (n * self._bits) for n in range(step)])
        by_word = words.reshape(-1, TILE, groups, QUADS // step).transpose(0, 2, 3, 1)
        parts = by_word.reshape(len(by_word), groups, -1), scales.reshape(-1, TILE, groups).transpose(0, 2, 1)
        return np.concatenate([np.ascontiguousarray(part).view(np.uint8) for part in parts], axis=-1)

    def unpack(self, block: Block, output: Expr, position: Expr) -> Expr:
        assert self._bits == 8, "only the vocabulary is looked up, and it never has fewer bits"
        code = T.Cast("int32", block[(position // 4 * TILE + output) * 4 + position % 4])
        scale = T.reinterpret("float16", block[lanes(self._scales_at + 2 * output, 2)])
        return T.Cast("float32", code - zero_point(self._bits)) * T.Cast("float32", scale)

    def store_input(self, values: Expr, inputs: Buffer, row: Expr, group: Expr) -> None:
        values = let(values)
        # As integers, NaNs are the largest magnitudes, so they reach the scale instead of vanishing.
        peak = let(T.reinterpret("float32", reduce("smax", view(T.abs(values), "int32", GROUP))))
        levels = let(nearest_int(values * splat(T.float32(127) / T.max(peak, T.float32(1e-30)), GROUP)))
        store(inputs, [row, group, lanes(0, QUADS)], view(convert(levels, "int8"), "int32", QUADS))
        store(inputs, [row, group, self.INPUT_SCALE], T.reinterpret("int32", peak * T.float32(1 / 127)))
        offset = reduce("add", levels) * -zero_point(self._bits) if self._dot.needs_offset else T.int32(0)
        store(inputs, [row, group, self.INPUT_OFFSET], offset)

    def accumulate(self, sums: Sums, inputs: Buffer, rows: list[Expr], block: Block, outputs: list[Expr]) -> None:
        def spread(row: Expr, at: Expr) -> Expr:
            return let(splat(inputs[row, block.group, at], self._lanes))

        totals = Sums([[self._dot.start(spread(row, self.INPUT_OFFSET))] * len(outputs) for row in rows])
        with loop(QUADS // self._quads_per_word) as word:
            for part in range(self._quads_per_word):
                codes = [self._codes(block, word, part, output) for output in outputs]
                for r, row in enumerate(rows):
                    quad = spread(row, word * self._quads_per_word + part)
                    for v, vector in enumerate(codes):
                        totals[r, v] = self._dot.add(totals[r, v], vector, quad)

        halves = [block[lanes(self._scales_at + 2 * output, 2 * self._lanes)] for output in outputs]
        weight_scales = [let(convert(view(half, "float16", self._lanes), "float32")) for half in halves]
        for r, row in enumerate(rows):
            input_scale = view(spread(row, self.INPUT_SCALE), "float32", self._lanes)
            for v, weight_scale in enumerate(weight_scales):
                total = convert(self._dot.finish(totals[r, v], spread(row, self.INPUT_OFFSET)), "float32")
                sums[r, v] = fma(total, weight_scale * input_scale, sums[r, v])

    def _codes(self, block: Block, word: Expr, part: int, output: Expr) -> Expr:
        words = view(block[lanes((word * TILE + output) * 4, 4 * self._lanes)], "int32", self._lanes)
        return let(words if self._bits == 8 else (words >> 4 * part) & 0x0F0F0F0F)
