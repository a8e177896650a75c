"""How each weight format lies in memory, and how its products are summed.

A matrix is stored as [tiles of 32 outputs, groups of 32 inputs, block]. Within a block the outputs lie side by
side, so one load feeds a vector of outputs and no sum crosses lanes.
"""

from typing import Protocol

import numpy as np
from tvm.tirx.script import builder as T

from engine_worker.kernels.cpu.processors import Processor
from engine_worker.kernels.cpu.vectors import Sums, convert, fma, lanes, nearest_int, reduce, splat, view
from engine_worker.kernels.ir import Buffer, Expr, let, loop, store
from engine_worker.kernels.quantize import Q8_ZERO, quantize_q8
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


class Float32:
    """A block is [input, output]."""

    block = (GROUP * TILE, "float32")
    input_block = (GROUP, "float32")

    def __init__(self, processor: Processor) -> None:
        self.lanes = processor.lanes

    def pack(self, matrix: np.ndarray) -> np.ndarray:
        tiles = matrix.reshape(-1, TILE, matrix.shape[1])
        return tiles.transpose(0, 2, 1).reshape(len(tiles), -1, GROUP * TILE)

    def unpack(self, block: Block, output: Expr, position: Expr) -> Expr:
        return block[position * TILE + output]

    def store_input(self, values: Expr, inputs: Buffer, row: Expr, group: Expr) -> None:
        store(inputs, [row, group, lanes(0, GROUP)], values)

    def accumulate(self, sums: Sums, inputs: Buffer, rows: list[Expr], block: Block, outputs: list[Expr]) -> None:
        with loop(GROUP) as position:
            weights = [block[lanes(position * TILE + output, self.lanes)] for output in outputs]
            sums.add_products([inputs[row, block.group, position] for row in rows], weights)


class Q8:
    """A block is codes [quad of inputs, output, 4] and then a float16 scale for each output.

    A group of activations is eight quads of int8, its scale, and the amount that cancels the codes' zero point.
    """

    SCALES = GROUP * TILE
    INPUT_SCALE, INPUT_OFFSET = QUADS, QUADS + 1
    block = (SCALES + 2 * TILE, "uint8")
    input_block = (QUADS + 2, "int32")

    def __init__(self, processor: Processor) -> None:
        self.processor, self.lanes = processor, processor.lanes

    def pack(self, matrix: np.ndarray) -> np.ndarray:
        codes, scales = quantize_q8(matrix)
        groups = scales.shape[1]
        quads = codes.view(np.uint32).reshape(-1, TILE, groups, QUADS).transpose(0, 2, 3, 1)
        parts = quads.reshape(-1, groups, QUADS * TILE), scales.reshape(-1, TILE, groups).transpose(0, 2, 1)
        return np.concatenate([np.ascontiguousarray(part).view(np.uint8) for part in parts], axis=-1)

    def unpack(self, block: Block, output: Expr, position: Expr) -> Expr:
        code = block[(position // 4 * TILE + output) * 4 + position % 4]
        scale = T.reinterpret("float16", block[lanes(self.SCALES + 2 * output, 2)])
        return T.Cast("float32", T.Cast("int32", code) - Q8_ZERO) * T.Cast("float32", scale)

    def store_input(self, values: Expr, inputs: Buffer, row: Expr, group: Expr) -> None:
        values = let(values)
        # As integers, NaNs are the largest magnitudes, so they reach the scale instead of vanishing.
        peak = let(T.reinterpret("float32", reduce("smax", view(T.abs(values), "int32", GROUP))))
        codes = let(nearest_int(values * splat(T.float32(127) / T.max(peak, T.float32(1e-30)), GROUP)))
        store(inputs, [row, group, lanes(0, QUADS)], view(convert(codes, "int8"), "int32", QUADS))
        store(inputs, [row, group, self.INPUT_SCALE], T.reinterpret("int32", peak * T.float32(1 / 127)))
        offset = reduce("add", codes) * -Q8_ZERO if self.processor.dot_is_unsigned else T.int32(0)
        store(inputs, [row, group, self.INPUT_OFFSET], offset)

    def accumulate(self, sums: Sums, inputs: Buffer, rows: list[Expr], block: Block, outputs: list[Expr]) -> None:
        def word(row: Expr, at: Expr) -> Expr:
            return let(splat(inputs[row, block.group, at], self.lanes))

        totals = Sums([[word(row, self.INPUT_OFFSET)] * len(outputs) for row in rows])
        with loop(QUADS) as quad:
            starts = [(quad * TILE + output) * 4 for output in outputs]
            codes = [let(view(block[lanes(start, 4 * self.lanes)], "int32", self.lanes)) for start in starts]
            for r, row in enumerate(rows):
                values = word(row, quad)
                for v, weights in enumerate(codes):
                    totals[r, v] = self.processor.dot(totals[r, v], weights, values)

        halves = [block[lanes(self.SCALES + 2 * output, 2 * self.lanes)] for output in outputs]
        weight_scales = [let(convert(view(half, "float16", self.lanes), "float32")) for half in halves]
        for r, row in enumerate(rows):
            input_scale = view(word(row, self.INPUT_SCALE), "float32", self.lanes)
            for v, weight_scale in enumerate(weight_scales):
                sums[r, v] = fma(convert(totals[r, v], "float32"), weight_scale * input_scale, sums[r, v])
