"""Paged attention on tensor cores. Prefill and decoding are one kernel, with eight warps and with one.

A thread block takes the query heads that share a KV head, and the rows of one item of work at a time. It holds one
tile of keys and one of values in shared memory, and loads each while it multiplies with the other.
"""

from functools import partial

from tvm.tirx.script import builder as T

from engine_worker.constants import PAGE
from engine_worker.kernels.gpu import ptx
from engine_worker.kernels.gpu.attention.output import Output
from engine_worker.kernels.gpu.attention.places import KEYS, VALUES, cached
from engine_worker.kernels.gpu.attention.results import write_piece, write_whole
from engine_worker.kernels.gpu.attention.softmax import Folded, Segment, State
from engine_worker.kernels.gpu.attention.work import DECODE, PREFILL, SEGMENT, WARP_QUERIES, Item, Split
from engine_worker.kernels.gpu.floats import Floats
from engine_worker.kernels.gpu.ptx import CHUNK
from engine_worker.kernels.gpu.threads import WARP, barrier, for_own_chunks, launch, shared_words, unrolled
from engine_worker.kernels.ir import Buffer, Expr, ceil_div, index, let, local, loop, store, when
from engine_worker.kernels.layouts import look_up

DECODE_BLOCKS = 1024  # more than any GPU runs at once


def attention(split: Split, floats: Floats, runs: Buffer, work: Buffer, *rest: Buffer) -> None:
    """`rest` is the arrivals, the queries, the page table, the cache, those of an `Output`, and the partial results."""
    rows = rest[1].shape[0]
    with when(split.is_prefill(rows, rows, runs.shape[0])):
        _launch(split, floats, PREFILL, ceil_div(rows, split.rows(PREFILL)), work, *rest)
    _launch(split, floats, DECODE, ceil_div(DECODE_BLOCKS, len(split.columns)), work, *rest)


