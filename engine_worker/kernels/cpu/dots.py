"""Integer dot products, by instruction set. All of them come to the same exact sums.

In a vector of codes, each 32-bit lane holds four weights of one output, a byte each. In a quad, every lane holds
the same four activations.
"""

from abc import ABC, abstractmethod

from tvm.tirx.script import builder as T

from engine_worker.kernels.cpu.vectors import ROUNDER, fma, splat, view, width
from engine_worker.kernels.ir import Expr, let


class Dot(ABC):
    """Sums one group on top of an offset, which holds ROUNDER_BITS and cancels any zero point that is left in."""

    leaves_zero_point = True

    def start(self, offset: Expr) -> Expr:
        return offset

    @abstractmethod
    def add(self, total: Expr, codes: Expr, quad: Expr) -> Expr: ...

    def finish(self, total: Expr, offset: Expr) -> Expr:
        return total

    def scaled(self, total: Expr, scales: Expr) -> Expr:
        """Read as a float, a finished total is ROUNDER too high. One FMA subtracts that and applies the scales."""
        return fma(view(total, "float32"), scales, scales * splat(-ROUNDER, width(total)))


class Vnni(Dot):
    """LLVM encodes it for AVX-512 or for AVX-VNNI, whichever the target has."""

    def add(self, total: Expr, codes: Expr, quad: Expr) -> Expr:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * width(total)}"
        return T.call_llvm_pure_intrin(str(total.ty.dtype), name, total, _bytes(codes), _bytes(quad))


class Avx2Bytes(Dot):
    leaves_zero_point = False

    def add(self, total: Expr, codes: Expr, quad: Expr) -> Expr:
        # Moving each weight's sign to its activation keeps the pairs from saturating.
        levels = _levels(codes)
        sizes = T.call_llvm_pure_intrin("int8x32", "llvm.abs", levels, T.bool(False))
        flipped = T.call_llvm_pure_intrin("int8x32", "llvm.x86.avx2.psign.b", _bytes(quad), levels)
        return total + _avx2_widen(_avx2_pairs(sizes, flipped))


class Avx2Pairs(Dot):
    """For codes that are small enough not to saturate a pair."""

    def add(self, total: Expr, codes: Expr, quad: Expr) -> Expr:
        return total + _avx2_widen(_avx2_pairs(_bytes(codes), _bytes(quad)))


class Avx2Nibbles(Dot):
    """Four-bit codes are small enough for a whole group to be summed in 16-bit lanes."""

    def start(self, offset: Expr) -> Expr:
        return splat(T.int16(0), 16)

    def add(self, total: Expr, codes: Expr, quad: Expr) -> Expr:
        return total + _avx2_pairs(_bytes(codes), _bytes(quad))

    def finish(self, total: Expr, offset: Expr) -> Expr:
        return _avx2_widen(total) + offset


class ArmNibbles(Dot):
    def add(self, total: Expr, codes: Expr, quad: Expr) -> Expr:
        return T.call_llvm_pure_intrin("int32x4", "llvm.aarch64.neon.sdot", total, _bytes(codes), _bytes(quad))


class ArmBytes(ArmNibbles):
    leaves_zero_point = False

    def add(self, total: Expr, codes: Expr, quad: Expr) -> Expr:
        return super().add(total, _levels(codes), quad)


class PortableNibbles(Dot):
    def add(self, total: Expr, codes: Expr, quad: Expr) -> Expr:
        count = width(total)
        even_weights, odd_weights = _halves(codes, 16, 2 * count)
        even_inputs, odd_inputs = _halves(quad, 16, 2 * count)
        low, high = _halves(even_weights * even_inputs + odd_weights * odd_inputs, 32, count)
        return total + low + high

    def scaled(self, total: Expr, scales: Expr) -> Expr:
        """The same value, for a processor that cannot fuse."""
        return (view(total, "float32") - splat(ROUNDER, width(total))) * scales


class PortableBytes(PortableNibbles):
    leaves_zero_point = False

    def add(self, total: Expr, codes: Expr, quad: Expr) -> Expr:
        return super().add(total, _levels(codes), quad)


def _bytes(vector: Expr) -> Expr:
    return vector if "int8" in str(vector.ty.dtype) else view(vector, "int8", 4 * width(vector))


def _levels(codes: Expr) -> Expr:
    """Eight-bit codes without their zero point."""
    return _bytes(codes) ^ splat(T.int8(-128), 4 * width(codes))


def _avx2_pairs(unsigned: Expr, signed: Expr) -> Expr:
    return T.call_llvm_pure_intrin("int16x16", "llvm.x86.avx2.pmadd.ub.sw", unsigned, signed)


def _avx2_widen(pairs: Expr) -> Expr:
    return T.call_llvm_pure_intrin("int32x8", "llvm.x86.avx2.pmadd.wd", pairs, splat(T.int16(1), 16))


def _halves(vector: Expr, bits: int, count: int) -> tuple[Expr, Expr]:
    """The signed low and high half of each lane."""
    whole = let(view(vector, f"int{bits}", count))
    shift = splat(T.IntImm(f"int{bits}", bits // 2), count)
    return (whole << shift) >> shift, whole >> shift


BY_BITS: dict[str, dict[int, Dot]] = {
    "vnni": {8: Vnni(), 5: Vnni(), 4: Vnni()},
    "avx2": {8: Avx2Bytes(), 5: Avx2Pairs(), 4: Avx2Nibbles()},
    "arm": {8: ArmBytes(), 5: ArmNibbles(), 4: ArmNibbles()},
    "portable": {8: PortableBytes(), 5: PortableNibbles(), 4: PortableNibbles()},
}
