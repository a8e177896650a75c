"""The kinds of processor that kernels are compiled for."""

import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine_worker.errors import FixableError
from engine_worker.kernels.target import CompileTarget
from engine_worker.quantization.formats import CpuWeightFormat


@dataclass(frozen=True, eq=False)
class Processor(CompileTarget):
    name: str
    flags: frozenset[str]  # as /proc/cpuinfo names them
    llvm_options: dict[str, object]
    dots: str  # names its integer dot products in `dots.BY_BITS`
    lanes: int  # floats in a matmul's vectors
    matmul_heights: tuple[int, ...]  # the row counts that a matmul pass can have, tallest first
    matmul_accumulators: int  # vector sums that fit in registers
    attention_accumulators: int = 6  # the same for attention, whose vectors are a page wide
    attention_height: int = 6  # queries that are multiplied with a key in one pass
    # Float weights need no integer totals beside their sums, which can leave registers for taller passes.
    float_heights: tuple[int, ...] = ()

    ops_module = "engine_worker.kernels.cpu.ops"
    layout = CpuWeightFormat

    @property
    def options(self) -> dict[str, Any]:
        return {"kind": "llvm", **self.llvm_options}

    @property
    def has_x86_dots(self) -> bool:
        """They multiply pairs of 16-bit integers, and unsigned bytes by signed ones."""
        return self.dots in ("vnni", "x86")

    @property
    def arithmetic(self) -> str:
        is_fused = "fma" in self.flags or self.machine == "aarch64"
        return "fused multiply-add" if is_fused else self.name


_X86_64 = "x86_64-linux-gnu"
_X86_64_V3 = frozenset({"avx2", "fma", "f16c", "bmi1", "bmi2", "movbe"})
_X86_64_V4 = _X86_64_V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_WHOLE_DOTS = "+fast-dpwssd"  # or LLVM splits a 16-bit dot product in two wherever it sees a chain of them

# Fastest first.
PROCESSORS = (
    Processor(
        name="avx512-vnni",
        flags=_X86_64_V4 | {"avx512_vnni"},
        llvm_options={"mtriple": _X86_64, "mcpu": "x86-64-v4", "mattr": ["+avx512vnni", _WHOLE_DOTS]},
        dots="vnni",
        lanes=16,
        matmul_heights=(6, 4, 2, 1),
        matmul_accumulators=12,
        attention_accumulators=24,
        attention_height=12,
        float_heights=(12,),
    ),
    Processor(
        name="avx512",
        flags=_X86_64_V4,
        llvm_options={"mtriple": _X86_64, "mcpu": "x86-64-v4"},
        dots="x86",
        lanes=16,
        matmul_heights=(8, 4, 2, 1),
        matmul_accumulators=16,
        attention_accumulators=24,
        attention_height=12,
    ),
    Processor(
        name="avx-vnni",
        flags=_X86_64_V3 | {"avx_vnni"},
        llvm_options={"mtriple": _X86_64, "mcpu": "x86-64-v3", "mattr": ["+avxvnni", _WHOLE_DOTS]},
        dots="vnni",
        lanes=8,
        matmul_heights=(8, 4, 2, 1),
        matmul_accumulators=8,
    ),
    Processor(
        name="avx2",
        flags=_X86_64_V3,
        llvm_options={"mtriple": _X86_64, "mcpu": "x86-64-v3"},
        dots="x86",
        lanes=8,
        matmul_heights=(6, 4, 2, 1),
        matmul_accumulators=12,
    ),
    Processor(
        name="arm-dotprod",
        flags=frozenset({"asimddp"}),
        llvm_options={"mtriple": "aarch64-linux-gnu", "mattr": ["+neon", "+dotprod"]},
        dots="arm",
        lanes=4,
        matmul_heights=(6, 3, 1),
        matmul_accumulators=12,
    ),
    Processor(
        name=f"portable-{platform.machine()}",
        flags=frozenset(),
        llvm_options={},
        dots="portable",
        lanes=8,
        matmul_heights=(4, 1),
        matmul_accumulators=4,
    ),
)


def usable_processors(kind: str | None = None) -> list[Processor]:
    """The kinds whose code this machine can run, fastest first, or only the one that is named."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    usable = [processor for processor in PROCESSORS if processor.flags <= flags]
    if chosen := [processor for processor in usable if kind in (None, processor.name)]:
        return chosen
    remedy = f"leave cpu_kind out, or use {', '.join(processor.name for processor in usable)}"
    raise FixableError(f"this machine's processor cannot run the kind {kind!r}", remedy)
