"""Chooses each row's experts, and lists each expert's rows."""

from typing import Any

from tvm.tirx.script import builder as T

from engine_worker.kernels.cpu.loops import light_parallel
from engine_worker.kernels.cpu.vectors import exp2, splat
from engine_worker.kernels.experts import Item
from engine_worker.kernels.ir import LOG2_E, Buffer, Expr, index, let, local, loop, store, when
from engine_worker.kernels.mixture import Routing
from engine_worker.kernels.routing import route_row


class _OneThread:
    """Implements `Workers`."""

    def scratch(self, size: int, dtype: str = "float32") -> Buffer:
        return local(size, dtype=dtype)

    def each(self, count: int) -> Any:
        return loop(count)

    def exp(self, x: Expr) -> Expr:
        return T.Shuffle([let(exp2(splat(x * T.float32(LOG2_E), 2)))], [0])


def route(routing: Routing, logits: Buffer, *rest: Buffer) -> None:
    rows = logits.shape[0]
    light_parallel(rows, rows, lambda row: route_row(_OneThread(), routing, row, logits, *rest))


def list_members(own: range, experts: Buffer, counters: Buffer, members: Buffer, work: Buffer) -> None:
    """An item has all of an expert's members, and items are in the order of their experts."""
    rows, top_k = experts.shape
    counts, items = local(len(own), dtype="int32"), local(1, dtype="int32")
    with loop(len(own)) as expert:
        store(counts, [expert], T.int32(0))
    with loop(rows) as row, loop(top_k) as n:
        expert = let(index(experts[row, n]) - own.start)
        with when(T.And(expert >= 0, expert < len(own))):
            store(members, [expert, index(counts[expert])], T.Cast("int32", row * top_k + n))
            store(counts, [expert], counts[expert] + 1)
    store(items, [0], T.int32(0))
    with loop(len(own)) as expert, when(counts[expert] > 0):
        for field, value in enumerate(Item(T.Cast("int32", expert), T.int32(0), counts[expert])):
            store(work, [index(items[0]), field], value)
        store(items, [0], items[0] + 1)
        for counter, amount in enumerate((counts[expert], 1)):
            store(counters, [counter], counters[counter] + amount)
    store(work, [len(own), 0], items[0])
