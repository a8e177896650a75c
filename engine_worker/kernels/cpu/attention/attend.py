"""Paged attention, for prefill and decoding alike.

A task takes one KV head and one run: the rows of a sequence that fall in one page. It reads keys from the cache, in
key blocks at fixed positions, so a row's arithmetic does not depend on the other rows in the step.

Single-row runs with a shared prefix may form a cascade. One task then takes all their queries through that prefix.
A step with few runs is split further, with a task for each key block, and a second loop merges what those give.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from tvm.relax.frontend import nn
from tvm.tirx.script import builder as T

from engine_worker.constants import BLOCK_PAGES, PAGE
from engine_worker.kernels.cpu.attention.floats import FloatProducts, LatentProducts
from engine_worker.kernels.cpu.attention.int8 import Int8Products
from engine_worker.kernels.cpu.attention.int16 import Int16Products
from engine_worker.kernels.cpu.attention.products import BLOCK_KEYS, KeyBlock, Products
from engine_worker.kernels.cpu.attention.rotation import rotated
from engine_worker.kernels.cpu.attention.softmax import BlockSoftmax, RunningSoftmax, partial_size
from engine_worker.kernels.cpu.loops import cover, light_parallel
from engine_worker.kernels.cpu.processors import Processor
from engine_worker.kernels.cpu.vectors import held, lanes, parallel, splat, times_sigmoid
from engine_worker.kernels.heads import Heads
from engine_worker.kernels.ir import Buffer, Expr, call_for_several, index, let, local, loop, store, when
from engine_worker.kernels.layouts import Run

ENOUGH_TASKS = 64  # a step that has this many is not split
MERGED_WIDTH = 64  # the most dimensions that one task merges
SPLIT_FLOATS = 2**23  # room for partial results. It holds one row of Llama 3 8B at 200,000 tokens.


def paged_attention(processor: Processor, heads: Heads, inputs: list[nn.Tensor]) -> nn.Tensor:
    """`inputs` are the projected rows, any sinks, any RoPE table, the runs, the page table and the cache."""
    shapes = [(inputs[0].shape[0], heads.queries * heads.value_size), (SPLIT_FLOATS,)]
    return call_for_several(attend, (processor, heads), inputs, [(shape, "float32") for shape in shapes])[0]


def _products(heads: Heads, cache: Buffer) -> type[Products]:
    if str(cache.ty.dtype) != "int32":
        return LatentProducts if heads.latent else FloatProducts
    by_shape = {heads.integer_page_shape(8): Int8Products, heads.integer_page_shape(16): Int16Products}
    kv, kinds, words = map(int, cache.shape[1:])
    return by_shape[kv, kinds, words]


def store_kv(heads: Heads, qkv: Buffer, *rest: Buffer) -> None:
    *rope_table, runs, page_table, cache = rest

    def write(task: Expr) -> None:
        run = Run(runs, page_table, task % runs.shape[0], head=task // runs.shape[0])
        page, values = run.page(run.last_page), (heads.queries + heads.kv + run.head) * heads.size
        with loop(run.rows) as n:
            row = let(run.first_row + n)
            key = rotated(heads, qkv, rope_table, row, heads.queries + run.head)
            value = [let(qkv[row, lanes(values + start, PAGE)]) for start in range(0, heads.size, PAGE)]
            _products(heads, cache).store_token(cache, page, run.head, let(run.position % PAGE + n), key, value)

    light_parallel(heads.kv * runs.shape[0], qkv.shape[0], write)


def attend(processor: Processor, heads: Heads, qkv: Buffer, *rest: Buffer) -> None:
    step = _Step(processor, heads, qkv, *rest)
    with parallel(heads.kv * step.runs.shape[0] * step.pieces) as task:
        step.attend(let(task // step.pieces), let(task % step.pieces))
    width = math.gcd(heads.value_size, MERGED_WIDTH)
    parts = heads.value_size // width
    with when(step.is_split), parallel(step.runs.shape[0] * heads.queries * parts) as task:
        running = RunningSoftmax(heads, 1, width, let(task % parts * width))
        step.merge(let(task // parts // heads.queries), let(task // parts % heads.queries), running)


class _Step:
    def __init__(self, processor: Processor, heads: Heads, qkv: Buffer, *rest: Buffer) -> None:
        self.processor, self.heads, self.qkv = processor, heads, qkv
        self.sinks = rest[0] if heads.has_sinks else None
        *self.rope_table, self.runs, self.page_table, self.cache, self.out, self.partials = rest[heads.has_sinks :]
        self.pieces = self._count_pieces()
        self.is_split = self.pieces > 1

    def attend(self, task: Expr, piece: Expr) -> None:
        heads, tallest = self.heads, self.processor.attention_height
        kv_head, number = held(task // self.runs.shape[0]), held(task % self.runs.shape[0])
        leader = self._run(number, kv_head)
        first_head, group_size = leader.query_heads(heads)
        products = _products(heads, self.cache)(self.processor, heads, self.cache)
        softmax, running = BlockSoftmax(products), RunningSoftmax(heads, products.most_queries, heads.value_size)

        @contextmanager
        def each_query() -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
            """Yields its number in the task, its row, its position and its head."""
            with loop(leader.cascade_size) as m:
                run = self._run(number + m, kv_head)
                with loop(run.rows) as n, loop(group_size) as head:
                    yield (m + n) * group_size + head, let(run.first_row + n), run.position + n, let(first_head + head)

        def advance(block: KeyBlock, first: Expr, count: int) -> None:
            softmax.run_tile(block, first, count)
            with loop(count) as q, T.If(self.is_split):
                with T.Then():
                    row, head = leader.first_row + (first + q) // group_size, first_head + (first + q) % group_size
                    at, size = self._partial_start(row, head, piece), partial_size(heads)
                    store(self.partials, [lanes(at, size)], softmax.partials[q, lanes(0, size)])
                with T.Else():
                    running.merge(let(first + q), lambda start: softmax.partials[q, lanes(start, PAGE)])

        with each_query() as (query, row, position, head):
            softmax.set_query(query, self._query(row, head), position)
            running.begin(query, self._sink(head))
        # A decoding row's queries make one tile.
        tiles = sorted({tallest, 1, *(n % tallest for n in heads.queries_per_kv)} - {0}, reverse=True)
        # Turn 0 does the shared key blocks, and each later turn one run's own. One loop keeps the code small.
        with when(leader.cascade_size > 0), loop(leader.cascade_size + 1) as turn:
            m = let(T.max(turn - 1, index(0)))
            run = self._run(number + m, kv_head)
            begin, end = self._blocks(run)
            # With a window, each run begins elsewhere, so nothing is shared.
            shared = begin if heads.window else run.shared_blocks
            begin, end = held(T.Select(turn == 0, begin, shared) + piece), T.Select(turn == 0, shared, end)
            queries = held(T.Select(turn == 0, leader.cascade_size, run.rows) * group_size)
            with loop(held(T.Select(self.is_split, T.min(end, begin + 1), end) - begin)) as n:
                products.read_block(block := KeyBlock(run, begin + n))
                cover(queries, tiles, lambda first, count: advance(block, let(m * group_size + first), count))
        with when(T.Not(self.is_split)), each_query() as (query, row, _, head):
            self._finish(running, query, row, head)

    def merge(self, number: Expr, head: Expr, running: RunningSoftmax) -> None:
        run = self._run(number, index(0))
        begin, end = self._blocks(run)
        with loop(run.rows) as n:
            running.begin(0, self._sink(head))
            with loop(end - begin) as piece:
                at = self._partial_start(run.first_row + n, head, piece)
                running.merge(0, lambda start: self.partials[lanes(at + start, PAGE)])
            self._finish(running, 0, run.first_row + n, head)

    def _count_pieces(self) -> Expr:
        """The tasks for each run and KV head: as many as the longest run has key blocks, or else one."""
        runs, rows = self.runs.shape[0], self.qkv.shape[0]
        pieces, has_cascade = local(1, dtype="int64"), local(1, dtype="int64")
        store(pieces, [0], index(1))
        store(has_cascade, [0], index(0))
        with when(T.And(self.heads.kv * runs < ENOUGH_TASKS, rows <= PAGE)), loop(runs) as number:
            run = self._run(number, index(0))
            begin, end = self._blocks(run)
            store(pieces, [0], T.max(pieces[0], end - begin))
            store(has_cascade, [0], has_cascade[0] | run.shared_blocks)
        fits = rows * self.heads.queries * pieces[0] * partial_size(self.heads) <= SPLIT_FLOATS
        return held(T.Select(T.And(fits, has_cascade[0] == 0), pieces[0], index(1)))

    def _run(self, number: Expr, kv_head: Expr) -> Run:
        return Run(self.runs, self.page_table, number, kv_head)

    def _blocks(self, run: Run) -> tuple[Expr, Expr]:
        """The first key block that a run reads, and the one after its last."""
        window = self.heads.window
        begin = let(T.max(run.position + 1 - window, index(0)) // BLOCK_KEYS) if window else index(0)
        return begin, let(run.last_page // BLOCK_PAGES + 1)

    def _partial_start(self, row: Expr, head: Expr, piece: Expr) -> Expr:
        return let(((row * self.heads.queries + head) * self.pieces + piece) * partial_size(self.heads))

    def _query(self, row: Expr, head: Expr) -> list[Expr]:
        vectors = rotated(self.heads, self.qkv, self.rope_table, row, head)
        if not self.heads.scales_queries:
            return vectors
        scale = let(splat(self.rope_table[0][row, self.heads.rotated], PAGE))
        return [let(vector * scale) for vector in vectors]

    def _sink(self, head: Expr) -> Expr | None:
        return None if self.sinks is None else self.sinks[head]

    def _finish(self, running: RunningSoftmax, query: Expr, row: Expr, head: Expr) -> None:
        def write(dimension: Expr, vector: Expr) -> None:
            column = let(head * self.heads.value_size + dimension)
            if self.heads.is_gated:
                gates = self.qkv.shape[1] - self.out.shape[1]
                vector = times_sigmoid(vector, self.qkv[row, lanes(gates + column, PAGE)])
            store(self.out, [row, lanes(column, PAGE)], vector)

        running.finish(query, write)
