"""Attention's products in 16-bit integers, which x86 multiplies two to a lane. They are about as exact as float16.

A page's keys are words of [pair of dimensions, token], and then each token's scale. Its values are words of
[pair of tokens, dimension], and then each token's exponent: a value is its level times 2 to that power. The exponent
is added to the token's score, so the weights carry it, and a key block's values are summed as plain integers.
"""

from functools import partial
from functools import reduce as fold_left

from tvm.tirx.script import builder as T

from engine_worker.constants import BLOCK_PAGES, PAGE
from engine_worker.kernels.cpu.attention.products import BLOCK_KEYS, KeyBlock, Products
from engine_worker.kernels.cpu.dots import add_pairs
from engine_worker.kernels.cpu.processors import Processor
from engine_worker.kernels.cpu.vectors import (
    ROUNDER,
    Sums,
    convert,
    exp2,
    fma,
    fold,
    held,
    lanes,
    nearest_int,
    prefetch,
    reduce,
    scratch,
    splat,
    view,
)
from engine_worker.kernels.heads import Heads
from engine_worker.kernels.ir import LOG2_E, Buffer, Expr, index, let, loop, store
from engine_worker.kernels.layouts import KEYS, VALUES

PAIRS = PAGE // 2
# Queries and keys are scaled to this length, so no level passes 16 bits and no score 32, whatever the head's size.
LENGTH = 32760
# Of a weight and of a value. A key block's 128 products then fit in 32 bits.
BITS = 12
LEAST_EXPONENT, MOST_EXPONENT = -40, 128 - BITS
# 2^x on [-1/2, 1/2], to 13 bits.
ROUGH_EXP2_SERIES = (5.500893e-2, 2.422110e-1, 6.932829e-1, 1.0)
INFINITY_BITS, NAN_BITS = 0x7F800000, 0x7FC00000


