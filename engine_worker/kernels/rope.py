"""A step's RoPE table, which all its layers read: for each row, the cosines, the sines and any scale of its queries."""

import math
from functools import reduce

from tvm.tirx.script import builder as T

from engine_worker.constants import GROUP
from engine_worker.kernels.heads import Rope
from engine_worker.kernels.ir import Buffer, Expr, let, store, when

TERMS = 12  # of each Taylor series, which is then within 2e-12 over half a turn


def table_width(rope: Rope) -> int:
    """The scale takes a whole group, so that rows stay aligned."""
    return 2 * len(rope.frequencies) + (GROUP if rope.query_scaling else 0)


def fill_pair(rope: Rope, frequencies: Buffer, table: Buffer, row: Expr, position: Expr, pair: Expr) -> None:
    pairs = len(rope.frequencies)
    # Angles are rounded to float32, as they were in training.
    cosine, sine = _cosine_and_sine(let(T.Cast("float32", position) * frequencies[pair]))
    store(table, [row, pair], T.Cast("float32", cosine * T.float64(rope.amplitude)))
    store(table, [row, pairs + pair], T.Cast("float32", sine * T.float64(rope.amplitude)))
    if scaling := rope.query_scaling:
        with when(pair == 0):
            growth = _logarithm(let(T.Cast("float32", 1 + position // scaling.period)))
            store(table, [row, 2 * pairs], T.float32(1) + T.float32(scaling.beta) * growth)


def _logarithm(x: Expr) -> Expr:
    """Of 1 or more. It is a series, since libm's varies by host."""
    bits = let(T.reinterpret("int32", x))
    mantissa = let(T.reinterpret("float32", bits & 0x7FFFFF | 0x3F800000))
    ratio = let((mantissa - T.float32(1)) / (mantissa + T.float32(1)))  # log(m) is 2 atanh of this
    square = let(ratio * ratio)
    series = reduce(lambda later, power: square * later + T.float32(2 / power), range(13, 0, -2), T.float32(2 / 15))
    return T.Cast("float32", (bits >> 23) - 127) * T.float32(math.log(2)) + series * ratio


def _cosine_and_sine(angle: Expr) -> tuple[Expr, Expr]:
    """In float64, for an angle of 0 or more. CUDA's own need local memory for large angles, and libm's vary by host."""
    angle = let(T.Cast("float64", angle))
    turns = T.Cast("float64", T.Cast("int32", angle * T.float64(1 / math.tau) + T.float64(0.5)))
    rest = let(angle - turns * T.float64(math.tau))
    square = let(rest * rest)

    def series(first_power: int) -> Expr:
        """Each term is a multiple of the one before, since TVM writes only 15 decimals of a float64 in CUDA."""
        powers = (2 * n + first_power for n in range(TERMS - 1, 0, -1))
        ratios = (T.float64(-1 / (power * (power - 1))) for power in powers)
        return reduce(lambda later, ratio: let(later * square * ratio + T.float64(1)), ratios, T.float64(1))

    return series(0), series(1) * rest
