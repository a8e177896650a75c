"""Attention's products in float32, for a cache of floats."""

from tvm.tirx.script import builder as T

from engine_worker.constants import BLOCK_PAGES, PAGE
from engine_worker.kernels.cpu.attention.products import BLOCK_KEYS, KeyBlock, Products
from engine_worker.kernels.cpu.processors import Processor
from engine_worker.kernels.cpu.vectors import Sums, convert, exp2, lanes, scratch, splat, transposed
from engine_worker.kernels.heads import Heads
from engine_worker.kernels.ir import LOG2_E, Buffer, Expr, index, let, loop, store
from engine_worker.kernels.layouts import KEYS, VALUES


class FloatProducts(Products):
    def __init__(self, processor: Processor, heads: Heads, cache: Buffer) -> None:
        super().__init__(processor, heads, cache)
        self._queries = scratch(self.most_queries, heads.size)
        self._weights = scratch(processor.attention_height, BLOCK_KEYS)

    @classmethod
    def store_token(
        cls, cache: Buffer, page: Expr, head: Expr, token: Expr, key: list[Expr], value: list[Expr]
    ) -> None:
        dtype = str(cache.ty.dtype)
        for n, vector in enumerate(key):
            column = T.ramp(n * PAGE * PAGE + token, index(PAGE), PAGE)
            store(cache, [page, head, KEYS, column], convert(vector, dtype))
        for n, vector in enumerate(value):
            store(cache, [page, head, VALUES, lanes((token * len(value) + n) * PAGE, PAGE)], convert(vector, dtype))

    def set_query(self, query: Expr, vectors: list[Expr]) -> None:
        for n, vector in enumerate(vectors):
            store(self._queries, [query, lanes(n * PAGE, PAGE)], vector * splat(LOG2_E * self.heads.score_scale, PAGE))

    def read_block(self, block: KeyBlock) -> None:
        """Keys and values are read where they lie."""

    def score(self, block: KeyBlock, first: Expr, count: int, scores: Buffer) -> None:
        with self._page_passes(block, count) as (numbers, cache_pages):
            sums = Sums([[splat(0.0, PAGE)] * len(numbers)] * count)
            with loop(self.heads.size) as dimension:
                keys = [self._keys(block, page, dimension) for page in cache_pages]
                sums.add_products([self._queries[first + q, dimension] for q in range(count)], keys)
            for q in range(count):
                for n, number in enumerate(numbers):
                    store(scores, [q, lanes(number * PAGE, PAGE)], sums[q, n])

    def weigh(self, q: Expr, page: Expr, scores: Expr) -> tuple[Expr, Expr]:
        weights = let(exp2(scores))
        store(self._weights, [q, lanes(page * PAGE, PAGE)], weights)
        return weights, splat(1.0, PAGE)

    def sum_values(self, block: KeyBlock, count: int, sums: Buffer) -> None:
        run = block.run
        with self._value_passes(count) as starts:
            tile = Sums([[splat(0.0, PAGE)] * len(starts)] * count)
            with loop(block.pages) as page:
                cache_page = block.page(page)
                # Slots past the run hold another request's leftovers, and even a weight of 0 would let a NaN in.
                written = T.min(run.position + run.rows - (block.first_page + page) * PAGE, index(PAGE))
                with loop(written) as token:
                    values = [self._value(block, page, cache_page, token, start) for start in starts]
                    tile.add_products([self._weights[q, page * PAGE + token] for q in range(count)], values)
            for q in range(count):
                for n, start in enumerate(starts):
                    store(sums, [q, lanes(start, PAGE)], tile[q, n])

    def _keys(self, block: KeyBlock, cache_page: Expr, dimension: Expr) -> Expr:
        return self.cache[cache_page, block.run.head, KEYS, lanes(dimension * PAGE, PAGE)]

    def _value(self, block: KeyBlock, page: Expr, cache_page: Expr, token: Expr, start: Expr) -> Expr:
        return self.cache[cache_page, block.run.head, VALUES, lanes(token * self.heads.size + start, PAGE)]


class LatentProducts(FloatProducts):
    """All tasks read the one KV head. Its values are its keys, which each task transposes a key block at a time."""

    def __init__(self, processor: Processor, heads: Heads, cache: Buffer) -> None:
        super().__init__(processor, heads, cache)
        self._values = scratch(BLOCK_PAGES, PAGE, heads.value_size, dtype=str(cache.ty.dtype))

    def read_block(self, block: KeyBlock) -> None:
        with loop(block.pages) as page:
            cache_page = block.page(page)
            with loop(self.heads.value_size // PAGE) as part:
                square = [let(self._keys(block, cache_page, part * PAGE + n)) for n in range(PAGE)]
                for token, value in enumerate(transposed(square)):
                    store(self._values, [page, token, lanes(part * PAGE, PAGE)], value)

    def _keys(self, block: KeyBlock, cache_page: Expr, dimension: Expr) -> Expr:
        return self.cache[cache_page, 0, KEYS, lanes(dimension * PAGE, PAGE)]

    def _value(self, block: KeyBlock, page: Expr, cache_page: Expr, token: Expr, start: Expr) -> Expr:
        return self._values[page, token, lanes(start, PAGE)]
