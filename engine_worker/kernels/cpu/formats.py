"""How the products of each weight format are summed. Every output has its own lane, so no sum crosses lanes."""

from functools import cache
from typing import Protocol

from tvm.tirx.script import builder as T

from engine_worker.constants import GROUP
from engine_worker.kernels.cpu.dots import BY_BITS
from engine_worker.kernels.cpu.processors import Processor
from engine_worker.kernels.cpu.vectors import ROUNDER_BITS, Sums, convert, fma, lanes, nearest_int, reduce, splat, view
from engine_worker.kernels.ir import Buffer, Expr, let, loop, store
from engine_worker.kernels.layouts import INPUT_OFFSET, INPUT_SCALE, QUADS, QUANTIZED_INPUT, WeightBlock
from engine_worker.quantization.formats import CpuWeightFormat, WeightType
from engine_worker.quantization.planes import Planes
from engine_worker.quantization.quantize import zero_point


class Format(Protocol):
    input_block: tuple[int, str]  # the size and type of one group of a row of activations
    planes: Planes
    heights: tuple[int, ...]  # the row counts that a matmul pass can have
    accumulators: int

    def unpack(self, block: WeightBlock, output: Expr, position: Expr) -> Expr:
        """One weight as a float."""

    def store_input(self, values: Expr, inputs: Buffer, row: Expr, group: Expr) -> None:
        """Stores one group of activations in the form that `accumulate` reads."""

    def accumulate(self, sums: Sums, inputs: Buffer, rows: list[Expr], block: WeightBlock, outputs: list[Expr]) -> None:
        """Adds the weight block's products to `sums[row, vector]`, for the vectors that begin at `outputs`."""


@cache  # kernels are defined once for each format object
def format_for(processor: Processor, kind: WeightType) -> Format:
    return Codes(processor, kind) if isinstance(kind, int) else Floats(processor, kind)


class Floats:
    """Activations and sums are float32, whatever the weights are."""

    input_block = (GROUP, "float32")

    def __init__(self, processor: Processor, dtype: str) -> None:
        self._lanes = processor.lanes
        self._is_bfloat16 = dtype == "bfloat16"
        self.heights = processor.float_heights + processor.matmul_heights
        self.accumulators = processor.matmul_accumulators * (2 if processor.float_heights else 1)
        self.planes = CpuWeightFormat(dtype).planes

    def unpack(self, block: WeightBlock, output: Expr, position: Expr) -> Expr:
        return self._widen(read(block, slice_start(self.planes, block, position) + output, 1))

    def store_input(self, values: Expr, inputs: Buffer, row: Expr, group: Expr) -> None:
        store(inputs, [row, group, lanes(0, GROUP)], values)

    def accumulate(self, sums: Sums, inputs: Buffer, rows: list[Expr], block: WeightBlock, outputs: list[Expr]) -> None:
        with loop(GROUP) as position:
            start = let(slice_start(self.planes, block, position))
            weights = [self._widen(read(block, start + output, self._lanes)) for output in outputs]
            sums.add_products([inputs[row, block.group, position] for row in rows], weights)

    def _widen(self, weights: Expr) -> Expr:
        if self._is_bfloat16:
            return view(convert(weights, "int32") << 16, "float32")
        return convert(weights, "float32")


class Codes:
    """Quantized weights times quantized activations."""

    input_block = QUANTIZED_INPUT

    def __init__(self, processor: Processor, bits: int) -> None:
        self._lanes = processor.lanes
        self._bits = bits
        self._dot = BY_BITS[processor.dots][bits]
        self.heights = processor.matmul_heights
        self.accumulators = processor.matmul_accumulators
        self._quads_per_word = 8 // bits
        self.planes = CpuWeightFormat(bits).planes

    def unpack(self, block: WeightBlock, output: Expr, position: Expr) -> Expr:
        assert self._bits == 8, "only the vocabulary is looked up, and it never has fewer bits"
        code = read(block, slice_start(self.planes, block, position // 4) + 4 * output + position % 4, 1)
        return T.Cast("float32", T.Cast("int32", code) - zero_point(self._bits)) * self._scales(block, output, 1)

    def store_input(self, values: Expr, inputs: Buffer, row: Expr, group: Expr) -> None:
        values = let(values)
        # As integers, NaNs are the largest magnitudes, so they reach the scale instead of vanishing.
        peak = let(T.reinterpret("float32", reduce("smax", view(T.abs(values), "int32"))))
        levels = let(nearest_int(values * splat(T.float32(127) / T.max(peak, T.float32(1e-30)), GROUP)))
        store(inputs, [row, group, lanes(0, QUADS)], view(convert(levels, "int8"), "int32", QUADS))
        store(inputs, [row, group, INPUT_SCALE], T.reinterpret("int32", peak * T.float32(1 / 127)))
        offset = reduce("add", levels) * -zero_point(self._bits) if self._dot.leaves_zero_point else T.int32(0)
        store(inputs, [row, group, INPUT_OFFSET], offset + ROUNDER_BITS)

    def accumulate(self, sums: Sums, inputs: Buffer, rows: list[Expr], block: WeightBlock, outputs: list[Expr]) -> None:
        def broadcast(row: Expr, at: Expr) -> Expr:
            return let(splat(inputs[row, block.group, at], self._lanes))

        totals = Sums([[self._dot.start(broadcast(row, INPUT_OFFSET))] * len(outputs) for row in rows])
        with loop(QUADS // self._quads_per_word) as word:
            for part in range(self._quads_per_word):
                codes = [self._codes(block, word, part, output) for output in outputs]
                for r, row in enumerate(rows):
                    quad = broadcast(row, word * self._quads_per_word + part)
                    for v, vector in enumerate(codes):
                        totals[r, v] = self._dot.add(totals[r, v], vector, quad)

        weight_scales = [self._scales(block, output, self._lanes) for output in outputs]
        for r, row in enumerate(rows):
            input_scale = view(broadcast(row, INPUT_SCALE), "float32")
            for v, weight_scale in enumerate(weight_scales):
                total = self._dot.finish(totals[r, v], broadcast(row, INPUT_OFFSET))
                sums[r, v] = fma(self._dot.scaled(total, weight_scale), input_scale, sums[r, v])

    def _codes(self, block: WeightBlock, word: Expr, part: int, output: Expr) -> Expr:
        start = slice_start(self.planes, block, word) + 4 * output
        words = view(read(block, start, 4 * self._lanes), "int32", self._lanes)
        return let(words if self._bits == 8 else (words >> 4 * part) & 0x0F0F0F0F)

    def _scales(self, block: WeightBlock, output: Expr, count: int) -> Expr:
        halves = read(block, tail_start(self.planes, block) + 2 * output, 2 * count)
        return let(convert(view(halves, "float16", count), "float32"))


def slice_start(planes: Planes, block: WeightBlock, number: Expr) -> Expr:
    depth = planes.slices // planes.count
    position = (number % planes.count * block.matrix.shape[1] + block.group) * depth + number // planes.count
    return position * planes.slice_size


def tail_start(planes: Planes, block: WeightBlock) -> Expr:
    return block.matrix.shape[1] * planes.slices * planes.slice_size + block.group * planes.tail_size


def read(block: WeightBlock, start: Expr, count: int) -> Expr:
    """Reads `count` elements, at an offset from the start of the weight block's tile."""
    return block.matrix[block.tile, 0, lanes(start, count) if count > 1 else start]
