"""Writes an item's result. Where keys are split over several items, the last to finish folds their partial results.

A partial result is [query, its sums and then its peak and total].
"""

from collections.abc import Callable

from tvm.tirx.script import builder as T

from engine_worker.kernels.gpu import ptx
from engine_worker.kernels.gpu.attention.softmax import Fold, State
from engine_worker.kernels.gpu.attention.work import WARP_QUERIES, Item, Split
from engine_worker.kernels.gpu.floats import QUAD
from engine_worker.kernels.gpu.threads import WARP, fill, own_items, unrolled
from engine_worker.kernels.ir import MASKED, Buffer, Expr, ceil_div, let, local, loop, store, when

LANES = 8  # that share a query while folding
IN_FLIGHT = 8  # partial results that are loaded before any is folded, to wait for the L2 cache only once

# write(query, dimension, sums, peak, total) stores adjacent dimensions of one of the warp's queries, if it is real.
Write = Callable[[Expr, Expr, list[Expr], Expr, Expr], None]


def partials_shape(split: Split) -> tuple[int, ...]:
    return split.slots, len(split.columns), WARP_QUERIES, split.dimensions + QUAD


def write_whole(state: State, lane: Expr, write: Write) -> None:
    with unrolled(2) as half, unrolled(int(state.sums.shape[0])) as band:
        sums = [state.sums[band, 2 * half + n] for n in range(2)]
        write(lane // 4 + 8 * half, band * 8 + lane % 4 * 2, sums, state.peaks[half], state.totals[half])


def write_piece(
    split: Split, state: State, item: Item, column: Expr, lane: Expr, arrivals: Buffer, partials: Buffer, write: Write
) -> None:
    queries = let(item.rows * split.group)
    with unrolled(2) as half, when(lane // 4 + 8 * half < queries):
        own = item.first_slot + item.piece, column, lane // 4 + 8 * half
        with unrolled(int(state.sums.shape[0])) as band:
            ptx.move(partials[*own, band * 8 + lane % 4 * 2], state.sums[band, 2 * half], 2)
        store(
            partials,
            [*own, split.dimensions + lane % 4],
            T.Select(lane % 2 == 0, state.peaks[half], state.totals[half]),
        )

    with when(ptx.is_last_to_arrive(arrivals[item.first_slot, column], item.pieces)):  # noqa: SIM117
        with own_items(queries, lane // LANES, WARP // LANES) as query:
            _fold_pieces(
                split, item, lambda piece, at: partials[item.first_slot + piece, column, query, at], lane, query, write
            )


def _fold_pieces(
    split: Split, item: Item, partial: Callable[[Expr, Expr], Expr], lane: Expr, query: Expr, write: Write
) -> None:
    quads = split.dimensions // (LANES * QUAD)
    peak, total, sums = local(1), local(1), local(quads, QUAD)
    fill(peak, MASKED)
    fill(total, 0)
    fill(sums, 0)
    loaded = local(IN_FLIGHT, quads + 1, QUAD)

    def dimension(quad: Expr) -> Expr:
        return (quad * LANES + lane % LANES) * QUAD

    with loop(ceil_div(item.pieces, IN_FLIGHT)) as turn:
        with unrolled(IN_FLIGHT) as n:
            piece = let(T.min(turn * IN_FLIGHT + n, item.pieces - 1))
            with unrolled(quads) as quad:
                ptx.move_from_l2(loaded[n, quad, 0], partial(piece, dimension(quad)))
            ptx.move_from_l2(loaded[n, quads, 0], partial(piece, split.dimensions))
        with unrolled(IN_FLIGHT) as n, when(turn * IN_FLIGHT + n < item.pieces):
            fold = Fold.of(peak[0], loaded[n, quads, 0])
            store(peak, [0], fold.peak)
            store(total, [0], fold(total[0], loaded[n, quads, 1]))
            with unrolled(quads) as quad, unrolled(QUAD) as k:
                store(sums, [quad, k], fold(sums[quad, k], loaded[n, quad, k]))
    with unrolled(quads) as quad:
        write(query, dimension(quad), [sums[quad, k] for k in range(QUAD)], peak[0], total[0])
