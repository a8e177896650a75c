"""Attention's products in integers, several of which share a 32-bit word.

A page's keys are words of [dimensions, token], and then each token's scale. Its values are words of
[tokens, dimension], and then each token's exponent: a value is its level times 2 to that power. The exponent
is added to the token's score, so the weights carry it, and a key block's values are summed as plain integers.
"""

from abc import abstractmethod
from typing import ClassVar

from tvm.tirx.script import builder as T

from engine_worker.constants import BLOCK_PAGES, PAGE
from engine_worker.kernels.cpu.attention.products import BLOCK_KEYS, KeyBlock, Products
from engine_worker.kernels.cpu.processors import Processor
from engine_worker.kernels.cpu.vectors import (
    Sums,
    convert,
    exp2,
    fma,
    held,
    lanes,
    nearest_int,
    peak,
    prefetch,
    scratch,
    splat,
    view,
)
from engine_worker.kernels.heads import Heads
from engine_worker.kernels.ir import LOG2_E, Buffer, Expr, index, let, loop, store
from engine_worker.kernels.layouts import KEYS, VALUES

LEAST_EXPONENT = -40
INFINITY_BITS, NAN_BITS = 0x7F800000, 0x7FC00000


class IntegerProducts(Products):
    per_word: ClassVar[int]
    value_bits: ClassVar[int]  # without the sign
    exp2_series: ClassVar[tuple[float, ...]]  # 2^x on [-1/2, 1/2], as exactly as a weight needs

    def __init__(self, processor: Processor, heads: Heads, cache: Buffer) -> None:
        super().__init__(processor, heads, cache)
        self._queries = scratch(self.most_queries, heads.size // self.per_word, dtype="int32")
        self._query_scales = scratch(self.most_queries)
        self._weights = scratch(processor.attention_height, BLOCK_KEYS // self.per_word, dtype="int32")
        self._units = scratch(BLOCK_PAGES, PAGE)  # what each key's weight counts for in a total

    @classmethod
    @abstractmethod
    def _key_levels(cls, vectors: list[Expr]) -> tuple[list[Expr], Expr]:
        """Also returns their scale."""

    @abstractmethod
    def _query_levels(self, query: Expr, vectors: list[Expr]) -> tuple[list[Expr], Expr]: ...

    @abstractmethod
    def _weight_levels(self, page: Expr, weights: Expr) -> Expr:
        """Only the low bits of each lane are kept."""

    def _first_score(self, query: Expr) -> Expr:
        """What the query's products are added to."""
        return 0

    @abstractmethod
    def _add_keys(self, queries: Expr, keys: Expr, total: Expr) -> Expr: ...

    @abstractmethod
    def _add_values(self, weights: Expr, values: Expr, total: Expr) -> Expr: ...

    @classmethod
    def store_token(
        cls, cache: Buffer, page: Expr, head: Expr, token: Expr, key: list[Expr], value: list[Expr]
    ) -> None:
        tail, words = cache.shape[3] - PAGE + token, PAGE // cls.per_word
        levels, scale = cls._key_levels(key)
        for n, vector in enumerate(levels):
            store(cache, [page, head, KEYS, T.ramp(n * words * PAGE + token, index(PAGE), words)], cls._packed(vector))
        store(cache, [page, head, KEYS, tail], T.reinterpret("int32", scale))

        # The margin keeps a level from rounding up to 2^bits.
        size, bits = T.reinterpret("int32", peak(value)), cls.value_bits
        exponent = held(T.max((size + (1 << 23 - bits) >> 23) - 126 - bits, LEAST_EXPONENT))
        unit = let(splat(T.reinterpret("float32", 127 - exponent << 23), PAGE))
        field = 32 // cls.per_word
        shift = let(splat(T.Cast("int32", token % cls.per_word * field), PAGE))
        own_part = let(splat(2**field - 1, PAGE) << shift)
        for n, vector in enumerate(value):
            at = page, head, VALUES, lanes((token // cls.per_word * len(value) + n) * PAGE, PAGE)
            store(cache, at, cache[at] & ~own_part | nearest_int(vector, unit) << shift & own_part)
        as_float = T.reinterpret("int32", T.Cast("float32", exponent))
        store(cache, [page, head, VALUES, tail], T.Select(size < INFINITY_BITS, as_float, NAN_BITS))

    def set_query(self, query: Expr, vectors: list[Expr]) -> None:
        levels, scale = self._query_levels(query, vectors)
        for n, vector in enumerate(levels):
            self._store_packed(self._queries, query, n, vector)
        store(self._query_scales, [query], scale * T.float32(LOG2_E * self.heads.score_scale))

    def read_block(self, block: KeyBlock) -> None:
        with loop(block.pages) as page:
            # Slots past the run hold another request's leftovers. Their units must be finite, to vanish times 0.
            exponents = nearest_int(self._tail(block, block.page(page), VALUES))
            exponents = T.min(T.max(exponents, splat(LEAST_EXPONENT, PAGE)), splat(128 - self.value_bits, PAGE))
            inverses = view(splat(127, PAGE) - exponents << 23, "float32")
            store(self._units, [page, lanes(0, PAGE)], inverses * splat(2.0**self.weight_bits, PAGE))

    def score(self, block: KeyBlock, first: Expr, count: int, scores: Buffer) -> None:
        with self._page_passes(block, count) as (numbers, cache_pages):
            sums = Sums([[splat(self._first_score(first + q), PAGE)] * len(numbers) for q in range(count)])
            with loop(self.heads.size // self.per_word) as word:
                keys = [self.cache[page, block.run.head, KEYS, lanes(word * PAGE, PAGE)] for page in cache_pages]
                for page in cache_pages:  # pages are too short for the hardware to fetch ahead
                    prefetch(self.cache, [page, block.run.head, VALUES, word * PAGE], cache_level=2)
                sums.add_products([self._queries[first + q, word] for q in range(count)], keys, self._add_keys)
            for n, (number, page) in enumerate(zip(numbers, cache_pages, strict=True)):
                scales, exponents = (let(self._tail(block, page, kind)) for kind in (KEYS, VALUES))
                for q in range(count):
                    scale = splat(self._query_scales[first + q], PAGE)
                    score = fma(convert(sums[q, n], "float32") * scales, scale, exponents)
                    store(scores, [q, lanes(number * PAGE, PAGE)], score)

    def weigh(self, q: Expr, page: Expr, scores: Expr) -> tuple[Expr, Expr]:
        weights = let(exp2(scores, self.exp2_series))
        self._store_packed(self._weights, q, page, self._weight_levels(page, weights))
        return weights, self._units[page, lanes(0, PAGE)]

    def sum_values(self, block: KeyBlock, count: int, sums: Buffer) -> None:
        size, words = self.heads.size, PAGE // self.per_word
        with self._value_passes(count) as starts:
            tile = Sums([[splat(0, PAGE)] * len(starts)] * count)
            with loop(block.pages) as page:
                at = block.page(page), block.run.head, VALUES
                next_keys = block.page(page + BLOCK_PAGES), block.run.head, KEYS
                with loop(words) as word:
                    for start in starts:
                        prefetch(self.cache, [*next_keys, word * size + start], cache_level=2)
                    values = [self.cache[*at, lanes(word * size + start, PAGE)] for start in starts]
                    weights = [self._weights[q, page * words + word] for q in range(count)]
                    tile.add_products(weights, values, self._add_values)
            for q in range(count):
                for n, start in enumerate(starts):
                    store(sums, [q, lanes(start, PAGE)], convert(tile[q, n], "float32"))

    @classmethod
    def _packed(cls, levels: Expr) -> Expr:
        return view(convert(levels, f"int{32 // cls.per_word}"), "int32", PAGE // cls.per_word)

    def _store_packed(self, rows: Buffer, row: Expr, number: Expr, levels: Expr) -> None:
        words = PAGE // self.per_word
        store(rows, [row, lanes(number * words, words)], self._packed(levels))

    def _tail(self, block: KeyBlock, cache_page: Expr, kind: int) -> Expr:
        return view(self.cache[cache_page, block.run.head, kind, lanes(self.cache.shape[3] - PAGE, PAGE)], "float32")