def _launch(split: Split, floats: Floats, kind: int, blocks: Expr, work: Buffer, *buffers: Buffer) -> None:
    arrivals, queries, page_table, cache, *rest, partials = buffers
    output = Output(split.heads, floats, rest)
    with launch(WARP * split.warps(kind), len(split.columns), blocks) as (thread, column, block):
        shared = shared_words(split.shared_words(split.warps(kind)))
        lane, first_query = let(thread % WARP), let(thread // WARP * WARP_QUERIES)
        with loop((work[kind, work.shape[1] - 1, 0] - block + blocks - 1) // blocks) as turn:
            item = Item(*(let(work[kind, turn * blocks + block, field]) for field in range(len(Item._fields))))
            tiles = _Tiles(split, kind, item, column, shared, thread, page_table, cache)
            tiles.load_queries(queries)
            state = _attend(split, item, tiles, Segment(split, shared, lane), first_query, lane)

            def write(query: Expr, dimension: Expr, sums: list[Expr], peak: Expr, total: Expr) -> None:
                row, head, is_real = tiles.query(first_query + query)
                with when(is_real):
                    output.write(row, head, tiles.first_dimension + dimension, sums, peak, total)

            with when(item.pieces == 1):
                write_whole(state, lane, write)
            if kind == DECODE:
                with when(item.pieces > 1):
                    write_piece(split, state, item, column, lane, arrivals, partials, write)


def _attend(split: Split, item: Item, tiles: "_Tiles", segment: Segment, first_query: Expr, lane: Expr) -> State:
    window = split.heads.window
    folded = Folded(segment, tiles.own_quad)
    first_tile = let(item.first_key // split.key_tile * split.key_tile)
    tiles.find_pages(first_tile)
    tiles.load(KEYS, first_tile)
    tiles.load(VALUES, first_tile)
    # The piece of a split item may lie wholly outside what its rows see.
    count = T.Select(item.end_key > item.first_key, ceil_div(item.end_key - first_tile, split.key_tile), 0)
    with loop(count) as turn:
        start = let(first_tile + T.Cast("int32", turn) * split.key_tile)
        end = let(start + split.key_tile)

        def is_seen(half: Expr, key: Expr) -> Expr:
            age = item.position + T.Cast("int32", first_query + lane // 4 + 8 * half) // split.group - start - key
            return T.And(age >= 0, age < window) if window else age >= 0

        tiles.find_pages(end)
        tiles.wait_for_older()
        segment.score(first_query * split.key_words, tiles.starts[KEYS])
        barrier()
        tiles.load(KEYS, end)
        reaches_the_rows = end > item.position
        with when(T.Or(reaches_the_rows, start + window < item.position + item.rows) if window else reaches_the_rows):
            segment.mask(is_seen)
        segment.weigh()
        tiles.wait_for_older()
        segment.add_values(tiles.starts[VALUES])
        barrier()
        tiles.load(VALUES, end)
        with when(T.Or(end % SEGMENT == 0, end >= item.end_key)):
            folded.absorb()
    ptx.wait_for_copies(0)
    barrier()  # the next item overwrites the queries
    return folded.result()


class _Tiles:
    """Shared memory has the queries, a tile of keys, a tile of values and the folded sums."""

    def __init__(
        self,
        split: Split,
        kind: int,
        item: Item,
        column: Expr,
        shared: Buffer,
        thread: Expr,
        page_table: Buffer,
        cache: Buffer,
    ) -> None:
        self._split = split
        self._item = item
        self._shared = shared
        self._thread = thread
        self._threads = WARP * split.warps(kind)
        self._queries = WARP_QUERIES * split.warps(kind)
        self._page_table = page_table
        self._cache = cache
        fields = (look_up(values, column) for values in zip(*split.columns, strict=True))
        self._kv_head, self._first_head, self._heads, self.first_dimension = fields
        self._pages = local(split.key_tile // PAGE, dtype="int32")
        self.starts = {
            KEYS: self._queries * split.key_words,
            VALUES: (self._queries + split.key_tile) * split.key_words,
        }

    def own_quad(self, number: Expr) -> Expr:
        start = self.starts[VALUES] + self._split.key_tile * self._split.value_words
        return self._shared[start + (number * self._threads + self._thread) * CHUNK]

    def query(self, number: Expr) -> tuple[Expr, Expr, Expr]:
        """The row and the head of one of the thread block's queries, and whether the item has such a query."""
        row, head = let(number // self._split.group), let(number % self._split.group)
        return self._item.first_row + row, self._first_head + head, T.And(row < self._item.rows, head < self._heads)

    def load_queries(self, queries: Buffer) -> None:
        """They arrive with the first keys."""
        words = self._split.heads.size // 2

        def copy(number: Expr, word: Expr) -> None:
            row, head, is_real = self.query(number)
            source = queries[T.Select(is_real, row, index(0)), T.Select(is_real, head * words + word, index(0))]
            ptx.copy_async_or_zero(self._shared[number * self._split.key_words + word], source, is_real)

        for_own_chunks(self._queries, words, self._thread, self._threads, copy)

    def find_pages(self, start: Expr) -> None:
        """For the next tile that is loaded. Past the rows' own page, that one is named again."""
        item = self._item
        with unrolled(self._split.key_tile // PAGE) as n:
            number = T.min(start // PAGE + n, (item.position + item.rows - 1) // PAGE)
            store(self._pages, [n], self._page_table[item.table + number])

    def load(self, kind: int, start: Expr) -> None:
        """Tokens outside the item become zeros. Their weight is 0, but their slots may hold a NaN."""
        split, item = self._split, self._item
        stride = split.key_words if kind == KEYS else split.value_words
        first_dimension = 0 if kind == KEYS else self.first_dimension

        def copy(page: Expr, token: Expr, word: Expr) -> None:
            line = page * PAGE + token
            key = start + T.Cast("int32", line)
            source = cached(self._cache, self._pages[page], self._kv_head, kind, token, first_dimension + 2 * word)
            is_read = T.And(key >= item.first_key, key < item.end_key)
            ptx.copy_async_or_zero(self._shared[self.starts[kind] + line * stride + word], source, is_read)

        with when(start < item.end_key), unrolled(self._split.key_tile // PAGE) as page:
            for_own_chunks(PAGE, stride - CHUNK, self._thread, self._threads, partial(copy, page))
        ptx.commit_copies()

    def wait_for_older(self) -> None:
        """Of the two tiles in flight."""
        ptx.wait_for_copies(1)
        barrier()
