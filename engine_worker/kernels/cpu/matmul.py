"""The one matmul, for any row count. Each output is summed group by group, in order, in its own lane."""

from tvm import DataType
from tvm.tirx.script import builder as T

from engine_worker.kernels.cpu.formats import TILE, Block, Format
from engine_worker.kernels.cpu.processors import Processor
from engine_worker.kernels.cpu.vectors import Sums, cover, lanes, parallel, prefetch, silu, splat, vectors_per_pass
from engine_worker.kernels.ir import Buffer, Expr, ceil_div, index, let, local, loop, store

# A band of rows stays in the L2 cache while all the weights pass by it.
BAND = 96
CACHE_LINE = 64
PREFETCH_BLOCKS = 4


def matmul(processor: Processor, format: Format, gated: bool, inputs: Buffer, matrix: Buffer, *rest: Buffer) -> None:
    """`rest` is the residual, if there is one, and the output."""
    *residuals, out = rest
    rows, tiles = out.shape[0], int(out.shape[1]) // TILE
    parts = 2 if gated else 1

    with parallel(ceil_div(rows, BAND) * tiles) as task:
        first_row, tile = let(task // tiles * BAND), let(task % tiles)
        height = let(T.min(rows - first_row, index(BAND)))
        products = local(parts, BAND, TILE)
        with loop(parts) as part:

            def multiply(first: Expr, count: int) -> None:
                vectors = vectors_per_pass(processor.matmul_accumulators, count, TILE // processor.lanes)
                own_rows = [first_row + first + r for r in range(count)]
                with loop(TILE // (vectors * processor.lanes)) as turn:
                    outputs = [(turn * vectors + v) * processor.lanes for v in range(vectors)]
                    sums = _sum_products(processor, format, inputs, own_rows, matrix, tile * parts + part, outputs)
                    for r in range(count):
                        for v, output in enumerate(outputs):
                            store(products, [part, first + r, lanes(output, processor.lanes)], sums[r, v])

            cover(height, processor.matmul_heights, multiply)

        with loop(height) as row:
            value = products[0, row, lanes(0, TILE)]
            if gated:
                value = silu(value) * products[1, row, lanes(0, TILE)]
            at = (first_row + row, lanes(tile * TILE, TILE))
            for residual in residuals:
                value = residual[at] + value
            store(out, at, value)


def _sum_products(
    processor: Processor,
    format: Format,
    inputs: Buffer,
    rows: list[Expr],
    matrix: Buffer,
    tile: Expr,
    outputs: list[Expr],
) -> Sums:
    sums = Sums([[splat(0.0, processor.lanes)] * len(outputs)] * len(rows))
    block_size, dtype = format.block
    with loop(matrix.shape[1]) as group:
        for line in range(0, block_size, CACHE_LINE // DataType(dtype).itemsize):
            prefetch(matrix, [tile, group + PREFETCH_BLOCKS, line])
        format.accumulate(sums, inputs, rows, Block(matrix, tile, group), outputs)
    return sums
