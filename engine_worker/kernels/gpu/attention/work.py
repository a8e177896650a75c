"""Divides a step's attention into items of work, once for all the layers that are alike.

An item is some consecutive rows of one sequence, and a range of keys. Thread blocks take turns at a list of items, so
their grid does not depend on any sequence's length, and a CUDA graph can replay it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from tvm.tirx.script import builder as T

from engine_worker.constants import MAX_STEP_TOKENS
from engine_worker.kernels.gpu.attention.places import Run, oldest_key
from engine_worker.kernels.gpu.hardware import Gpu
from engine_worker.kernels.gpu.ptx import CHUNK
from engine_worker.kernels.gpu.threads import launch, own_items
from engine_worker.kernels.heads import Heads
from engine_worker.kernels.ir import Buffer, Expr, ceil_div, let, local, loop, store, when

SEGMENT = 256  # keys that share a softmax state
WARP_QUERIES = 16  # a query is one head of one row
MOST_WARPS = 8
MOST_DIMENSIONS = 128  # of the values, whose sums a warp keeps in registers
# A run with more queries than this, for each KV head, is prefill. It has enough rows to fill the GPU without a split.
MOST_DECODE_QUERIES = 256
PARTIAL_RESULTS = 8192  # of a warp each, that a step can store
FAIR_SHARES = 256  # a run with less than one such share of the step's keys gains nothing from a split
THREADS = 128

DECODE, PREFILL = 0, 1  # the lists of items


class Item(NamedTuple):
    first_row: Expr
    rows: Expr
    position: Expr  # of the first row
    table: Expr  # where the sequence's pages begin in the page table
    first_key: Expr
    end_key: Expr
    pieces: Expr  # items that these rows' keys are split over
    first_slot: Expr  # where the first of those stores its partial result
    piece: Expr


@dataclass(frozen=True)
class Split:
    """How one layer's heads are divided among thread blocks."""

    gpu: Gpu
    heads: Heads

    @property
    def dimensions(self) -> int:
        """Of the values that a warp sums. A wider head takes several columns."""
        return next(n for n in range(MOST_DIMENSIONS, 0, -32) if self.heads.value_size % n == 0)

    @property
    def parts(self) -> int:
        """Adjacent columns that one thread block takes, so that it reads a latent only once."""
        return self.heads.value_size // self.dimensions if self.heads.latent else 1

    @property
    def columns(self) -> list[tuple[int, int, int, int]]:
        """For each column of the grid: (KV head, first query head, query heads, first dimension)."""
        counts = self.heads.queries_per_kv
        return [
            (kv, first + offset, min(self.group, count - offset), dimension)
            for kv, (first, count) in enumerate(zip(accumulate(counts, initial=0), counts, strict=False))
            for offset in range(0, count, self.group)
            for dimension in range(0, self.heads.value_size, self.dimensions)
        ]

    @property
    def group(self) -> int:
        """Query heads that share each key that is read."""
        return min(max(self.heads.queries_per_kv), WARP_QUERIES)

    @property
    def key_tile(self) -> int:
        """Keys that are in shared memory together."""
        if self.heads.latent:
            return 32 if self.gpu.shared_bytes > 2**17 else 16
        return 64 if self.heads.size <= 256 else 32

    @property
    def key_words(self) -> int:
        """Of a query or a key in shared memory. A chunk of padding keeps `load_matrices` free of bank conflicts."""
        return self.heads.size // 2 + CHUNK

    @property
    def value_words(self) -> int:
        return self.key_words if self.heads.latent else self.dimensions // 2 + CHUNK

    def shared_words(self, bands: int) -> int:
        """Each query with its folded sums, and two tiles. Warps that share a query also exchange its scores."""
        per_query = self.key_words + self.parts * self.dimensions + (self.key_tile if self.heads.latent else 0)
        return bands * WARP_QUERIES * per_query + self.key_tile * (self.key_words + self.value_words)

    @property
    def fits(self) -> bool:
        return self.bands(PREFILL) > 0

    def bands(self, kind: int) -> int:
        """Of 16 queries each, in a thread block. A band has a warp for each part."""
        if kind == DECODE:
            return 1
        counts = (n for n in (8, 4, 2, 1) if n * self.parts <= MOST_WARPS)
        return next((n for n in counts if 4 * self.shared_words(n) <= self.gpu.shared_bytes), 0)

    def warps(self, kind: int) -> int:
        return self.bands(kind) * self.parts

    def rows(self, kind: int) -> int:
        """In an item."""
        return self.bands(kind) * WARP_QUERIES // self.group

    @property
    def slots(self) -> int:
        return PARTIAL_RESULTS // len(self.columns)

    @property
    def work_shape(self) -> tuple[int, int, int]:
        """[list, item, field]. A list's length is the first field of its last entry."""
        return 2, MAX_STEP_TOKENS + self.slots + 1, len(Item._fields)

    def is_prefill(self, run_rows: Expr, rows: Expr, runs: Expr) -> Expr:
        """A step with a run for each row has no prefill, so that it needs only one launch."""
        return T.And(run_rows * self.group > MOST_DECODE_QUERIES, rows > runs)


