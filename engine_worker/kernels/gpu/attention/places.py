"""Where each row of a step is: in its sequence, and in the cache.

A cache is [page, KV head, keys or values, token * head size + dimension]. A cache of latents has only keys.
"""

from tvm.tirx.script import builder as T

from engine_worker.constants import PAGE
from engine_worker.kernels.gpu.threads import launch
from engine_worker.kernels.ir import Buffer, Expr, ceil_div, index, let, loop, store, when

KEYS, VALUES = 0, 1
# The columns of `places`. A padding row, which no run covers, has the position -1.
POSITION, TABLE, OWN_PAGE = PLACE_FIELDS = range(3)
THREADS = 128


class Run:
    """Consecutive rows of one sequence."""

    def __init__(self, runs: Buffer, number: Expr) -> None:
        self.first_row, self.rows, self.position, self.table = (let(runs[number, n]) for n in range(4))


def place_rows(runs: Buffer, page_table: Buffer, places: Buffer) -> None:
    with launch(THREADS, ceil_div(places.shape[0], THREADS)) as (thread, block):
        row = let(block * THREADS + thread)
        with when(row < places.shape[0]):
            store(places, [row, POSITION], T.int32(-1))
            with loop(runs.shape[0]) as number:
                run = Run(runs, number)
                with when(T.And(row >= run.first_row, row < run.first_row + run.rows)):
                    position = let(run.position + T.Cast("int32", row) - run.first_row)
                    store(places, [row, POSITION], position)
                    store(places, [row, TABLE], run.table)
                    store(places, [row, OWN_PAGE], page_table[run.table + position // PAGE])


def cached(cache: Buffer, page: Expr, head: Expr, kind: Expr, token: Expr, dimension: Expr) -> Expr:
    size = int(cache.shape[3]) // PAGE
    return cache[index(page), index(head), index(kind), index(token * size + dimension)]


def oldest_key(position: Expr, window: int | None) -> Expr:
    """The first position that a query at this one sees."""
    return T.max(position - (window - 1), 0) if window else T.int32(0)
