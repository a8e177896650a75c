"""What a thread block of paged attention keeps in shared memory: its queries, its folded sums, and two tiles."""

from abc import ABC, abstractmethod
from functools import partial

from tvm.tirx.script import builder as T

from engine_worker.constants import PAGE
from engine_worker.kernels.gpu import ptx
from engine_worker.kernels.gpu.attention.places import KEYS, VALUES, cached
from engine_worker.kernels.gpu.attention.softmax import Segment
from engine_worker.kernels.gpu.attention.work import WARP_QUERIES, Item, Split
from engine_worker.kernels.gpu.ptx import CHUNK
from engine_worker.kernels.gpu.threads import WARP, barrier, for_own_chunks, unrolled
from engine_worker.kernels.ir import Buffer, Expr, index, let, local, store, when
from engine_worker.kernels.layouts import look_up


class Tiles(ABC):
    """`score` and `add_values` take a segment through the tile of one turn, and load the tile that begins at `end`."""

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
        self._queries = WARP_QUERIES * split.bands(kind)
        self._page_table = page_table
        self._cache = cache
        fields = (look_up(values, column) for values in zip(*split.columns, strict=True))
        self._kv_head, self._first_head, self._heads, self.first_dimension = fields
        self.first_query = let(thread // (WARP * split.parts) * WARP_QUERIES)  # of this warp
        self._pages = local(split.key_tile // PAGE, dtype="int32")
        self._first_tile = self._queries * split.key_words
        self._second_tile = self._first_tile + split.key_tile * split.key_words
        self._sums = self._second_tile + split.key_tile * split.value_words

    @abstractmethod
    def begin(self, start: Expr) -> None: ...

    @abstractmethod
    def score(self, segment: Segment, turn: Expr, end: Expr) -> None: ...

    @abstractmethod
    def add_values(self, segment: Segment, turn: Expr, end: Expr) -> None: ...

    def own_quad(self, number: Expr) -> Expr:
        return self._shared[self._sums + (number * self._threads + self._thread) * CHUNK]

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

    def _find_pages(self, start: Expr) -> None:
        """For the next tile that is loaded. Past the rows' own page, that one is named again."""
        item = self._item
        with unrolled(self._split.key_tile // PAGE) as n:
            number = T.min(start // PAGE + n, (item.position + item.rows - 1) // PAGE)
            store(self._pages, [n], self._page_table[item.table + number])

    def _load(self, kind: int, start: Expr, tile: Expr) -> None:
        """Tokens outside the item become zeros. Their weight is 0, but their slots may hold a NaN."""
        split, item = self._split, self._item
        stride = split.key_words if kind == KEYS else split.value_words
        first_dimension = 0 if kind == KEYS else self.first_dimension

        def copy(page: Expr, token: Expr, word: Expr) -> None:
            line = page * PAGE + token
            key = start + T.Cast("int32", line)
            source = cached(self._cache, self._pages[page], self._kv_head, kind, token, first_dimension + 2 * word)
            is_read = T.And(key >= item.first_key, key < item.end_key)
            ptx.copy_async_or_zero(self._shared[tile + line * stride + word], source, is_read)

        with when(start < item.end_key), unrolled(split.key_tile // PAGE) as page:
            for_own_chunks(PAGE, stride - CHUNK, self._thread, self._threads, partial(copy, page))
        ptx.commit_copies()


class KvTiles(Tiles):
    """A tile of keys and one of values. Each is loaded while the other is multiplied with."""

    def begin(self, start: Expr) -> None:
        self._find_pages(start)
        self._load(KEYS, start, self._first_tile)
        self._load(VALUES, start, self._second_tile)

    def score(self, segment: Segment, turn: Expr, end: Expr) -> None:
        self._find_pages(end)
        self._wait_for_older()
        segment.score(self.first_query * self._split.key_words, self._first_tile)
        barrier()
        self._load(KEYS, end, self._first_tile)

    def add_values(self, segment: Segment, turn: Expr, end: Expr) -> None:
        self._wait_for_older()
        segment.add_values(self._second_tile)
        barrier()
        self._load(VALUES, end, self._second_tile)

    def _wait_for_older(self) -> None:
        """Of the two tiles in flight."""
        ptx.wait_for_copies(1)
        barrier()


class LatentTiles(Tiles):
    """Two tiles of keys, which take turns, and are the values too. After the sums is room to exchange scores."""

    def begin(self, start: Expr) -> None:
        self._find_pages(start)
        self._load(KEYS, start, self._first_tile)

    def score(self, segment: Segment, turn: Expr, end: Expr) -> None:
        split = self._split
        self._find_pages(end)
        ptx.wait_for_copies(0)
        barrier()  # this turn's tile is full, and no warp still reads the other, or the last scores
        self._load(KEYS, end, self._tile(turn + 1))
        exchange = self._sums + self._queries * split.heads.value_size + self.first_query * split.key_tile
        part = self._thread // WARP % split.parts
        segment.score_together(self.first_query * split.key_words, self._tile(turn), part, exchange)

    def add_values(self, segment: Segment, turn: Expr, end: Expr) -> None:
        segment.add_values(self._tile(turn) + self.first_dimension // 2)

    def _tile(self, turn: Expr) -> Expr:
        return let(self._first_tile + turn % 2 * (self._second_tile - self._first_tile))
