"""Vector arithmetic that LLVM maps onto whatever registers the processor has."""

import functools
import math
from collections.abc import Callable, Sequence

from tvm import DataType
from tvm.tirx.script import builder as T

from engine_worker.kernels.ir import LOG2_E, Buffer, Expr, ceil_div, index, let, local, store

CACHE_LINE = 64
# Adding this to a small float leaves the nearest integer in the low bits of the sum.
ROUNDER, ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
# 2^x on [-1/2, 1/2], highest power first. The coefficients are those of Cephes' exp2f.
EXP2_SERIES = (1.535336e-4, 1.339887e-3, 9.618437e-3, 5.550332e-2, 2.402265e-1, 6.931472e-1, 1.0)


def parallel(extent: Expr) -> Expr:
    return T.parallel(index(extent))


def scratch(*shape: int, dtype: str = "float32") -> Buffer:
    """A local buffer that stays in memory, and begins a cache line, so that no vector lies across two.

    TVM aligns one to 16 bytes at most, but LLVM aligns an array of vectors to their size.
    """
    per_line = CACHE_LINE // DataType(dtype).itemsize
    lines = local(ceil_div(math.prod(shape), per_line), dtype=_vector_type(dtype, per_line))
    return T.decl_buffer([index(size) for size in shape], dtype, data=lines.data, scope="local")


def lanes(start: Expr, count: int) -> Expr:
    """An index that reads or writes `count` adjacent elements as one vector."""
    return T.ramp(index(start), T.int64(1), count)


def splat(value: Expr, count: int) -> Expr:
    return T.broadcast(T.float32(value) if isinstance(value, float) else value, count)


def width(vector: Expr) -> int:
    return int(vector.ty.dtype.lanes)


def convert(vector: Expr, dtype: str) -> Expr:
    return T.Cast(_vector_type(dtype, width(vector)), vector)


def view(vector: Expr, dtype: str, count: int | None = None) -> Expr:
    """Reinterprets the bits as `count` lanes of another type. By default the lane count stays the same."""
    return T.reinterpret(_vector_type(dtype, count or width(vector)), vector)


def fma(a: Expr, b: Expr, c: Expr) -> Expr:
    """Spelled out so that every tile size rounds alike, whatever the optimizer would choose."""
    return T.call_llvm_pure_intrin(str(a.ty.dtype), "llvm.fmuladd", a, b, c)


def reduce(operation: str, vector: Expr) -> Expr:
    """Folds the lanes with one of LLVM's reductions. `fadd` goes in lane order."""
    start = [T.float32(0)] if operation == "fadd" else []
    return T.call_llvm_pure_intrin(_scalar_type(vector), f"llvm.vector.reduce.{operation}", *start, vector)


def held(value: Expr) -> Expr:
    """Like `let`, through a buffer. TVM substitutes bound values into each other, which a long chain makes explode."""
    count = width(value)
    buffer, at = local(count, dtype=_scalar_type(value)), lanes(0, count) if count > 1 else index(0)
    store(buffer, [at], value)
    return let(buffer[at])