def plan_attention(split: Split, runs: Buffer, places: Buffer, work: Buffer, arrivals: Buffer) -> None:
    """Every thread walks all the runs and keeps the same counts, so they need no barrier."""
    window = split.heads.window

    def each_run(visit: Callable[[Run, Expr, Expr, Expr], None]) -> None:
        with loop(runs.shape[0]) as number:
            run = Run(runs, number)
            first_segment = let(oldest_key(run.position, window) // SEGMENT)
            segments = let(ceil_div(run.position + run.rows, SEGMENT) - first_segment)
            visit(run, first_segment, segments, let(split.is_prefill(run.rows, places.shape[0], runs.shape[0])))

    def measure(run: Run, first_segment: Expr, segments: Expr, is_prefill: Expr) -> None:
        add(total, 0, T.Select(is_prefill, 0, ceil_div(run.rows, split.rows(DECODE)) * segments))

    def list_items(run: Run, first_segment: Expr, segments: Expr, is_prefill: Expr) -> None:
        kind = let(T.Select(is_prefill, PREFILL, DECODE))
        rows = let(T.Select(is_prefill, split.rows(PREFILL), split.rows(DECODE)))
        bands = let((run.rows + rows - 1) // rows)
        is_long = T.And(segments > 1, segments * FAIR_SHARES > total[0])
        is_split = let(T.And(T.And(T.Not(is_prefill), is_long), slots[0] + bands * segments <= split.slots))
        pieces = let(T.Select(is_split, segments, 1))
        with own_items(bands * pieces, thread, THREADS) as number:
            # The last rows see the most keys, so they start first.
            band, piece = let(bands - 1 - T.Cast("int32", number) // pieces), let(T.Cast("int32", number) % pieces)
            position, count = let(run.position + band * rows), let(T.min(rows, run.rows - band * rows))
            start = (first_segment + piece) * SEGMENT
            first_key = T.max(oldest_key(position, window), start)
            end_key = T.Select(is_split, T.min(position + count, start + SEGMENT), position + count)
            first_row, first_slot = run.first_row + band * rows, slots[0] + band * pieces
            item = Item(first_row, count, position, run.table, first_key, end_key, pieces, first_slot, piece)
            for field, value in enumerate(item):
                store(work, [kind, T.Select(is_prefill, items[PREFILL], items[DECODE]) + number, field], value)
        for each in (DECODE, PREFILL):
            add(items, each, T.Select(kind == each, bands * pieces, 0))
        add(slots, 0, T.Select(is_split, bands * pieces, 0))

    def add(counter: Buffer, at: int, amount: Expr) -> None:
        store(counter, [at], counter[at] + amount)

    with launch(THREADS, 1) as (thread, _):
        total, slots, items = (local(count, dtype="int32") for count in (1, 1, 2))
        for counter, at in ((total, 0), (slots, 0), (items, DECODE), (items, PREFILL)):
            store(counter, [at], T.int32(0))
        each_run(measure)
        each_run(list_items)
        with when(thread == 0):
            for kind in (DECODE, PREFILL):
                store(work, [kind, work.shape[1] - 1, 0], items[kind])
        with own_items(slots[0] * arrivals.shape[1], thread, THREADS) as n:
            store(arrivals, [n // arrivals.shape[1], n % arrivals.shape[1]], T.int32(0))
