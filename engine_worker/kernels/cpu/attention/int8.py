"""Attention in bytes, for `kv_cache_dtype=int8`: half the cache, and four products to a lane.

A few dimensions of a key are often far larger than the rest. So queries and keys are first turned by a Hadamard
matrix, which spreads those over the head and leaves the scores the same.
"""

import math

from tvm.tirx.script import builder as T

from engine_worker.constants import BLOCK_PAGES, PAGE
from engine_worker.kernels.cpu.attention.integers import IntegerProducts
from engine_worker.kernels.cpu.dots import add_quads
from engine_worker.kernels.cpu.processors import Processor
from engine_worker.kernels.cpu.vectors import (
    ROUNDER,
    as_levels,
    convert,
    fma,
    hadamard,
    held,
    lanes,
    levels_within,
    peak,
    reduce,
    scratch,
    splat,
    view,
)
from engine_worker.kernels.heads import Heads
from engine_worker.kernels.ir import Buffer, Expr, let, store

SIGN_BITS = 0x80808080 - 2**32
GOLDEN_STEP = 158  # 256 over the golden ratio, which spreads any run of keys evenly


class Int8Products(IntegerProducts):
    per_word = 4
    value_bits = 7
    weight_bits = math.log2(127)  # a weight is then the same as a signed byte and as an unsigned one
    exp2_series = (0.24, 0.703, 1.0)

    def __init__(self, processor: Processor, heads: Heads, cache: Buffer) -> None:
        super().__init__(processor, heads, cache)
        # x86 needs unsigned keys, so they are raised by 128 as they are read. A query's offset takes that off again.
        self._zero_point = 128 if processor.has_x86_dots else 0
        self._offsets = scratch(self.most_queries, dtype="int32")
        self._dither = scratch(BLOCK_PAGES, PAGE)  # in 256ths of a level, on top of ROUNDER
        for page in range(BLOCK_PAGES):
            steps = T.ramp(page * PAGE * GOLDEN_STEP + 128, GOLDEN_STEP, PAGE) & splat(255, PAGE)
            store(self._dither, [page, lanes(0, PAGE)], convert(steps, "float32") + splat(ROUNDER, PAGE))

    @classmethod
    def _key_levels(cls, vectors: list[Expr]) -> tuple[list[Expr], Expr]:
        vectors, stretch = _turned(vectors)
        size = peak(vectors)
        return levels_within(size, vectors), let(size * T.float32(1 / 127 / stretch))

    def _query_levels(self, query: Expr, vectors: list[Expr]) -> tuple[list[Expr], Expr]:
        vectors, stretch = _turned(vectors)
        levels, scale = as_levels(vectors)
        store(self._offsets, [query], reduce("add", sum(levels[1:], levels[0])) * -self._zero_point)
        return levels, let(scale * T.float32(1 / stretch))

    def _weight_levels(self, page: Expr, weights: Expr) -> Expr:
        """Rounded to the nearest, the many small weights beside a large one would all vanish. So they are dithered."""
        fine = fma(weights, splat(127.0 * 256, PAGE), self._dither[page, lanes(0, PAGE)])
        return view(fine, "int32") >> splat(8, PAGE)

    def _first_score(self, query: Expr) -> Expr:
        return self._offsets[query]

    def _add_keys(self, queries: Expr, keys: Expr, total: Expr) -> Expr:
        return add_quads(self.processor, keys ^ splat(SIGN_BITS, PAGE) if self._zero_point else keys, queries, total)

    def _add_values(self, weights: Expr, values: Expr, total: Expr) -> Expr:
        return add_quads(self.processor, weights, values, total)


def _turned(vectors: list[Expr]) -> tuple[list[Expr], float]:
    """In blocks of the largest power of two that divides the head. Also returns how much longer that makes it."""
    vectors, stride = [held(hadamard(vector)) for vector in vectors], 1
    while len(vectors) % (2 * stride) == 0:
        partners = [vectors[n ^ stride] for n in range(len(vectors))]
        vectors = [held(partners[n] + (-own if n & stride else own)) for n, own in enumerate(vectors)]
        stride *= 2
    return vectors, math.sqrt(stride * PAGE)
