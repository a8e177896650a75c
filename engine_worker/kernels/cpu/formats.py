"""How the products of each weight format are summed. Every output has its own lane, so no sum crosses lanes."""

from dataclasses import replace
from functools import cache
from typing import Protocol

from tvm.tirx.script import builder as T

from engine_worker.constants import GROUP, TILE
from engine_worker.kernels.cpu.dots import BY_BITS
from engine_worker.kernels.cpu.processors import Processor
from engine_worker.kernels.cpu.vectors import (
    ROUNDER,
    ROUNDER_BITS,
    Sums,
    as_levels,
    convert,
    fma,
    hadamard,
    lanes,
    reduce,
    scratch,
    splat,
    view,
)
from engine_worker.kernels.ir import Buffer, Expr, index, let, loop, store
from engine_worker.kernels.layouts import INPUT_OFFSET, INPUT_SCALE, QUADS, QUANTIZED_INPUT, WeightBlock
from engine_worker.quantization import rotation
from engine_worker.quantization.code_types import CodeType
from engine_worker.quantization.formats import CpuWeightFormat, WeightType
from engine_worker.quantization.planes import Planes

EACH_BYTE = 0x01010101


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
def format_for(processor: Processor, kind: WeightType, is_rotated: bool = False) -> Format:
    if not isinstance(kind, CodeType):
        return Floats(processor, kind)
    return (RotatedCodes if is_rotated else Codes)(processor, kind)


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

    def __init__(self, processor: Processor, kind: CodeType) -> None:
        self._processor = processor
        self._lanes = processor.lanes
        self._kind = kind
        self._dot = BY_BITS[processor.dots][kind.level_bits]
        self.heights = processor.matmul_heights
        self.accumulators = processor.matmul_accumulators
        self._quads_per_word = 1 if kind.bits == 8 else 2
        self.planes = CpuWeightFormat(kind).planes
        self.is_slow_to_unpack = kind.level_bits == 5  # plain nibbles cost next to nothing

    def unpack(self, block: WeightBlock, output: Expr, position: Expr) -> Expr:
        quad = position // 4
        codes = self._codes(block, quad // self._quads_per_word, quad % self._quads_per_word, output, 1)
        steps = T.Cast("float32", ((codes >> T.Cast("int32", position % 4 * 8)) & 0xFF) - self._kind.zero_point)
        if self._kind.has_offsets:
            steps += self._offsets(block, output, 1)
        return steps * self._scales(block, output, 1)

    def store_input(self, values: Expr, inputs: Buffer, row: Expr, group: Expr) -> None:
        (levels,), scale = as_levels([values])
        store(inputs, [row, group, lanes(0, QUADS)], view(convert(levels, "int8"), "int32", QUADS))
        store(inputs, [row, group, INPUT_SCALE], T.reinterpret("int32", scale))
        store(inputs, [row, group, INPUT_OFFSET], reduce("add", levels) * -self._kind.zero_point + ROUNDER_BITS)

    def accumulate(self, sums: Sums, inputs: Buffer, rows: list[Expr], block: WeightBlock, outputs: list[Expr]) -> None:
        def broadcast(row: Expr, at: Expr) -> Expr:
            return let(splat(inputs[row, block.group, at], self._lanes))

        totals = Sums([[self._dot.start(broadcast(row, INPUT_OFFSET))] * len(outputs) for row in rows])
        with loop(QUADS // self._quads_per_word) as word:
            for part in range(self._quads_per_word):
                codes = [self._codes(block, word, part, output, self._lanes) for output in outputs]
                for r, row in enumerate(rows):
                    quad = broadcast(row, word * self._quads_per_word + part)
                    for v, vector in enumerate(codes):
                        totals[r, v] = self._dot.add(totals[r, v], vector, quad)

        weight_scales = [self._scales(block, output, self._lanes) for output in outputs]
        if self._kind.has_offsets:
            # An offset counts once for each activation. Their sum is at hand, times minus the zero point.
            unit = splat(-1 / self._kind.zero_point, self._lanes)
            offsets = [self._offsets(block, output, self._lanes) for output in outputs]
            shifts = [let(offset * unit * scale) for offset, scale in zip(offsets, weight_scales, strict=True)]
        for r, row in enumerate(rows):
            input_scale = view(broadcast(row, INPUT_SCALE), "float32")
            for v, weight_scale in enumerate(weight_scales):
                total = self._dot.scaled(self._dot.finish(totals[r, v], broadcast(row, INPUT_OFFSET)), weight_scale)
                if self._kind.has_offsets:
                    summed = view(broadcast(row, INPUT_OFFSET), "float32") - splat(ROUNDER, self._lanes)
                    total = fma(shifts[v], summed, total)
                sums[r, v] = fma(total, input_scale, sums[r, v])

    def as_bytes(self, matrix: Buffer, tile: Expr) -> tuple[Format, Buffer]:
        """A matrix of this one tile of narrow codes with a byte for each, and the format that reads it."""
        wide, count = _ByteCodes(self._processor, self._kind), self._lanes
        copy = scratch(1, int(matrix.shape[1]), wide.planes.block_size, dtype="uint8")
        with loop(matrix.shape[1]) as group:
            source, target = WeightBlock(matrix, tile, group), WeightBlock(copy, index(0), group)
            with loop(TILE // count) as vector:
                for quad in range(QUADS):
                    codes = self._codes(source, *divmod(quad, self._quads_per_word), vector * count, count)
                    at = slice_start(wide.planes, target, quad) + 4 * vector * count
                    store(copy, [0, 0, lanes(at, 4 * count)], view(codes, "uint8", 4 * count))
            tail = read(source, tail_start(self.planes, source), self.planes.tail_size)
            store(copy, [0, 0, lanes(tail_start(wide.planes, target), self.planes.tail_size)], tail)
        return wide, copy

    def _codes(self, block: WeightBlock, word: Expr, part: Expr, output: Expr, count: int) -> Expr:
        """A quad of each of `count` outputs, as bytes that hold a level plus the zero point."""

        def words(number: Expr) -> Expr:
            return view(read(block, slice_start(self.planes, block, number) + 4 * output, 4 * count), "int32", count)

        if self._quads_per_word == 1:
            return let(words(word))
        nibbles = let((words(word) >> T.Cast("int32", 4 * part)) & 15 * EACH_BYTE)
        if self._kind.bits == 5:
            return let(nibbles | ((words(4) >> T.Cast("int32", 2 * word + part)) & EACH_BYTE) << 4)
        return _e2m1_as_five_bits(nibbles) if self._kind.is_e2m1 else nibbles

    def _offsets(self, block: WeightBlock, output: Expr, count: int) -> Expr:
        return self._scales(block, TILE + output, count)

    def _scales(self, block: WeightBlock, output: Expr, count: int) -> Expr:
        halves = read(block, tail_start(self.planes, block) + 2 * output, 2 * count)
        return let(convert(view(halves, "float16", count), "float32"))


class _ByteCodes(Codes):
    def __init__(self, processor: Processor, kind: CodeType) -> None:
        super().__init__(processor, kind)
        self._quads_per_word = 1
        self.planes = replace(self.planes, slices=QUADS, most_planes=1)  # it is read from the cache


class RotatedCodes(Codes):
    """For weights that `rotation.rotated` has turned."""

    def store_input(self, values: Expr, inputs: Buffer, row: Expr, group: Expr) -> None:
        super().store_input(hadamard(values * splat(rotation.SCALE, GROUP)), inputs, row, group)


def _e2m1_as_five_bits(codes: Expr) -> Expr:
    """Gives 16 plus each byte's level. The sizes 0 to 4 stand for themselves, and 5, 6 and 7 for 6, 8 and 12."""
    is_large, sign = (let((codes >> bit) & EACH_BYTE) for bit in (2, 3))
    past_four = let(codes & (is_large | is_large << 1))
    size = (codes & 7 * EACH_BYTE) + past_four + (past_four & past_four << 1)
    return let((size ^ (16 * EACH_BYTE - sign)) + sign)


def slice_start(planes: Planes, block: WeightBlock, number: Expr) -> Expr:
    depth = planes.slices // planes.count
    position = (number % planes.count * block.matrix.shape[1] + block.group) * depth + number // planes.count
    return position * planes.slice_size


def tail_start(planes: Planes, block: WeightBlock) -> Expr:
    return block.matrix.shape[1] * planes.slices * planes.slice_size + block.group * planes.tail_size


def read(block: WeightBlock, start: Expr, count: int) -> Expr:
    """Reads `count` elements, at an offset from the start of the weight block's tile."""
    return block.matrix[block.tile, 0, lanes(start, count) if count > 1 else start]
