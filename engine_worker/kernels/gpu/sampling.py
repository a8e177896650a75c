"""Sampling on the device, so that only the sampled tokens are copied to the host. It mirrors `sampling/sampler.py`."""

import operator
from collections.abc import Callable

from tvm.relax.frontend import nn
from tvm.tirx.script import builder as T

from engine_worker.constants import NOT_FINITE, SAMPLE_FIELDS
from engine_worker.generation_config import MAX_TOP_LOGPROBS
from engine_worker.kernels.gpu.threads import across_threads, barrier, launch, own_items, shared
from engine_worker.kernels.ir import Buffer, Expr, call, index, let, local, loop, store, when

THREADS = 256
# A result is (token, logprob) pairs: the sampled token, and then the likeliest ones. Floats hold the ids exactly.
RESULT_PAIRS = 1 + MAX_TOP_LOGPROBS
LOWEST = -3e38


def sample(logits: list[nn.Tensor], sample_requests: nn.Tensor, vocab_size: int) -> nn.Tensor:
    shape = (logits[0].shape[0], sum(part.shape[1] for part in logits))
    joined = logits[0] if len(logits) == 1 else call(join_columns, (), logits, shape)
    return call(sample_tokens, (vocab_size,), [joined, sample_requests], (sample_requests.shape[0], RESULT_PAIRS, 2))


def join_columns(*buffers: Buffer) -> None:
    """Concatenates the columns of all the other buffers into the last one."""
    *parts, out = buffers
    with launch(THREADS, out.shape[0]) as (thread, row):
        first = 0
        for part in parts:
            with own_items(part.shape[1], thread, THREADS) as column:
                store(out, [row, first + column], part[row, column])
            first += int(part.shape[1])


def sample_tokens(vocab_size: int, logits: Buffer, sample_requests: Buffer, out: Buffer) -> None:
    with launch(THREADS, sample_requests.shape[0]) as (thread, number):
        fields = [let(sample_requests[number, n]) for n in range(SAMPLE_FIELDS)]
        row, top, temperature, top_k, top_p, min_p, uniform = fields
        passes = _Row(vocab_size, lambda token: logits[index(T.Cast("int32", row)), token], thread)
        logit = passes.logit

        is_bad = passes.fold(T.max, 0.0, lambda token: _flag(_is_not_finite(logit(token))))
        peak = passes.fold(T.max, LOWEST, logit)
        log_total = let(T.log(passes.fold(operator.add, 0.0, lambda token: T.exp(logit(token) - peak))))

        def write(pair: Expr, token: Expr) -> None:
            with when(thread == 0):
                store(out, [number, pair, 0], T.Select(is_bad > 0, T.float32(NOT_FINITE), T.Cast("float32", token)))
                store(out, [number, pair, 1], logit(token) - peak - log_total)

        def write_ranked(rank: Expr, token: Expr) -> None:
            write(rank + 1, token)
            with when(rank == 0):
                write(0, token)

        passes.rank(T.max(index(T.Cast("int32", top)), index(1)), write_ranked)

        with when(temperature > 0):
            max_gap = passes.top_k_gap(peak, top_k)

            def weight(token: Expr) -> Expr:
                below = let(peak - logit(token))
                return _at_least(T.exp(-below / temperature), min_p) * _flag(below <= max_gap)

            passes.draw(weight, passes.nucleus_floor(weight, top_p), uniform, lambda token: write(0, token))


def _flag(condition: Expr) -> Expr:
    return T.Select(condition, T.float32(1), T.float32(0))


def _is_not_finite(value: Expr) -> Expr:
    return (T.reinterpret("int32", let(value)) & 0x7FFFFFFF) >= 0x7F800000


