"""The kinds of processor that kernels are compiled for, and the integer dot product of each."""

import platform
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tvm.target import Target
from tvm.tirx.script import builder as T

from engine_worker.kernels.cpu.vectors import splat, view, width
from engine_worker.kernels.ir import Expr, let
from engine_worker.kernels.quantize import Q8_ZERO

# dot(total, codes, quad) adds four products to each int32 lane. A lane of `codes` holds the four weights of one
# output, and each lane of `quad` the same four activations. All of them compute the same exact integers.
Dot = Callable[[Expr, Expr, Expr], Expr]


def _as_bytes(vector: Expr) -> Expr:
    return view(vector, "int8", 4 * width(vector))


def _signed(codes: Expr) -> Expr:
    return _as_bytes(codes) ^ splat(T.int8(-Q8_ZERO), 4 * width(codes))


def _dot_vnni(total: Expr, codes: Expr, quad: Expr) -> Expr:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * width(total)}"
    return T.call_llvm_pure_intrin(str(total.ty.dtype), name, total, _as_bytes(codes), _as_bytes(quad))


def _dot_avx2(total: Expr, codes: Expr, quad: Expr) -> Expr:
    # Moving each weight's sign to its activation keeps pmaddubsw from saturating.
    weights = _signed(codes)
    sizes = T.call_llvm_pure_intrin("int8x32", "llvm.abs", weights, T.bool(False))
    flipped = T.call_llvm_pure_intrin("int8x32", "llvm.x86.avx2.psign.b", _as_bytes(quad), weights)
    pairs = T.call_llvm_pure_intrin("int16x16", "llvm.x86.avx2.pmadd.ub.sw", sizes, flipped)
    return total + T.call_llvm_pure_intrin("int32x8", "llvm.x86.avx2.pmadd.wd", pairs, splat(T.int16(1), 16))


def _halves(vector: Expr, bits: int, count: int) -> tuple[Expr, Expr]:
    """The signed low and high half of each lane."""
    whole, shift = let(view(vector, f"int{bits}", count)), splat(T.IntImm(f"int{bits}", bits // 2), count)
    return (whole << shift) >> shift, whole >> shift


def _dot_portable(total: Expr, codes: Expr, quad: Expr) -> Expr:
    count = width(total)
    even_weights, odd_weights = _halves(_signed(codes), 16, 2 * count)
    even_inputs, odd_inputs = _halves(quad, 16, 2 * count)
    low, high = _halves(even_weights * even_inputs + odd_weights * odd_inputs, 32, count)
    return total + low + high


@dataclass(frozen=True, eq=False)
class Processor:
    name: str
    flags: frozenset[str]  # as /proc/cpuinfo names them
    llvm_options: dict[str, object]
    dot: Dot
    dot_is_unsigned: bool  # then it leaves the codes' zero point in its sums
    lanes: int  # of a matmul vector
    matmul_heights: tuple[int, ...]
    matmul_accumulators: int
    attention_accumulators: int  # each a page wide

    @property
    def target(self) -> Target:
        return Target({"kind": "llvm", **self.llvm_options})


_X86_64_V3 = frozenset({"avx2", "fma", "f16c", "bmi1", "bmi2", "movbe"})
_X86_64_V4 = _X86_64_V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

# Fastest first.
PROCESSORS = (
    Processor(
        name="avx512-vnni",
        flags=_X86_64_V4 | {"avx512_vnni"},
        llvm_options={"mcpu": "x86-64-v4", "mattr": ["+avx512vnni"]},
        dot=_dot_vnni,
        dot_is_unsigned=True,
        lanes=16,
        matmul_heights=(6, 4, 2, 1),
        matmul_accumulators=12,
        attention_accumulators=24,
    ),
    Processor(
        name="avx2",
        flags=_X86_64_V3,
        llvm_options={"mcpu": "x86-64-v3"},
        dot=_dot_avx2,
        dot_is_unsigned=False,
        lanes=8,
        matmul_heights=(8, 4, 1),
        matmul_accumulators=8,
        attention_accumulators=6,
    ),
    Processor(
        name=f"portable-{platform.machine()}",
        flags=frozenset(),
        llvm_options={},
        dot=_dot_portable,
        dot_is_unsigned=False,
        lanes=8,
        matmul_heights=(4, 1),
        matmul_accumulators=4,
        attention_accumulators=6,
    ),
)


def usable_processors() -> list[Processor]:
    """The kinds whose code this machine can run, fastest first."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    return [processor for processor in PROCESSORS if processor.flags <= flags]
