"""Integer dot products, by instruction set. All of them come to the same exact sums.

In a vector of codes, each 32-bit lane holds four weights of one output, a byte each. In a quad, every lane holds
the same four activations.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

from tvm.tirx.script import builder as T

from engine_worker.kernels.cpu.processors import Processor
from engine_worker.kernels.cpu.vectors import ROUNDER, ROUNDER_BITS, convert, fma, splat, view, width
from engine_worker.kernels.ir import Expr, let


class Dot(ABC):
    """Sums one group on top of an offset, which holds ROUNDER_BITS and cancels the codes' zero point."""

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


class X86Bytes(Dot):
    """Two products are summed in 16 bits. `as_levels` keeps that from saturating."""

    def add(self, total: Expr, codes: Expr, quad: Expr) -> Expr:
        return total + _x86_widen(_x86_byte_pairs(codes, quad))


class X86Nibbles(Dot):
    """Codes of up to five bits are small enough for a whole group to be summed in 16-bit lanes."""

    def start(self, offset: Expr) -> Expr:
        return splat(T.int16(0), 2 * width(offset))

    def add(self, total: Expr, codes: Expr, quad: Expr) -> Expr:
        return total + _x86_byte_pairs(codes, quad)

    def finish(self, total: Expr, offset: Expr) -> Expr:
        return _x86_widen(total) + offset


class ArmNibbles(Dot):
    def add(self, total: Expr, codes: Expr, quad: Expr) -> Expr:
        return T.call_llvm_pure_intrin("int32x4", "llvm.aarch64.neon.sdot", total, _bytes(codes), _bytes(quad))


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


class SignedBytes(Dot):
    """For an instruction set whose bytes are both signed, which eight-bit codes are only without their zero point."""

    def __init__(self, nibbles: Dot) -> None:
        self._nibbles = nibbles

    def start(self, offset: Expr) -> Expr:
        return splat(ROUNDER_BITS, width(offset))

    def add(self, total: Expr, codes: Expr, quad: Expr) -> Expr:
        return self._nibbles.add(total, _levels(codes), quad)

    def scaled(self, total: Expr, scales: Expr) -> Expr:
        return self._nibbles.scaled(total, scales)


def add_pairs(processor: Processor, a: Expr, b: Expr, total: Expr) -> Expr:
    """Each lane of `a` and of `b` holds two 16-bit integers. Their two products are added to the total's lane."""
    count = width(total)
    if not processor.has_x86_dots:
        for half in (list(range(start, 2 * count, 2)) for start in range(2)):
            x, y = (convert(T.Shuffle([view(each, "int16", 2 * count)], half), "int32") for each in (a, b))
            total = total + x * y
        return total
    if count > processor.lanes:
        return _by_halves(partial(add_pairs, processor), a, b, total)
    a, b = view(a, "int16", 2 * count), view(b, "int16", 2 * count)
    if processor.dots == "x86":
        return total + _x86_word_pairs(a, b)
    return T.call_llvm_pure_intrin(f"int32x{count}", f"llvm.x86.avx512.vpdpwssd.{32 * count}", total, a, b)


def add_quads(processor: Processor, a: Expr, b: Expr, total: Expr) -> Expr:
    """The same for four bytes in a lane. Those of `b` are signed, and those of `a` too, except on x86."""
    if width(total) > processor.lanes:
        return _by_halves(partial(add_quads, processor), a, b, total)
    return BY_BITS[processor.dots][8 if processor.has_x86_dots else 4].add(total, a, b)


def _by_halves(operation: Callable[..., Expr], *vectors: Expr) -> Expr:
    count, vectors = width(vectors[0]), tuple(map(let, vectors))
    halves = (list(range(start, start + count // 2)) for start in (0, count // 2))
    return T.Shuffle([operation(*(T.Shuffle([each], half) for each in vectors)) for half in halves], list(range(count)))


def _bytes(vector: Expr) -> Expr:
    return vector if "int8" in str(vector.ty.dtype) else view(vector, "int8", 4 * width(vector))


def _levels(codes: Expr) -> Expr:
    """Eight-bit codes without their zero point."""
    return _bytes(codes) ^ splat(T.int8(-128), 4 * width(codes))


def _x86_byte_pairs(unsigned: Expr, signed: Expr) -> Expr:
    name = {8: "llvm.x86.avx2.pmadd.ub.sw", 16: "llvm.x86.avx512.pmaddubs.w.512"}[width(signed)]
    return T.call_llvm_pure_intrin(f"int16x{2 * width(signed)}", name, _bytes(unsigned), _bytes(signed))


def _x86_word_pairs(a: Expr, b: Expr) -> Expr:
    name = {16: "llvm.x86.avx2.pmadd.wd", 32: "llvm.x86.avx512.pmaddw.d.512"}[width(a)]
    return T.call_llvm_pure_intrin(f"int32x{width(a) // 2}", name, a, b)


def _x86_widen(pairs: Expr) -> Expr:
    return _x86_word_pairs(pairs, splat(T.int16(1), width(pairs)))


def _halves(vector: Expr, bits: int, count: int) -> tuple[Expr, Expr]:
    """The signed low and high half of each lane."""
    whole = let(view(vector, f"int{bits}", count))
    shift = splat(T.IntImm(f"int{bits}", bits // 2), count)
    return (whole << shift) >> shift, whole >> shift


BY_BITS: dict[str, dict[int, Dot]] = {
    "vnni": {8: Vnni(), 5: Vnni(), 4: Vnni()},
    "x86": {8: X86Bytes(), 5: X86Nibbles(), 4: X86Nibbles()},
    "arm": {8: SignedBytes(ArmNibbles()), 5: ArmNibbles(), 4: ArmNibbles()},
    "portable": {8: SignedBytes(PortableNibbles()), 5: PortableNibbles(), 4: PortableNibbles()},
}
