"""Kernels that work on one row at a time."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tvm.tirx.script import builder as T

from engine_worker.constants import GROUP, STRIP, TILE
from engine_worker.kernels.gpu import ptx
from engine_worker.kernels.gpu.floats import FLOAT32, QUAD, Floats
from engine_worker.kernels.gpu.formats import Format
from engine_worker.kernels.gpu.threads import WARP, barrier, fma, launch, own_items, shared, unrolled
from engine_worker.kernels.ir import Buffer, Expr, ceil_div, in_order, index, let, local, store, when

MOST_THREADS = 512


def threads_for(width: Expr) -> int:
    """For a thread block that takes a row. It depends on the width alone, since it sets the order of a row's sum."""
    return min(MOST_THREADS, ceil_div(int(width), QUAD * WARP) * WARP)


@contextmanager
def own_quads(width: Expr, thread: Expr) -> Iterator[Expr]:
    """Loops over the first columns of this thread's quads. Unrolled, a row's loads are all in flight at once."""
    threads = threads_for(width)
    with unrolled(ceil_div(int(width), QUAD * threads)) as turn:
        column = let((turn * threads + thread) * QUAD)
        with when(column < width):
            yield column


def embed(format: Format, first_token: int, scale: float, tokens: Buffer, matrix: Buffer, out: Buffer) -> None:
    threads = threads_for(out.shape[1])
    with launch(threads, out.shape[0]) as (thread, row), own_items(out.shape[1], thread, threads) as column:
        token = let(index(tokens[row]) - first_token)
        store(out, [row, column], T.float32(0))
        with when(T.And(token >= 0, token < matrix.shape[0] * TILE)):
            weight = format.weight(matrix, token // STRIP, token % STRIP, column // GROUP, column % GROUP)
            store(out, [row, column], weight * scale)


def fill_rows(tokens: Buffer, table: Buffer, x: Buffer) -> None:
    with launch(threads_for(x.shape[1]), x.shape[0]) as (thread, row):
        source = let(-1 - index(tokens[row]))
        with when(source >= 0), own_quads(x.shape[1], thread) as column:
            ptx.move(x[row, column], table[source, column], QUAD)


def take_rows(x: Buffer, indices: Buffer, out: Buffer) -> None:
    with launch(threads_for(x.shape[1]), out.shape[0]) as (thread, row), own_quads(x.shape[1], thread) as column:
        ptx.move(out[row, column], x[index(indices[row]), column], QUAD)


def copy(x: Buffer, out: Buffer) -> None:
    with launch(threads_for(x.shape[1]), out.shape[0]) as (thread, row), own_quads(x.shape[1], thread) as column:
        ptx.move(out[row, column], x[row, column], QUAD)


def convert(floats: Floats, x: Buffer, out: Buffer) -> None:
    with launch(threads_for(x.shape[1]), x.shape[0]) as (thread, row), own_quads(x.shape[1], thread) as column:
        floats.write(out[row, column // floats.per_word], FLOAT32.read_quad(x[row, column]))


def rms_norm(floats: Floats, epsilon: float, x: Buffer, weight: Buffer, *rest: Buffer) -> None:
    """`rest` is a residual, if there is one, and the output."""
    *addends, out = rest
    width = int(weight.shape[0])
    with launch(threads_for(width), x.shape[0]) as (thread, row):
        scale = inverse_rms(_row_sum(lambda value: value * value, x, row, width, thread), width, epsilon)
        with own_quads(width, thread) as column:
            quads = map(FLOAT32.read_quad, [x[row, column], weight[column], *(each[row, column] for each in addends)])
            values = [in_order([value * scale * own, *others]) for value, own, *others in zip(*quads, strict=True)]
            floats.write(out[row, column // floats.per_word], values)


def layer_norm(epsilon: float, x: Buffer, weight: Buffer, bias: Buffer, out: Buffer) -> None:
    width = int(x.shape[1])
    with launch(threads_for(width), x.shape[0]) as (thread, row):
        mean = let(_row_sum(lambda value: value, x, row, width, thread) / T.float32(width))
        scale = inverse_rms(
            _row_sum(lambda value: (value - mean) * (value - mean), x, row, width, thread), width, epsilon
        )
        with own_quads(width, thread) as column:
            quads = zip(*map(FLOAT32.read_quad, [x[row, column], weight[column], bias[column]]), strict=True)
            FLOAT32.write(out[row, column], [fma((value - mean) * scale, own, shift) for value, own, shift in quads])


def inverse_rms(squares: Expr, count: int, epsilon: float) -> Expr:
    return let(T.float32(1) / T.sqrt(squares / T.float32(count) + T.float32(epsilon)))


def _row_sum(term: Callable[[Expr], Expr], x: Buffer, row: Expr, width: int, thread: Expr) -> Expr:
    own = local(1)
    store(own, [0], T.float32(0))
    with own_quads(width, thread) as column:
        store(own, [0], in_order([own[0], *map(term, FLOAT32.read_quad(x[row, column]))]))
    warps = threads_for(width) // WARP
    by_warp = shared(warps)
    total = ptx.across_lanes(operator.add, own[0], WARP)
    with when(thread % WARP == 0):
        store(by_warp, [thread // WARP], total)
    barrier()
    return in_order(by_warp[warp] for warp in range(warps))
