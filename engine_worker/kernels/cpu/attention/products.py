"""What attention asks of a type of KV cache: to hold keys and values, and to multiply by them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

from tvm.tirx.script import builder as T

from engine_worker.constants import BLOCK_PAGES, PAGE
from engine_worker.kernels.cpu.loops import vectors_per_pass
from engine_worker.kernels.cpu.processors import Processor
from engine_worker.kernels.cpu.vectors import held
from engine_worker.kernels.heads import Heads
from engine_worker.kernels.ir import Buffer, Expr, ceil_div, index, loop
from engine_worker.kernels.layouts import Run

BLOCK_KEYS = BLOCK_PAGES * PAGE


class KeyBlock:
    """The keys at BLOCK_KEYS fixed positions of a run's sequence, as far as it has got."""

    def __init__(self, run: Run, number: Expr) -> None:
        self.run = run
        self.first_page = held(number * BLOCK_PAGES)
        self.pages = held(T.min(run.last_page + 1 - self.first_page, index(BLOCK_PAGES)))

    def page(self, number: Expr) -> Expr:
        """Where its nth page is in the cache. Past the end, that is the last page again."""
        return self.run.page(T.min(self.first_page + number, self.run.last_page))


class Products(ABC):
    """One task's queries, and their two products with a key block. A tile is a few queries that go together."""

    weight_bits: float = 0  # weights and their totals are 2 to this power too large

    def __init__(self, processor: Processor, heads: Heads, cache: Buffer) -> None:
        self.processor = processor
        self.heads = heads
        self.cache = cache
        self.most_queries = PAGE * max(heads.queries_per_kv)

    @classmethod
    @abstractmethod
    def store_token(
        cls, cache: Buffer, page: Expr, head: Expr, token: Expr, key: list[Expr], value: list[Expr]
    ) -> None:
        """The key and the value come as vectors of PAGE dimensions."""

    @abstractmethod
    def set_query(self, query: Expr, vectors: list[Expr]) -> None: ...

    @abstractmethod
    def read_block(self, block: KeyBlock) -> None:
        """Comes before any tile goes through the block."""

    @abstractmethod
    def score(self, block: KeyBlock, first: Expr, count: int, scores: Buffer) -> None:
        """Fills `scores[q, key]` for a tile, in powers of two."""

    @abstractmethod
    def weigh(self, q: Expr, page: Expr, scores: Expr) -> tuple[Expr, Expr]:
        """Keeps the weights for a page's scores, which are at most 0. Returns them, and what each counts for."""

    @abstractmethod
    def sum_values(self, block: KeyBlock, count: int, sums: Buffer) -> None:
        """Fills `sums[q, dimension]` with the weighted values."""

    @contextmanager
    def _page_passes(self, block: KeyBlock, count: int) -> Iterator[tuple[list[Expr], list[Expr]]]:
        """Loops over as many pages at a time as a tile can score. Yields their numbers in the block and the cache."""
        together = vectors_per_pass(self.processor.attention_accumulators, count, BLOCK_PAGES)
        with loop(ceil_div(block.pages, together)) as turn:
            numbers = [turn * together + n for n in range(together)]
            yield numbers, [block.page(number) for number in numbers]

    @contextmanager
    def _value_passes(self, count: int) -> Iterator[list[Expr]]:
        """Loops over as many vectors of dimensions at a time as a tile can sum. Yields where each begins."""
        vectors = self.heads.value_size // PAGE
        together = vectors_per_pass(self.processor.attention_accumulators, count, vectors)
        with loop(vectors // together) as turn:
            yield [(turn * together + n) * PAGE for n in range(together)]
