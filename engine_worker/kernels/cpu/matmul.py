"""The one matmul, for any row count. Each output is summed group by group, in order, in its own lane."""

from collections.abc import Callable

from tvm import DataType
from tvm.tirx.script import builder as T

from engine_worker.kernels.cpu.formats import Format
from engine_worker.kernels.cpu.processors import Processor
from engine_worker.kernels.cpu.vectors import Sums, cover, lanes, parallel, prefetch, silu, splat, vectors_per_pass
from engine_worker.kernels.ir import Buffer, Expr, ceil_div, index, let, local, loop, store
from engine_worker.kernels.layouts import TILE, Block

BAND = 96  # rows that stay in the L2 cache while all the weights pass by
CACHE_LINE = 64
STREAMING_LEAD = 4  # blocks


def matmul(processor: Processor, format: Format, gated: bool, inputs: Buffer, matrix: Buffer, *rest: Buffer) -> None:
    """`rest` is the residual, if there is one, and the output."""
    *residuals, out = rest
    rows, tiles, parts = out.shape[0], int(out.shape[1]) // TILE, 2 if gated else 1

    with parallel(ceil_div(rows, BAND) * tiles) as task:
        first_row, tile = let(task // tiles * BAND), let(task % tiles)
        band = _Band(processor, format, inputs, matrix, first_row, let(T.min(rows - first_row, index(BAND))))
        products = local(parts, BAND, TILE)
        with loop(parts) as part:
            band.multiply(tile * parts + part, products, part)
        with loop(band.height) as row:
            value = products[0, row, lanes(0, TILE)]
            if gated:
                value = silu(value) * products[1, row, lanes(0, TILE)]
            at = (first_row + row, lanes(tile * TILE, TILE))
            for residual in residuals:
                value = residual[at] + value
            store(out, at, value)


class _Band:
    """Up to BAND rows. They meet a tile of weights in passes of a few rows, whose sums stay in registers."""

    def __init__(
        self, processor: Processor, format: Format, inputs: Buffer, matrix: Buffer, first_row: Expr, height: Expr
    ) -> None:
        self.processor, self.format, self.inputs, self.matrix = processor, format, inputs, matrix
        self.first_row, self.height = first_row, height

    def multiply(self, tile: Expr, products: Buffer, part: Expr) -> None:
        width = self.processor.lanes

        def one_pass(first: Expr, count: int) -> None:
            vectors = vectors_per_pass(self.processor.matmul_accumulators, count, TILE // width)
            rows, turns = [self.first_row + first + r for r in range(count)], TILE // (vectors * width)
            with loop(turns) as turn:
                outputs = [(turn * vectors + v) * width for v in range(vectors)]
                sums = Sums([[splat(0.0, width)] * vectors] * count)
                done = first * turns + turn * count
                fetch_ahead = self._prefetcher(tile, done, done + count, self.height * turns)
                with loop(self.matrix.shape[1]) as group:
                    fetch_ahead(group)
                    self.format.accumulate(sums, self.inputs, rows, Block(self.matrix, tile, group), outputs)
                for r in range(count):
                    for v, output in enumerate(outputs):
                        store(products, [part, first + r, lanes(output, width)], sums[r, v])

        cover(self.height, self.processor.matmul_heights, one_pass)

    def _prefetcher(self, tile: Expr, begin: Expr, end: Expr, whole: Expr) -> Callable[[Expr], None]:
        """Prefetches for the pass that does `begin` to `end` of the `whole` work on a tile.

        A lone pass streams just ahead of itself. Several share out the next tile, so that memory stays busy
        while they compute.
        """
        size, dtype = self.format.block
        step = CACHE_LINE // DataType(dtype).itemsize
        first, last = (let(size // step * point // whole) for point in (begin, end))
        lead = let(T.Select(end - begin == whole, index(STREAMING_LEAD), self.matrix.shape[1]))

        def fetch_ahead(group: Expr) -> None:
            with loop(last - first) as line:
                prefetch(self.matrix, [tile, group + lead, (first + line) * step])

        return fetch_ahead
