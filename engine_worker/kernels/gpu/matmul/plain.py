"""The matmul without tensor cores, which start-up checks the other against.

A thread block takes one pair of strips and a few rows, and a lane takes one output. Warps take turns at the groups of
inputs, and their sums are added in warp order.
"""

from collections.abc import Sequence

from engine_worker.constants import GROUP, STRIP
from engine_worker.kernels.gpu.floats import QUAD
from engine_worker.kernels.gpu.formats import Format
from engine_worker.kernels.gpu.matmul.epilogues import Block, Epilogue
from engine_worker.kernels.gpu.threads import WARP, barrier, fill, fma, launch, own_items, shared, unrolled
from engine_worker.kernels.ir import Buffer, Expr, ceil_div, in_order, let, local, loop, store, when

ROWS = 16
WARPS = 8


def plain_matmul(format: Format, epilogue: Epilogue, inputs: Buffer, matrix: Buffer, *rest: Buffer) -> None:
    with launch(WARPS * WARP, ceil_div(inputs.shape[0], ROWS), matrix.shape[0]) as (thread, down, pair):
        multiply_block(format, Block.in_grid(ROWS, 1, down, pair, inputs, matrix, epilogue), thread, rest)


def multiply_block(format: Format, block: Block, thread: Expr, rest: Sequence[Buffer]) -> None:
    warp, lane = let(thread // WARP), let(thread % WARP)
    strip = block.strip(lane // STRIP)
    by_warp = shared(WARPS, ROWS, WARP)
    sums = local(ROWS)
    fill(sums, 0)
    with own_items(block.matrix.shape[1], warp, WARPS) as group, loop(GROUP) as position:
        weight = let(format.weight(block.matrix, strip, lane % STRIP, group, position))
        with unrolled(ROWS) as row, when(row < block.rows):
            value = format.floats.read(block.inputs, block.input_row(row), group * GROUP + position)
            store(sums, [row], fma(weight, value, sums[row]))
    with unrolled(ROWS) as row:
        store(by_warp, [warp, row, lane], sums[row])
    barrier()

    def sums_at(row: Expr, output: Expr) -> list[Expr]:
        return [in_order(by_warp[each, row, output + n] for each in range(WARPS)) for n in range(QUAD)]

    block.finish(rest, thread, WARPS * WARP, sums_at)
