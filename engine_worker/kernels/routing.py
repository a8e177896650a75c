"""Chooses one row's experts, on any device.

An expert's place is the number of experts that beat it, so all places are found side by side. Ties go to the lower
number.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from tvm.tirx.script import builder as T

from engine_worker.kernels.ir import Buffer, Expr, index, let, local, loop, store, when
from engine_worker.kernels.mixture import Routing

EXCLUDED = -1e30


class Workers(Protocol):
    """The thread, or the thread block, that has the row."""

    def scratch(self, size: int, dtype: str = "float32") -> Buffer: ...

    def each(self, count: int) -> AbstractContextManager[Expr]:
        """A loop whose turns may run at once. All of them end before anything after it begins."""

    def exp(self, x: Expr) -> Expr:
        """For x <= 0."""


def route_row(workers: Workers, routing: Routing, row: Expr, logits: Buffer, *rest: Buffer) -> None:
    """`rest` is any `Mixture.by_expert`, and then the outputs: the experts, best first, and their weights."""
    *by_expert, experts, weights = rest
    is_softmax = routing.scoring == "softmax"
    factors, bias = (by_expert, []) if is_softmax else ([], by_expert)

    def sigmoid(x: Expr) -> Expr:
        decay = let(workers.exp(-T.abs(x)))
        return T.Select(x < 0, decay, T.float32(1)) / (decay + T.float32(1))

    keys = workers.scratch(routing.experts)
    with workers.each(routing.experts) as expert:
        key = logits[row, expert] if is_softmax else sigmoid(logits[row, expert])
        key = let(key + bias[0][expert] if bias else key)
        # A NaN would leave places unfilled. The row's weights stay NaN.
        store(keys, [expert], T.Select(key > EXCLUDED, key, T.float32(EXCLUDED)))
    if routing.top_groups < routing.groups:
        _exclude_worst_groups(workers, routing, keys)

    chosen = workers.scratch(routing.top_k, "int32")
    with workers.each(routing.experts) as expert:
        place = _place(keys, expert)
        with when(place < routing.top_k):
            store(chosen, [place], T.Cast("int32", expert))

    scored = routing.top_k if routing.is_normalized or not is_softmax else routing.experts
    scores = workers.scratch(scored)

    def score(expert: Expr) -> Expr:
        logit = logits[row, expert]
        return workers.exp(logit - logits[row, index(chosen[0])]) if is_softmax else sigmoid(logit)

    with workers.each(scored) as n:
        store(scores, [n], score(index(chosen[n]) if scored == routing.top_k else n))
    with workers.each(routing.top_k) as n:
        weight = score(index(chosen[n]))
        if is_softmax or routing.is_normalized:
            weight = weight / (_total(scored, lambda other: scores[other], "float32") + T.float32(1e-20))
        if factors:
            weight = weight * factors[0][index(chosen[n])]
        store(experts, [row, n], chosen[n])
        store(weights, [row, n], weight * T.float32(routing.scale))
    with workers.each(1):
        is_gated = int(logits.shape[1]) > routing.shared_gate_column
        gate = sigmoid(logits[row, routing.shared_gate_column]) if is_gated else T.float32(1)
        store(weights, [row, routing.top_k], gate)


def _exclude_worst_groups(workers: Workers, routing: Routing, keys: Buffer) -> None:
    size = routing.experts // routing.groups
    merits = workers.scratch(routing.groups)
    with workers.each(routing.groups) as group:
        best = local(2)
        for n in range(2):
            store(best, [n], T.float32(EXCLUDED))
        with loop(size) as member:
            key = let(keys[group * size + member])
            store(best, [1], T.max(best[1], T.min(best[0], key)))
            store(best, [0], T.max(best[0], key))
        store(merits, [group], best[0] + best[1])
    with workers.each(routing.experts) as expert, when(_place(merits, expert // size) >= routing.top_groups):
        store(keys, [expert], T.float32(EXCLUDED))


def _place(keys: Buffer, own: Expr) -> Expr:
    key = let(keys[own])

    def beats(other: Expr) -> Expr:
        is_earlier = T.Cast("int32", other) < T.Cast("int32", own)
        return T.Cast("int32", T.Or(keys[other] > key, T.And(keys[other] >= key, is_earlier)))

    return index(_total(int(keys.shape[0]), beats, "int32"))


def _total(count: int, term: Callable[[Expr], Expr], dtype: str) -> Expr:
    total = local(1, dtype=dtype)
    store(total, [0], T.Cast(dtype, 0))
    with loop(count) as n:
        store(total, [0], total[0] + term(n))
    return let(total[0])
