"""Attention in 16-bit integers, which x86 multiplies two to a lane. They are about as exact as float16."""

from functools import reduce

from tvm.tirx.script import builder as T

from engine_worker.constants import PAGE
from engine_worker.kernels.cpu.attention.integers import IntegerProducts
from engine_worker.kernels.cpu.dots import add_pairs
from engine_worker.kernels.cpu.vectors import ROUNDER, fma, fold, held, nearest_int, splat, view
from engine_worker.kernels.ir import Expr, let

# Queries and keys are scaled to this length, so no level passes 16 bits and no score 32, whatever the head's size.
LENGTH = 32760


class Int16Products(IntegerProducts):
    per_word = 2
    weight_bits = value_bits = 12  # a key block's 128 products then fit in 32 bits
    exp2_series = (5.500893e-2, 2.422110e-1, 6.932829e-1, 1.0)

    @classmethod
    def _key_levels(cls, vectors: list[Expr]) -> tuple[list[Expr], Expr]:
        squares = reduce(lambda total, vector: let(fma(vector, vector, total)), vectors, splat(0.0, PAGE))
        length = held(T.sqrt(fold(lambda a, b: a + b, squares)))
        unit = let(splat(T.float32(LENGTH) / T.max(length, T.float32(1e-15)), PAGE))
        return [nearest_int(vector, unit) for vector in vectors], let(length * T.float32(1 / LENGTH))

    def _query_levels(self, query: Expr, vectors: list[Expr]) -> tuple[list[Expr], Expr]:
        return self._key_levels(vectors)

    def _weight_levels(self, page: Expr, weights: Expr) -> Expr:
        return view(fma(weights, splat(2.0**self.weight_bits, PAGE), splat(ROUNDER, PAGE)), "int32")

    def _add_keys(self, queries: Expr, keys: Expr, total: Expr) -> Expr:
        return add_pairs(self.processor, queries, keys, total)

    def _add_values(self, weights: Expr, values: Expr, total: Expr) -> Expr:
        return add_pairs(self.processor, weights, values, total)
