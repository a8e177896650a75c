"""Integer dot products, by instruction set. All of them come to the same exact sums.

In a vector of codes, each 32-bit lane holds four weights of one output, a byte each. In a quad, every lane holds
the same four activations.
"""

from abc import ABC, abstractmethod

from tvm.tirx.script import builder as T

from engine_worker.kernels.cpu.vectors import splat, view, width
from engine_worker.kernels.ir import Expr, let


class Dot(ABC):
    """Sums one group. The offset is what cancels the codes' zero point, for a dot that leaves it in."""

    needs_offset = True

    def start(self, offset: Expr) -> Expr:
        return offset

    @abstractmethod
    def add(self, total: Expr, codes: Expr, quad: Expr) -> Expr: ...

    def finish(self, total: Expr, offset: Expr) -> Expr:
        return total


class Vnni(Dot):
    def add(self, total: Expr, codes: Expr, quad: Expr) -> Expr:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * width(total)}"
        return T.call_llvm_pure_intrin(str(total.ty.dtype), name, total, _bytes(codes), _bytes(quad))


class Avx2Bytes(Dot):
    needs_offset = False

    def add(self, total: Expr, codes: Expr, quad: Expr) -> Expr:
        # Moving each weight's sign to its activation keeps the pairs from saturating.
        levels = _levels(codes)
        sizes = T.call_llvm_pure_intrin("int8x32", "llvm.abs", levels, T.bool(False))
        flipped = T.call_llvm_pure_intrin("int8x32", "llvm.x86.avx2.psign.b", _bytes(quad), levels)
        return total + _avx2_widen(_avx2_pairs(sizes, flipped))


class Avx2Nibbles(Dot):
    """Four-bit codes are small enough for a whole group to be summed in 16-bit lanes."""

    def start(self, offset: Expr) -> Expr:
        return splat(T.int16(0), 16)

    def add(self, total: Expr, codes: Expr, quad: Expr) -> Expr:
        return total + _avx2_pairs(_bytes(codes), _bytes(quad))

    def finish(self, total: Expr, offset: Expr) -> Expr:
        return _avx2_widen(total) + offset


class PortableNibbles(Dot):
    def add(self, total: Expr, codes: Expr, quad: Expr) -> Expr:
        count = width(total)
        even_weights, odd_weights = _halves(codes, 16, 2 * count)
        even_inputs, odd_inputs = _halves(quad, 16, 2 * count)
        low, high = _halves(even_weights * even_inputs + odd_weights * odd_inputs, 32, count)
        return total + low + high


class PortableBytes(PortableNibbles):
    needs_offset = False

    def add(self, total: Expr, codes: Expr, quad: Expr) -> Expr:
        return super().add(total, _levels(codes), quad)


def _bytes(vector: Expr) -> Expr:
    return view(vector, "int8", 4 * width(vector))


def _levels(codes: Expr) -> Expr:
    """Eight-bit codes without their zero point."""
    return _bytes(codes) ^ splat(T.int8(-128), 4 * width(codes))


def _avx2_pairs(unsigned: Expr, signed: Expr) -> Expr:
    return T.call_llvm_pure_intrin("int16x16", "llvm.x86.avx2.pmadd.ub.sw", unsigned, signed)


def _avx2_widen(pairs: Expr) -> Expr:
    return T.call_llvm_pure_intrin("int32x8", "llvm.x86.avx2.pmadd.wd", pairs, splat(T.int16(1), 16))


def _halves(vector: Expr, bits: int, count: int) -> tuple[Expr, Expr]:
    """The signed low and high half of each lane."""
    whole, shift = let(view(vector, f"int{bits}", count)), splat(T.IntImm(f"int{bits}", bits // 2), count)
    return (whole << shift) >> shift, whole >> shift