def fold(operation: Callable[[Expr, Expr], Expr], vector: Expr) -> Expr:
    """Combines the lanes by halving. For floats, LLVM's own reductions go lane by lane."""
    while (half := width(vector) // 2) >= 1:
        vector = held(vector)
        vector = operation(*(T.Shuffle([vector], list(range(start, start + half))) for start in (0, half)))
    return vector


def transposed(vectors: list[Expr]) -> list[Expr]:
    """Of a square whose side is a power of two. Each round interleaves the first half's vectors with the second's."""
    count, half = len(vectors), len(vectors) // 2
    orders = [[start + lane // 2 + lane % 2 * count for lane in range(count)] for start in (0, half)]
    for _ in range(count.bit_length() - 1):
        vectors = [let(T.Shuffle([vectors[n], vectors[half + n]], order)) for n in range(half) for order in orders]
    return vectors


def hadamard(vector: Expr) -> Expr:
    """Multiplies by the Hadamard matrix of the vector's width, which makes it longer by the root of that."""
    count = width(vector)
    for stride in (2**stage for stage in range(count.bit_length() - 1)):
        own = held(vector)
        partners = T.Shuffle([own], [lane ^ stride for lane in range(count)])
        vector = partners + T.Shuffle([own, -own], [lane + count * bool(lane & stride) for lane in range(count)])
    return vector


def as_levels(vectors: list[Expr]) -> tuple[list[Expr], Expr]:
    """Rounds to signed bytes, still in 32-bit lanes. Also returns their scale.

    x86 without VNNI sums two neighbours' products in 16 bits, which holds codes of 255 times levels that add up
    to 128. Every processor keeps to that, so that all give the same bits.
    """
    count, vectors = width(vectors[0]), [held(vector) for vector in vectors]
    pairs = [vector + T.Shuffle([vector], [lane ^ 1 for lane in range(count)]) for vector in vectors]
    size = peak([*vectors, *pairs])
    return levels_within(size, vectors), let(size * T.float32(1 / 127))


def levels_within(size: Expr, vectors: list[Expr]) -> list[Expr]:
    """Rounds to integers on the scale where `size` is 127."""
    unit = let(splat(T.float32(127) / T.max(size, T.float32(1e-30)), width(vectors[0])))
    return [let(nearest_int(vector, unit)) for vector in vectors]


def peak(vectors: list[Expr]) -> Expr:
    """The largest magnitude. They are compared as integers, among which a NaN is the largest instead of vanishing."""
    sizes = functools.reduce(T.max, (view(T.abs(vector), "int32") for vector in vectors))
    return held(T.reinterpret("float32", reduce("smax", sizes)))


def nearest_int(x: Expr, unit: Expr | None = None) -> Expr:
    """To `x`, or to `x * unit`."""
    rounder = splat(ROUNDER, width(x))
    return view(x + rounder if unit is None else fma(x, unit, rounder), "int32") - splat(ROUNDER_BITS, width(x))


def exp2(x: Expr, coefficients: Sequence[float] = EXP2_SERIES) -> Expr:
    """2^x for x <= 0, and exactly 0 far below. TVM's own makes a libm call for each lane."""
    x = held(x)
    count = width(x)
    # The sum's low bits are the nearest integer with a float's bias, so a shift makes them its power of two.
    biased = let(view(x + splat(ROUNDER + 127, count), "int32"))
    part = let(x - (view(biased, "float32") - splat(ROUNDER + 127, count)))
    series = splat(coefficients[0], count)
    for coefficient in coefficients[1:]:
        series = fma(series, part, splat(coefficient, count))
    return T.Select(x < splat(-100.0, count), splat(0.0, count), series * view(biased << splat(23, count), "float32"))


def times_sigmoid(x: Expr, argument: Expr) -> Expr:
    argument = let(argument)
    count = width(x)
    decay = let(exp2(T.abs(argument) * splat(-LOG2_E, count)))
    return T.Select(argument < splat(0.0, count), x * decay, x) / (decay + splat(1.0, count))


def prefetch(buffer: Buffer, at: Sequence[Expr], cache_level: int) -> None:
    """Asks for a cache line. An address outside the buffer is harmless."""
    read, locality, data = 0, 4 - cache_level, 1
    T.evaluate(T.call_llvm_intrin("void", "llvm.prefetch", T.address_of(buffer[tuple(at)]), read, locality, data))


class Sums:
    """A grid of vector sums, small enough to stay in registers."""

    def __init__(self, initial: list[list[Expr]]) -> None:
        self._width, self._dtype = width(initial[0][0]), _scalar_type(initial[0][0])
        self._grid = local(len(initial), len(initial[0]), self._width, dtype=self._dtype)
        for row, values in enumerate(initial):
            for column, value in enumerate(values):
                self[row, column] = value

    def __getitem__(self, at: tuple[int, int]) -> Expr:
        return self._grid[(*at, lanes(0, self._width))]

    def __setitem__(self, at: tuple[int, int], value: Expr) -> None:
        store(self._grid, [*at, lanes(0, self._width)], value)

    def add_products(
        self, scalars: list[Expr], vectors: list[Expr], multiply_add: Callable[[Expr, Expr, Expr], Expr] = fma
    ) -> None:
        """Adds each row's scalar times each column's vector."""
        vectors = [let(convert(vector, self._dtype)) for vector in vectors]
        for row, scalar in enumerate(scalars):
            spread = let(splat(scalar, self._width))
            for column, vector in enumerate(vectors):
                self[row, column] = multiply_add(spread, vector, self[row, column])


def _scalar_type(vector: Expr) -> str:
    return str(vector.ty.dtype).split("x")[0]


def _vector_type(scalar: str, count: int) -> str:
    return scalar if count == 1 else f"{scalar}x{count}"
