"""Chooses each row's experts, lists each expert's rows, and sums the experts' results."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm.tirx.script import builder as T

from engine_worker.kernels.experts import Item
from engine_worker.kernels.gpu import intrinsics
from engine_worker.kernels.gpu.attention.places import POSITION
from engine_worker.kernels.gpu.experts.matmuls import Bands
from engine_worker.kernels.gpu.floats import FLOAT32, QUAD, Floats
from engine_worker.kernels.gpu.rows import own_quads, threads_for
from engine_worker.kernels.gpu.threads import WARP, barrier, fma, launch, own_items, shared, unrolled
from engine_worker.kernels.ir import Buffer, Expr, ceil_div, index, let, local, loop, store, when
from engine_worker.kernels.mixture import Routing
from engine_worker.kernels.routing import route_row

MOST_THREADS = 512


@dataclass(frozen=True, eq=False)
class _ThreadBlock:
    """Implements `Workers`."""

    thread: Expr
    threads: int

    def scratch(self, size: int, dtype: str = "float32") -> Buffer:
        return shared(size, dtype=dtype)

    @contextmanager
    def each(self, count: Expr) -> Iterator[Expr]:
        with own_items(count, self.thread, self.threads) as item:
            yield item
        barrier()

    def exp(self, x: Expr) -> Expr:
        return T.exp(x)


def route(routing: Routing, logits: Buffer, *rest: Buffer) -> None:
    threads = min(MOST_THREADS, ceil_div(routing.experts, WARP) * WARP)
    with launch(threads, logits.shape[0]) as (thread, row):
        route_row(_ThreadBlock(thread, threads), routing, row, logits, *rest)


def list_members(
    own: range, bands: Bands, places: Buffer, experts: Buffer, counters: Buffer, members: Buffer, work: Buffer
) -> None:
    """A graph's padding rows are left out, since they would read more experts' weights."""
    rows, top_k = experts.shape
    with launch(MOST_THREADS, 1) as (thread, _):
        block = _ThreadBlock(thread, MOST_THREADS)
        counts = shared(len(own) + 1, dtype="int64")  # the last counts the items
        with block.each(len(own) + 1) as expert:
            store(counts, [expert], index(0))
        with block.each(rows * top_k) as choice:
            expert = let(index(experts[choice // top_k, choice % top_k]) - own.start)
            with when(T.And(T.And(expert >= 0, expert < len(own)), places[choice // top_k, POSITION] >= 0)):
                store(members, [expert, intrinsics.atomic_add64(counts[expert], 1)], T.Cast("int32", choice))
        height = bands.height(rows)
        with block.each(len(own)) as expert, when(counts[expert] > 0):
            count = let((counts[expert] + height - 1) // height)
            first_item = intrinsics.atomic_add64(counts[len(own)], count)
            for counter, amount in enumerate((counts[expert], 1)):
                intrinsics.atomic_add32(counters[counter], amount)
            with loop(count) as band:
                for field, value in enumerate(
                    Item(expert, band * height, T.min(counts[expert] - band * height, height))
                ):
                    store(work, [first_item + band, field], T.Cast("int32", value))
        with when(thread == 0):
            store(work, [work.shape[0] - 1, 0], T.Cast("int32", counts[len(own)]))


def sum_experts(
    own: range,
    floats: Floats,
    result: Floats,
    scale: float,
    has_shared: bool,
    experts: Buffer,
    weights: Buffer,
    terms: Buffer,
    *rest: Buffer,
) -> None:
    """Sums a row's terms in the order of its choices. `rest` is any shared expert's, any residual, and the output."""
    shared_term, (*residual, out) = rest[:has_shared], rest[has_shared:]
    rows, top_k = experts.shape
    width = int(terms.shape[1]) * floats.per_word
    with launch(threads_for(width), rows) as (thread, row), own_quads(width, thread) as column:
        sums = local(QUAD)

        def add(choice: Expr, values: list[Expr]) -> None:
            for n, value in enumerate(values):
                store(sums, [n], fma(value, weights[row, choice], sums[n]))

        for n in range(QUAD):
            store(sums, [n], T.float32(0))
        for each in shared_term:
            add(top_k, FLOAT32.read_quad(each[row, column]))
        with unrolled(int(top_k)) as n, when(T.And(experts[row, n] >= own.start, experts[row, n] < own.stop)):
            add(n, floats.read_quad(terms[row * top_k + n, column // floats.per_word]))
        values = [let(sums[n] * T.float32(scale)) for n in range(QUAD)]
        for each in residual:
            values = [a + b for a, b in zip(FLOAT32.read_quad(each[row, column]), values, strict=True)]
        result.write(out[row, column // result.per_word], values)
