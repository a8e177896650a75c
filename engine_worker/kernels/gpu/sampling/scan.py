"""The first pass over the logits, which is the only one for a request that draws nothing."""

from collections.abc import Sequence

from tvm.tirx.script import builder as T

from engine_worker.generation_config import MAX_TOP_LOGPROBS
from engine_worker.kernels.gpu.intrinsics import publish
from engine_worker.kernels.gpu.sampling import keys
from engine_worker.kernels.gpu.sampling.block import THREADS
from engine_worker.kernels.gpu.sampling.processing import process
from engine_worker.kernels.gpu.sampling.request import ITEMS, Request, for_each_segment, with_columns
from engine_worker.kernels.gpu.threads import unrolled
from engine_worker.kernels.ir import Buffer, Expr, ceil_div, index, let, local, store, when
from engine_worker.sampling.gpu_layout import NOT_FINITE, SEGMENT, Field, Partial, Work


def scan_logits(vocab_size: int, *buffers: Buffer) -> None:
    *parts, table, lists, processed, tokens, scores, work = buffers
    with for_each_segment(vocab_size, table, work) as request:
        logits = _load(request, parts)
        _measure(request, logits)
        with when(request.field(Field.SEEN) < request.field(Field.END)):
            process(request, lists, logits)
            peak = request.block.max(ITEMS, lambda item: keys.key_of(logits[item], request.token(item)))
            _publish_partial(request, Partial.PEAK, peak)
        with when(request.field(Field.TEMPERATURE, "float32") > 0), unrolled(ITEMS) as item:
            store(processed, [request.slot, request.token(item)], logits[item])
        with request.in_last_block():
            _combine(request, parts, tokens, scores)


def _load(request: Request, parts: Sequence[Buffer]) -> Buffer:
    """This thread's logits. Those past the vocabulary are minus infinity."""
    logits, row, first = local(ITEMS), request.field(Field.ROW), request.segment * SEGMENT
    with unrolled(ITEMS) as item:
        store(logits, [item], keys.minus_infinity())
    for part, columns in with_columns(parts, request.vocab_size):
        with when(T.And(first + SEGMENT > columns.start, first < columns.stop)), unrolled(ITEMS) as item:
            token = let(request.token(item))
            with when(T.And(token >= columns.start, token < columns.stop)):
                store(logits, [item], part[row, token - columns.start])
    return logits


def _measure(request: Request, logits: Buffer) -> None:
    """Publishes the segment's peak, and what logprobs need."""

    def key(item: Expr) -> Expr:
        return keys.key_of(logits[item], request.token(item))

    def checked_key(item: Expr) -> Expr:
        is_fine = T.Or(keys.is_finite(logits[item]), request.token(item) >= request.vocab_size)
        return T.Select(is_fine, key(item), index(keys.BAD_KEY))

    peak_key = request.block.max(ITEMS, checked_key)
    _publish_partial(request, Partial.RAW_PEAK, peak_key)
    _publish_partial(request, Partial.PEAK, peak_key)
    top = request.field(Field.TOP_LOGPROBS)
    with when(T.And(top >= 0, peak_key != index(keys.BAD_KEY))):
        peak = keys.logit_of(peak_key)
        mass = request.block.sum(ITEMS, lambda item: keys.mass_of(keys.weight_of(logits[item] - peak)))
        _publish_partial(request, Partial.MASS, mass)
        own = local(ITEMS, dtype="int64")
        with unrolled(ITEMS) as item:
            store(own, [item], key(item))
        request.block.rank(
            ITEMS, own, top, lambda rank, key: publish(request.partial(request.segment, Partial.LIKELIEST, rank), key)
        )


def _publish_partial(request: Request, column: Partial, value: Expr) -> None:
    with when(request.thread == 0):
        publish(request.partial(request.segment, column), value)


def _combine(request: Request, parts: Sequence[Buffer], tokens: Buffer, scores: Buffer) -> None:
    def highest(column: Partial) -> Expr:
        turns = ceil_div(request.segments, THREADS)
        return request.block.max(turns, lambda n: request.fetch_partial(n * THREADS + thread, column, keys.NO_KEY))

    thread = request.thread
    raw_peak, peak = highest(Partial.RAW_PEAK), highest(Partial.PEAK)
    with when(thread == 0):
        publish(request.work(Work.RAW_PEAK), raw_peak)
        publish(request.work(Work.PEAK), peak)
        _plan_selects(request, request.draws(raw_peak, peak))
        store(tokens, [request.field(Field.NUMBER)], T.int32(NOT_FINITE))
    with when(raw_peak != index(keys.BAD_KEY)):
        with when(request.field(Field.TOP_LOGPROBS) >= 0):
            _combine_masses(request, keys.logit_of(raw_peak))
            _combine_likeliest(request, scores)
        with when(thread == 0):  # a draw replaces this
            known = request.field(Field.KNOWN_TOKEN)
            request.answer(parts, tokens, scores, let(T.Select(known >= 0, known, keys.token_of(peak))))


def _plan_selects(request: Request, draws: Expr) -> None:
    """A cutoff that is to be found starts at 0, and any other keeps every token."""
    top_k = request.field(Field.TOP_K)
    has_top_p = let(request.field(Field.TOP_P, "float64") < 1)
    first_round = T.Select(top_k > 0, keys.TOP_K_ROUND, T.Select(has_top_p, keys.TOP_P_ROUND, keys.NO_ROUND))
    publish(request.work(Work.ROUND), T.Select(draws, first_round, keys.NO_ROUND))
    publish(request.work(Work.WANTED), top_k)
    publish(request.work(Work.MAX_GAP), T.Select(top_k > 0, 0, keys.INFINITY_BITS))
    publish(request.work(Work.MAX_LIGHTNESS), T.Select(has_top_p, 0, keys.ONE_BITS))


def _combine_masses(request: Request, peak: Expr) -> None:
    """Each segment's mass is relative to its own peak."""

    def rescaled(turn: Expr) -> Expr:
        segment = let(turn * THREADS + request.thread)
        scale = keys.weight_of(keys.logit_of(request.fetch_partial(segment, Partial.RAW_PEAK, 0)) - peak)
        return index(T.Cast("float64", request.fetch_partial(segment, Partial.MASS, 0)) * T.Cast("float64", scale))

    mass = request.block.sum(ceil_div(request.segments, THREADS), rescaled)
    with when(request.thread == 0):
        publish(request.work(Work.RAW_MASS), mass)


def _combine_likeliest(request: Request, scores: Buffer) -> None:
    def found(rank: Expr, key: Expr) -> None:
        request.score(scores, rank + 1, keys.token_of(key), keys.logit_of(key))

    top = request.field(Field.TOP_LOGPROBS)
    turns = ceil_div(request.segments * MAX_TOP_LOGPROBS, THREADS)
    own = local(turns, dtype="int64")
    with unrolled(turns) as turn:
        entry = let(turn * THREADS + request.thread)
        segment, rank = let(entry // MAX_TOP_LOGPROBS), let(entry % MAX_TOP_LOGPROBS)
        key = request.fetch_partial(segment, Partial.LIKELIEST, keys.NO_KEY, rank)
        store(own, [turn], T.Select(rank < top, key, index(keys.NO_KEY)))
    request.block.rank(turns, own, top, found)
