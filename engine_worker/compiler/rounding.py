"""Decides which multiplications are fused with an addition, so that every processor rounds alike.

TVM lets LLVM fuse any that it likes, and its choice depends on the instruction set and on the code around.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm.ir.prim.expr import Add, Mul
from tvm.tirx.script import builder as T


@tvm.tirx.transform.prim_func_pass(opt_level=0)
def fix_rounding(function: tvm.tirx.PrimFunc, module: tvm.IRModule, context: tvm.transform.PassContext) -> Any:
    """`a * b + c`, written so, is fused. Any other product of floats is rounded before it is used."""
    fused = tvm_ffi.structural_map(function.body, (Add, _fused))
    return function.with_body(tvm_ffi.structural_map(fused, (Mul, _fenced)))


def _fused(total: Add) -> Any:
    for product, addend in ((total.a, total.b), (total.b, total.a)):
        if isinstance(product, Mul) and _is_float(product):
            return T.call_llvm_pure_intrin(str(total.ty.dtype), "llvm.fmuladd", product.a, product.b, addend)
    return total


def _fenced(product: Mul) -> Any:
    is_float = _is_float(product)
    return T.call_llvm_pure_intrin(str(product.ty.dtype), "llvm.arithmetic.fence", product) if is_float else product


def _is_float(value: Any) -> bool:
    return str(value.ty.dtype).startswith("float")
