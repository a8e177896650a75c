"""Paged attention: one online-softmax recurrence for prefill and decode.

A task takes one KV head and one run: the rows of a sequence that fall in one page. It reads keys from the cache, in
key blocks at fixed positions, so a row's arithmetic does not depend on the other rows in the step.

Single-row runs with a shared prefix may form a cascade. One task then takes all their queries through that prefix.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from tvm.tirx.script import builder as T

from engine_worker.constants import BLOCK_PAGES, PAGE
from engine_worker.kernels.cpu.loops import cover, light_parallel, vectors_per_pass
from engine_worker.kernels.cpu.processors import Processor
from engine_worker.kernels.cpu.vectors import (
    Sums,
    convert,
    exp2,
    fma,
    lanes,
    largest,
    parallel,
    reduce,
    splat,
    times_sigmoid,
    transposed,
)
from engine_worker.kernels.heads import Heads, Rope
from engine_worker.kernels.ir import LOG2_E, MASKED, Buffer, Expr, ceil_div, index, let, local, loop, store, when
from engine_worker.kernels.layouts import KEYS, VALUES, Run
from engine_worker.kernels.rope import fill_pair


def fill_rope_table(rope: Rope, frequencies: Buffer, runs: Buffer, table: Buffer) -> None:
    with loop(runs.shape[0]) as number:
        first_row, rows, position = (let(index(runs[number, n])) for n in range(3))
        with loop(rows) as row, loop(len(rope.frequencies)) as pair:
            fill_pair(rope, frequencies, table, first_row + row, position + row, pair)


def _rotated(
    qkv: Buffer, rope_table: list[Buffer], run: Run, row: Expr, head: Expr, heads: Heads
) -> list[tuple[int, Expr]]:
    """One head after RoPE, as (first dimension, vector) pairs."""

    def plain(start: int) -> Expr:
        return let(qkv[run.first_row + row, lanes(head * heads.size + start, PAGE)])

    half = heads.rotated // 2
    vectors = []
    for start in range(0, half, PAGE):
        a = plain(start)
        b = plain(half + start)
        cos, sin = (let(rope_table[0][run.first_row + row, lanes(at + start, PAGE)]) for at in (0, half))
        vectors += [(start, fma(a, cos, -(b * sin))), (half + start, fma(b, cos, a * sin))]
    return vectors + [(start, plain(start)) for start in range(heads.rotated, heads.size, PAGE)]


def store_kv(heads: Heads, qkv: Buffer, *rest: Buffer) -> None:
    *rope_table, runs, page_table, cache = rest
    dtype = str(cache.ty.dtype)

    def write(task: Expr) -> None:
        run = Run(runs, page_table, task % runs.shape[0], head=task // runs.shape[0])
        page = run.page(run.last_page)
        with loop(run.rows) as row:
            token = let(run.position % PAGE + row)
            for start, key in _rotated(qkv, rope_table, run, row, heads.queries + run.head, heads):
                column = T.ramp(start * PAGE + token, index(PAGE), PAGE)
                store(cache, [page, run.head, KEYS, column], convert(key, dtype))
            value = qkv[run.first_row + row, lanes((heads.queries + heads.kv + run.head) * heads.size, heads.size)]
            store(cache, [page, run.head, VALUES, lanes(token * heads.size, heads.size)], convert(value, dtype))

    light_parallel(heads.kv * runs.shape[0], qkv.shape[0], write)


def attend(processor: Processor, heads: Heads, qkv: Buffer, *rest: Buffer) -> None:
    """`rest` is any sinks, any RoPE table, the runs, the page table, the cache and the output."""
    sinks = rest[0] if heads.has_sinks else None
    *rope_table, runs, page_table, cache, out = rest[heads.has_sinks :]
    # A decoding row's queries make one tile.
    tallest = processor.attention_height
    tiles = sorted({tallest, 1, *(n % tallest for n in heads.queries_per_kv)} - {0}, reverse=True)
    with parallel(heads.kv * runs.shape[0]) as task:
        member = partial(Run, runs, page_table, head=task // runs.shape[0])
        leader = member(number := let(task % runs.shape[0]))
        state = (_LatentSoftmax if heads.latent else _OnlineSoftmax)(processor, heads, cache)
        first_head, group_size = leader.query_heads(heads)

        @contextmanager
        def each_query() -> Iterator[tuple[Expr, Run, Expr, Expr]]:
            with loop(leader.cascade_size) as m:
                run = member(number + m)
                with loop(run.rows) as row, loop(group_size) as head:
                    yield (m + row) * group_size + head, run, row, first_head + head

        with each_query() as (query, run, row, head):
            vectors = _rotated(qkv, rope_table, run, row, head, heads)
            if heads.scales_queries:
                scale = let(splat(rope_table[0][run.first_row + row, heads.rotated], PAGE))
                vectors = [(start, vector * scale) for start, vector in vectors]
            state.begin(query, vectors, run.position + row)
            if sinks is not None:
                state.add_sink(query, sinks[head])
        # Turn 0 does the shared key blocks, and each later turn one run's own. One loop keeps the code small.
        with when(leader.cascade_size > 0), loop(leader.cascade_size + 1) as turn:
            m = let(T.max(turn - 1, index(0)))
            run = member(number + m)
            is_shared = turn == 0
            begin = T.Select(is_shared, index(0), run.shared_blocks)
            end = T.Select(is_shared, run.shared_blocks, run.last_page // BLOCK_PAGES + 1)
            if heads.window:
                # Each run's window begins elsewhere, so nothing is shared.
                begin = T.max(run.position + 1 - heads.window, index(0)) // (BLOCK_PAGES * PAGE)
                end = T.Select(is_shared, begin, end)
            queries = let(T.Select(is_shared, leader.cascade_size, run.rows) * group_size)
            with loop(end - begin) as block:
                page = let((begin + block) * BLOCK_PAGES)
                state.read_block(run, page)
                cover(queries, tiles, lambda first, count: state.advance(run, page, let(m * group_size + first), count))
        with each_query() as (query, run, row, head):
            store(out, [run.first_row + row, lanes(head * heads.value_size, heads.value_size)], state.result(query))
            if heads.is_gated:
                _gate(heads, qkv, out, run.first_row + row, head)


def _gate(heads: Heads, qkv: Buffer, out: Buffer, row: Expr, head: Expr) -> None:
    with loop(heads.size // PAGE) as part:
        column = let(head * heads.size + part * PAGE)
        gate = qkv[row, lanes(qkv.shape[1] - out.shape[1] + column, PAGE)]
        store(out, [row, lanes(column, PAGE)], times_sigmoid(let(out[row, lanes(column, PAGE)]), gate))


class _OnlineSoftmax:
    """The running softmax of every query in a task."""

    def __init__(self, processor: Processor, heads: Heads, cache: Buffer) -> None:
        self.heads = heads
        self.size = heads.size
        self.value_size = heads.value_size
        self.cache = cache
        self.accumulators = processor.attention_accumulators
        max_queries = PAGE * max(heads.queries_per_kv)
        self.queries = local(max_queries, self.size)
        self.outputs = local(max_queries, self.value_size)  # weighted sums of values, not yet divided by the totals
        self.positions = local(max_queries, dtype="int32")
        self.peaks = local(max_queries)
        self.totals = local(max_queries, PAGE)
        self.scores = local(processor.attention_height, BLOCK_PAGES * PAGE)
        self.decays = local(processor.attention_height, PAGE)

    def begin(self, query: Expr, vectors: list[tuple[int, Expr]], position: Expr) -> None:
        for start, vector in vectors:
            store(self.queries, [query, lanes(start, PAGE)], vector * splat(LOG2_E * self.heads.score_scale, PAGE))
            if start < self.value_size:
                store(self.outputs, [query, lanes(start, PAGE)], splat(0.0, PAGE))
        store(self.positions, [query], T.Cast("int32", position))
        store(self.peaks, [query], T.float32(MASKED))
        store(self.totals, [query, lanes(0, PAGE)], splat(0.0, PAGE))

    def add_sink(self, query: Expr, score: Expr) -> None:
        """To a query that has just begun."""
        store(self.peaks, [query], score * T.float32(LOG2_E))
        store(self.totals, [query, 0], T.float32(1))

    def read_block(self, run: Run, first_page: Expr) -> None:
        """Comes before any query advances through a key block."""

    def advance(self, run: Run, first_page: Expr, first: Expr, count: int) -> None:
        """Takes `count` queries through one key block."""
        pages = let(T.min(run.last_page + 1 - first_page, index(BLOCK_PAGES)))
        self._score(run, first_page, pages, first, count)
        self._mask(run, first_page, pages, first, count)
        self._softmax(pages, first, count)
        self._add_values(run, first_page, pages, first, count)

    def result(self, query: Expr) -> Expr:
        total = reduce("fadd", self.totals[query, lanes(0, PAGE)])
        return self.outputs[query, lanes(0, self.value_size)] / splat(total, self.value_size)

    def _keys(self, run: Run, cache_page: Expr, dimension: Expr) -> Expr:
        return self.cache[cache_page, run.head, KEYS, lanes(dimension * PAGE, PAGE)]

    def _value(self, run: Run, page: Expr, cache_page: Expr, token: Expr, start: Expr) -> Expr:
        return self.cache[cache_page, run.head, VALUES, lanes(token * self.size + start, PAGE)]

    def _score(self, run: Run, first_page: Expr, pages: Expr, first: Expr, count: int) -> None:
        together = vectors_per_pass(self.accumulators, count, BLOCK_PAGES)
        with loop(ceil_div(pages, together)) as turn:
            numbers = [turn * together + n for n in range(together)]
            # Past the end, the last page is scored again and the result ignored.
            cache_pages = [run.page(T.min(first_page + number, run.last_page)) for number in numbers]
            sums = Sums([[splat(0.0, PAGE)] * together] * count)
            with loop(self.size) as dimension:
                keys = [self._keys(run, page, dimension) for page in cache_pages]
                sums.add_products([self.queries[first + q, dimension] for q in range(count)], keys)
            for q in range(count):
                for n, number in enumerate(numbers):
                    store(self.scores, [q, lanes(number * PAGE, PAGE)], sums[q, n])

    def _mask(self, run: Run, first_page: Expr, pages: Expr, first: Expr, count: int) -> None:
        """A window may mask a whole key block for a query. What it sums there decays to exactly 0 in the next one."""

        def mask(q: Expr, page: Expr, is_masked: Callable[[Expr], Expr]) -> None:
            at = (q, lanes(page * PAGE, PAGE))
            first_age = self.positions[first + q] - T.Cast("int32", (first_page + page) * PAGE)
            ages = splat(first_age, PAGE) - T.ramp(0, 1, PAGE)
            store(self.scores, at, T.Select(is_masked(ages), splat(MASKED, PAGE), self.scores[at]))

        with when(first_page + pages > run.last_page), loop(count) as q:
            mask(q, pages - 1, lambda ages: ages < splat(0, PAGE))
        if window := self.heads.window:
            with when(first_page * PAGE + window < run.position + run.rows), loop(count) as q, loop(pages) as page:
                mask(q, page, lambda ages: ages >= splat(window, PAGE))

    def _softmax(self, pages: Expr, first: Expr, count: int) -> None:
        """Turns scores into weights relative to the highest score so far."""
        whole = lanes(0, PAGE)
        highest = local(count, PAGE)
        for q in range(count):
            store(highest, [q, whole], splat(self.peaks[first + q], PAGE))
        with loop(pages) as page:
            for q in range(count):
                store(highest, [q, whole], T.max(highest[q, whole], self.scores[q, lanes(page * PAGE, PAGE)]))
        for q in range(count):
            peak = let(largest(highest[q, whole]))
            store(self.decays, [q, whole], exp2(splat(self.peaks[first + q] - peak, PAGE)))
            store(self.peaks, [first + q], peak)

        with loop(count) as q:
            total = local(PAGE)
            store(total, [whole], splat(0.0, PAGE))
            with loop(pages) as page:
                at = (q, lanes(page * PAGE, PAGE))
                weights = let(exp2(self.scores[at] - splat(self.peaks[first + q], PAGE)))
                store(self.scores, at, weights)
                store(total, [whole], total[whole] + weights)
            at = (first + q, whole)
            store(self.totals, at, fma(self.totals[at], self.decays[q, whole], total[whole]))

    def _add_values(self, run: Run, first_page: Expr, pages: Expr, first: Expr, count: int) -> None:
        def decayed(q: int, start: Expr) -> Expr:
            return self.outputs[first + q, lanes(start, PAGE)] * self.decays[q, lanes(0, PAGE)]

        together = vectors_per_pass(self.accumulators, count, self.value_size // PAGE)
        with loop(self.value_size // PAGE // together) as turn:
            starts = [(turn * together + n) * PAGE for n in range(together)]
            sums = Sums([[decayed(q, start) for start in starts] for q in range(count)])
            with loop(pages) as page:
                cache_page = run.page(first_page + page)
                # Slots past the run hold another request's leftovers, and even a weight of 0 would let a NaN in.
                written = T.min(run.position + run.rows - (first_page + page) * PAGE, index(PAGE))
                with loop(written) as token:
                    values = [self._value(run, page, cache_page, token, start) for start in starts]
                    sums.add_products([self.scores[q, page * PAGE + token] for q in range(count)], values)
            for q in range(count):
                for n, start in enumerate(starts):
                    store(self.outputs, [first + q, lanes(start, PAGE)], sums[q, n])


class _LatentSoftmax(_OnlineSoftmax):
    """All tasks read the one KV head. Its values are its keys, which each task transposes a key block at a time."""

    def __init__(self, processor: Processor, heads: Heads, cache: Buffer) -> None:
        super().__init__(processor, heads, cache)
        self.values = local(BLOCK_PAGES, PAGE, self.value_size, dtype=str(cache.ty.dtype))

    def read_block(self, run: Run, first_page: Expr) -> None:
        with loop(T.min(run.last_page + 1 - first_page, index(BLOCK_PAGES))) as page:
            cache_page = run.page(first_page + page)
            with loop(self.value_size // PAGE) as part:
                square = [let(self._keys(run, cache_page, part * PAGE + n)) for n in range(PAGE)]
                for token, value in enumerate(transposed(square)):
                    store(self.values, [page, token, lanes(part * PAGE, PAGE)], value)

    def _keys(self, run: Run, cache_page: Expr, dimension: Expr) -> Expr:
        return self.cache[cache_page, 0, KEYS, lanes(dimension * PAGE, PAGE)]

    def _value(self, run: Run, page: Expr, cache_page: Expr, token: Expr, start: Expr) -> Expr:
        return self.values[page, token, lanes(start, PAGE)]