class IntegerProducts(Products):
    weight_bits = BITS

    def __init__(self, processor: Processor, heads: Heads, cache: Buffer) -> None:
        super().__init__(processor, heads, cache)
        self._add_pairs = partial(add_pairs, processor)
        self._queries = scratch(self.most_queries, heads.size // 2, dtype="int32")
        self._query_scales = scratch(self.most_queries)
        self._weights = scratch(processor.attention_height, BLOCK_KEYS // 2, dtype="int32")
        self._units = scratch(BLOCK_PAGES, PAGE)  # what each key's weight counts for in a total

    @staticmethod
    def store_token(cache: Buffer, page: Expr, head: Expr, token: Expr, key: list[Expr], value: list[Expr]) -> None:
        tail = cache.shape[3] - PAGE + token
        words, scale = _by_length(key)
        for n, vector in enumerate(words):
            store(cache, [page, head, KEYS, T.ramp(n * PAIRS * PAGE + token, index(PAGE), PAIRS)], vector)
        store(cache, [page, head, KEYS, tail], T.reinterpret("int32", scale))

        # As integers, NaNs are the largest magnitudes. The margin keeps a level from rounding up to 2^BITS.
        peak = held(reduce("smax", fold_left(T.max, (view(T.abs(vector), "int32") for vector in value))))
        exponent = held(T.max((peak + (1 << 23 - BITS) >> 23) - 126 - BITS, LEAST_EXPONENT))
        unit = let(splat(T.reinterpret("float32", 127 - exponent << 23), PAGE))
        shift = let(splat(T.Cast("int32", token % 2 * 16), PAGE))
        own_half = let(splat(0xFFFF, PAGE) << shift)
        for n, vector in enumerate(value):
            at = page, head, VALUES, lanes((token // 2 * len(value) + n) * PAGE, PAGE)
            store(cache, at, cache[at] & ~own_half | nearest_int(vector, unit) << shift & own_half)
        as_float = T.reinterpret("int32", T.Cast("float32", exponent))
        store(cache, [page, head, VALUES, tail], T.Select(peak < INFINITY_BITS, as_float, NAN_BITS))

    def set_query(self, query: Expr, vectors: list[Expr]) -> None:
        words, scale = _by_length(vectors)
        for n, vector in enumerate(words):
            store(self._queries, [query, lanes(n * PAIRS, PAIRS)], vector)
        store(self._query_scales, [query], scale * T.float32(LOG2_E * self.heads.score_scale))

    def read_block(self, block: KeyBlock) -> None:
        with loop(block.pages) as page:
            # Slots past the run hold another request's leftovers. Their units must be finite, to vanish times 0.
            exponents = nearest_int(self._tail(block, block.page(page), VALUES))
            exponents = T.min(T.max(exponents, splat(LEAST_EXPONENT, PAGE)), splat(MOST_EXPONENT, PAGE))
            store(self._units, [page, lanes(0, PAGE)], view(splat(127 + BITS, PAGE) - exponents << 23, "float32"))

    def score(self, block: KeyBlock, first: Expr, count: int, scores: Buffer) -> None:
        with self._page_passes(block, count) as (numbers, cache_pages):
            sums = Sums([[splat(0, PAGE)] * len(numbers)] * count)
            with loop(self.heads.size // 2) as pair:
                keys = [self.cache[page, block.run.head, KEYS, lanes(pair * PAGE, PAGE)] for page in cache_pages]
                for page in cache_pages:  # pages are too short for the hardware to fetch ahead
                    prefetch(self.cache, [page, block.run.head, VALUES, pair * PAGE], cache_level=2)
                sums.add_products([self._queries[first + q, pair] for q in range(count)], keys, self._add_pairs)
            for n, (number, page) in enumerate(zip(numbers, cache_pages, strict=True)):
                scales, exponents = (let(self._tail(block, page, kind)) for kind in (KEYS, VALUES))
                for q in range(count):
                    scale = splat(self._query_scales[first + q], PAGE)
                    score = fma(convert(sums[q, n], "float32") * scales, scale, exponents)
                    store(scores, [q, lanes(number * PAGE, PAGE)], score)

    def weigh(self, q: Expr, page: Expr, scores: Expr) -> tuple[Expr, Expr]:
        weights = let(exp2(scores, ROUGH_EXP2_SERIES))
        levels = view(fma(weights, splat(2.0**BITS, PAGE), splat(ROUNDER, PAGE)), "int32")
        store(self._weights, [q, lanes(page * PAIRS, PAIRS)], view(convert(levels, "int16"), "int32", PAIRS))
        return weights, self._units[page, lanes(0, PAGE)]

    def sum_values(self, block: KeyBlock, count: int, sums: Buffer) -> None:
        size = self.heads.size
        with self._value_passes(count) as starts:
            tile = Sums([[splat(0, PAGE)] * len(starts)] * count)
            with loop(block.pages) as page:
                at = block.page(page), block.run.head, VALUES
                next_keys = block.page(page + BLOCK_PAGES), block.run.head, KEYS
                with loop(PAIRS) as pair:
                    for start in starts:
                        prefetch(self.cache, [*next_keys, pair * size + start], cache_level=2)
                    values = [self.cache[*at, lanes(pair * size + start, PAGE)] for start in starts]
                    weights = [self._weights[q, page * PAIRS + pair] for q in range(count)]
                    tile.add_products(weights, values, self._add_pairs)
            for q in range(count):
                for n, start in enumerate(starts):
                    store(sums, [q, lanes(start, PAGE)], convert(tile[q, n], "float32"))

    def _tail(self, block: KeyBlock, cache_page: Expr, kind: int) -> Expr:
        return view(self.cache[cache_page, block.run.head, kind, lanes(self.cache.shape[3] - PAGE, PAGE)], "float32")


def _by_length(vectors: list[Expr]) -> tuple[list[Expr], Expr]:
    """Words of two levels each, and their scale."""
    squares = fold_left(lambda total, vector: let(fma(vector, vector, total)), vectors, splat(0.0, PAGE))
    length = held(T.sqrt(fold(lambda a, b: a + b, squares)))
    unit = let(splat(T.float32(LENGTH) / T.max(length, T.float32(1e-15)), PAGE))
    words = [view(convert(nearest_int(vector, unit), "int16"), "int32", PAIRS) for vector in vectors]
    return words, let(length * T.float32(1 / LENGTH))
