"""The tensor-core instruction."""

from collections.abc import Callable

from tvm.backend.cuda.op import cuda_func_call
from tvm.tirx.script import builder as T

from engine_worker.kernels.ir import Buffer, Expr

# mma(kind, lane, sums, first, a, b): a warp adds A (16 outputs) times B (8 rows) to `sums[first : first + 4]`.
# Both are eight 32-bit words deep. With g = lane // 4 and t = lane % 4, a lane holds
#   a: A[g, t], A[g + 8, t], A[g, t + 4], A[g + 8, t + 4]      b: B[g, t], B[g, t + 4]
#   sums: [g, 2t], [g, 2t + 1], [g + 8, 2t], [g + 8, 2t + 1]
Mma = Callable[[str, Expr, Buffer, int, list[Expr], list[Expr]], None]

# By kind: the PTX shape and types, and the C type and register constraint of a sum.
_INSTRUCTIONS = {
    "codes": ("m16n8k32.row.col.s32.u8.s8.s32", "int", "r"),
    "float16": ("m16n8k16.row.col.f32.f16.f16.f32", "float", "f"),
    "bfloat16": ("m16n8k16.row.col.f32.bf16.bf16.f32", "float", "f"),
}
_SOURCE = """
__device__ __forceinline__ void mma_{kind}({sum}* s, int a0, int a1, int a2, int a3, int b0, int b1) {{
  asm volatile("mma.sync.aligned.{instruction} {{%0,%1,%2,%3}}, {{%4,%5,%6,%7}}, {{%8,%9}}, {{%0,%1,%2,%3}};"
               : "+{r}"(s[0]), "+{r}"(s[1]), "+{r}"(s[2]), "+{r}"(s[3])
               : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}}
"""


def ptx_mma(kind: str, lane: Expr, sums: Buffer, first: int, a: list[Expr], b: list[Expr]) -> None:
    instruction, sum_type, constraint = _INSTRUCTIONS[kind]
    source = _SOURCE.format(kind=kind, instruction=instruction, sum=sum_type, r=constraint)
    T.evaluate(cuda_func_call(f"mma_{kind}", T.address_of(sums[first]), *a, *b, source_code=source))
