"""The one matmul, for any row count. Each output is summed group by group, in order, in its own lane."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tvm import DataType
from tvm.tirx.script import builder as T

from engine_worker.constants import TILE
from engine_worker.kernels.activations import sigmoid_argument
from engine_worker.kernels.cpu.formats import Codes, Format, slice_start, tail_start
from engine_worker.kernels.cpu.loops import cover, vectors_per_pass
from engine_worker.kernels.cpu.lora import Expansion
from engine_worker.kernels.cpu.processors import Processor
from engine_worker.kernels.cpu.vectors import CACHE_LINE, Sums, lanes, parallel, prefetch, scratch, splat, times_sigmoid
from engine_worker.kernels.ir import Buffer, Expr, ceil_div, index, let, loop, store, when
from engine_worker.kernels.layouts import WeightBlock
from engine_worker.kernels.lora_slots import WINDOW
from engine_worker.kernels.parameters import Activation
from engine_worker.quantization.planes import MOST_PLANES

BAND = 96  # rows that stay in the L2 cache while all the weights pass by
MANY_ROWS = 16  # from here on, it pays to unpack a tile once for all its passes
MOST_UNPACKED_GROUPS = 256  # such a tile takes 272 KiB of the stack and of the L2 cache
STREAMING_LEAD = 8  # weight blocks to prefetch ahead


@dataclass(frozen=True)
class Nonlinearity:
    activation: Activation
    is_gated: bool  # groups of outputs alternate a and b, and give `activation(a) * b`
    prepares_for: Format  # the result is stored as this format's inputs


def matmul(
    processor: Processor,
    format: Format,
    nonlinearity: Nonlinearity | None,
    scale: float,
    inputs: Buffer,
    matrix: Buffer,
    *rest: Buffer,
) -> None:
    """`rest` is an `Expansion`, the bias and the residual, if there are any, and then the output."""
    *others, out = rest
    expansion, addends = Expansion.split_off(others)
    parts = 2 if nonlinearity and nonlinearity.is_gated else 1
    rows = out.shape[0]
    tiles = int(matrix.shape[0]) // parts

    with parallel(ceil_div(rows, BAND) * tiles) as task:
        first_row, tile = let(task // tiles * BAND), let(task % tiles)
        height = let(T.min(rows - first_row, index(BAND)))
        band = Band(processor, format, inputs, matrix, lambda n: first_row + n, height)
        products = scratch(parts, BAND, TILE)
        with loop(parts) as part:
            band.multiply(tile * parts + part, tile * parts + part + 1, products, part)
            if expansion:
                assert BAND % WINDOW == 0
                expansion.add_to(products, part, tile * parts + part, first_row, height)
        with loop(band.height) as row:
            value = let(products[0, row, lanes(0, TILE)])
            at = (first_row + row, lanes(tile * TILE, TILE))
            if scale != 1:
                value = let(value * splat(scale, TILE))
            value = _plus(value, addends, first_row + row, tile * parts)
            if nonlinearity:
                value = times_sigmoid(value, sigmoid_argument(nonlinearity.activation, value))
            if parts == 2:
                value = value * _plus(products[1, row, lanes(0, TILE)], addends, first_row + row, 2 * tile + 1)
            if nonlinearity:
                nonlinearity.prepares_for.store_input(value, out, first_row + row, tile)
            else:
                store(out, at, value)


def _plus(value: Expr, addends: list[Buffer], row: Expr, tile: Expr) -> Expr:
    """An addend is a bias, or has a row for each row of the result."""
    for addend in addends:
        value = let(addend[(row, lanes(tile * TILE, TILE))[-len(addend.shape) :]] + value)
    return value


@dataclass(eq=False)
class Band:
    """Up to BAND rows. A tile of weights multiplies them in passes of a few rows, whose sums stay in registers."""

    processor: Processor
    format: Format
    inputs: Buffer
    matrix: Buffer
    input_row: Callable[[Expr], Expr]  # of the band's nth row
    height: Expr

    def multiply(self, tile: Expr, next_tile: Expr, products: Buffer, part: Expr) -> None:
        width = self.processor.lanes

        def one_pass(format: Format, matrix: Buffer, number: Expr, first: Expr, count: int) -> None:
            vectors = vectors_per_pass(self.format.accumulators, count, TILE // width)
            rows = [self.input_row(first + r) for r in range(count)]
            turns = TILE // (vectors * width)
            with loop(turns) as turn:
                outputs = [(turn * vectors + v) * width for v in range(vectors)]
                sums = Sums([[splat(0.0, width)] * vectors] * count)
                done = first * turns + turn * count
                fetch_ahead = self._prefetcher(tile, next_tile, done, done + count, self.height * turns)
                with loop(self.matrix.shape[1]) as group:
                    fetch_ahead(group)
                    format.accumulate(sums, self.inputs, rows, WeightBlock(matrix, number, group), outputs)
                for r in range(count):
                    for v, output in enumerate(outputs):
                        store(products, [part, first + r, lanes(output, width)], sums[r, v])

        start, tallest = index(0), self.format.heights[0]
        is_short = int(self.matrix.shape[1]) <= MOST_UNPACKED_GROUPS
        if isinstance(self.format, Codes) and self.format.is_slow_to_unpack and is_short:
            start = let(T.Select(self.height < MANY_ROWS, start, self.height // tallest * tallest))
            with when(start > 0):
                format, copy = self.format.as_bytes(self.matrix, tile)
                with loop(start // tallest) as number:
                    one_pass(format, copy, index(0), let(number * tallest), tallest)
        cover(self.height, self.format.heights, partial(one_pass, self.format, self.matrix, tile), start)

    def _prefetcher(self, tile: Expr, next_tile: Expr, begin: Expr, end: Expr, whole: Expr) -> Callable[[Expr], None]:
        """Prefetches for the pass that does `begin` to `end` of the `whole` work on a tile.

        A single pass prefetches just ahead of itself. Several passes split the prefetching of the next tile, so
        that memory stays busy while they compute.
        """
        planes = self.format.planes
        groups = int(self.matrix.shape[1])
        line = CACHE_LINE // DataType(str(self.matrix.ty.dtype)).itemsize
        lines = planes.block_size // line
        first, last = (let(lines * point // whole) for point in (begin, end))

        def prefetch_this_tile(group: Expr) -> None:
            ahead = group + STREAMING_LEAD
            block = WeightBlock(self.matrix, let(T.Select(ahead < groups, tile, next_tile)), let(ahead % groups))
            with loop(planes.slices) as number:
                for at in range(0, planes.slice_size, line):
                    prefetch(self.matrix, [block.tile, 0, slice_start(planes, block, number) + at], cache_level=1)
            for at in range(0, planes.tail_size, line):
                prefetch(self.matrix, [block.tile, 0, tail_start(planes, block) + at], cache_level=1)

        def prefetch_next_tile(group: Expr) -> None:
            """Prefetches cache lines round-robin, from as many streams as there are planes."""
            with loop(last - first) as n:
                turn = let(first * groups + group * (last - first) + n)
                at = turn % MOST_PLANES * ceil_div(groups * lines, MOST_PLANES) + turn // MOST_PLANES
                prefetch(self.matrix, [next_tile, 0, at * line], cache_level=2)

        def fetch_ahead(group: Expr) -> None:
            with T.If(end - begin == whole):
                with T.Then():
                    prefetch_this_tile(group)
                with T.Else():
                    prefetch_next_tile(group)

        return fetch_ahead