class _Row:
    """A thread block's passes over one row of logits."""

    def __init__(self, size: int, logit: Callable[[Expr], Expr], thread: Expr) -> None:
        self.size = size
        self.logit = logit
        self.thread = thread
        self.scratch = shared(1, THREADS)

    def fold(self, combine: Callable[[Expr, Expr], Expr], start: float, value: Callable[[Expr], Expr]) -> Expr:
        own = local(1)
        store(own, [0], T.float32(start))
        with own_items(self.size, self.thread, THREADS) as token:
            store(own, [0], combine(own[0], value(token)))
        return across_threads(combine, self.scratch, self.thread, [own[0]])[0]

    def rank(self, count: Expr, found: Callable[[Expr, Expr], None]) -> None:
        """Calls `found(rank, token)` for the likeliest tokens. On a tie, the lower id comes first."""
        last_value, last_token = local(1), local(1, dtype="int64")
        store(last_value, [0], T.float32(-LOWEST))
        store(last_token, [0], index(-1))

        def remaining(token: Expr) -> Expr:
            value = let(self.logit(token))
            is_later = T.Or(value < last_value[0], T.And(value == last_value[0], token > last_token[0]))
            return T.Select(is_later, value, T.float32(LOWEST))

        with loop(count) as rank:
            best = self.fold(T.max, LOWEST, remaining)
            none = self.size - 1.0
            first = self.fold(T.min, none, lambda t: T.Select(remaining(t) == best, T.Cast("float32", t), none))
            store(last_value, [0], best)
            store(last_token, [0], index(T.Cast("int32", first)))
            found(rank, last_token[0])

    def top_k_gap(self, peak: Expr, top_k: Expr) -> Expr:
        """How far the k-th likeliest token lies below the peak."""

        def has_too_few(max_gap: Expr) -> Expr:
            return self.fold(operator.add, 0.0, lambda token: _flag(peak - self.logit(token) < max_gap)) < top_k

        is_on = let(T.And(top_k > 0, top_k < self.size))
        return let(T.Select(is_on, _largest(has_too_few, T.Select(is_on, index(31), index(0))), T.float32(-LOWEST)))

    def nucleus_floor(self, weight: Callable[[Expr], Expr], top_p: Expr) -> Expr:
        """The largest cutoff for which the tokens that weigh at least that much hold `top_p` of the total."""
        wanted = let(top_p * self.fold(operator.add, 0.0, weight))

        def keeps_enough(floor: Expr) -> Expr:
            return self.fold(operator.add, 0.0, lambda token: _at_least(weight(token), floor)) >= wanted

        return _largest(keeps_enough, T.Select(top_p < 1, index(30), index(0)))

    def draw(self, weight: Callable[[Expr], Expr], floor: Expr, uniform: Expr, found: Callable[[Expr], None]) -> None:
        """Each thread sums the weights of a chunk of tokens. Thread 0 then finds the chunk, and the token in it."""
        chunk = -(-self.size // THREADS)
        own = local(1)

        def kept(token: Expr) -> Expr:
            return _at_least(weight(T.min(token, index(self.size - 1))), floor) * _flag(token < self.size)

        store(own, [0], T.float32(0))
        with loop(chunk) as offset:
            store(own, [0], own[0] + kept(self.thread * chunk + offset))
        (total,) = across_threads(operator.add, self.scratch, self.thread, [own[0]])
        store(self.scratch, [0, self.thread], own[0])
        barrier()
        with when(self.thread == 0):
            owner, rest = _walk(THREADS, lambda thread: self.scratch[0, thread], uniform * total)
            offset, _ = _walk(chunk, lambda offset: kept(owner * chunk + offset), rest)
            found(owner * chunk + offset)
        barrier()


def _largest(holds: Callable[[Expr], Expr], bit_count: Expr) -> Expr:
    """The largest float within the low `bit_count` bits for which `holds` is true. A bitwise search avoids a sort."""
    bits = local(1, dtype="int32")
    store(bits, [0], T.int32(0))
    with loop(bit_count) as turn:
        trial = let(bits[0] | T.int32(1) << T.Cast("int32", bit_count - 1 - turn))
        store(bits, [0], T.Select(holds(let(T.reinterpret("float32", trial))), trial, bits[0]))
    return let(T.reinterpret("float32", let(bits[0])))


def _at_least(value: Expr, floor: Expr) -> Expr:
    value = let(value)
    return T.Select(value >= floor, value, T.float32(0))


def _walk(count: int, length: Callable[[Expr], Expr], distance: Expr) -> tuple[Expr, Expr]:
    """With items laid end to end: the item at `distance`, and the offset in it. It is never one of length 0."""
    left, chosen, left_at_chosen = local(1), local(1, dtype="int64"), local(1)
    store(left, [0], distance)
    store(chosen, [0], index(0))
    store(left_at_chosen, [0], distance)
    with loop(count) as item:
        size = let(length(item))
        with when(T.And(size > 0, left[0] >= 0)):
            store(chosen, [0], item)
            store(left_at_chosen, [0], left[0])
        store(left, [0], left[0] - size)
    return let(chosen[0]), let(left_at_chosen[0])
