"""Helpers for writing kernels with TVM's IR builder.

A kernel is a Python function that emits TIR as it runs. A Python loop is unrolled in the result; a
`with loop(...)` block is a loop in the result.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, reduce
from typing import Any, TypeAlias

from tvm import relax, tirx
from tvm.relax.frontend import nn
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

Expr: TypeAlias = Any
Buffer: TypeAlias = Any
Kernel: TypeAlias = Callable[..., None]
Options: TypeAlias = tuple[object, ...]  # hashable
Shape: TypeAlias = Sequence[Expr]
TensorType: TypeAlias = tuple[tuple[int | str, ...], str]  # (shape, dtype); a dynamic size is given by name

LOG2_E = math.log2(math.e)
MASKED = -1e30  # the attention score of a key that a query must not see


def call(kernel: Kernel, options: Options, inputs: list[nn.Tensor], shape: Shape, dtype: str = "float32") -> nn.Tensor:
    """Adds `kernel(*options, *inputs, output)` to the Relax function being built, and returns the output."""
    output = nn.Tensor.placeholder(shape, dtype)
    return nn.op.tensor_ir_op(define(kernel, options, _types([*inputs, output])), kernel.__name__, inputs, output)


def update(kernel: Kernel, options: Options, inputs: list[nn.Tensor]) -> nn.Tensor:
    """Like `call`, for a kernel that changes its last input in place."""
    changed = nn.Tensor.placeholder(inputs[-1].shape, inputs[-1].dtype)
    function = define(kernel, options, _types(inputs))
    return nn.op.tensor_ir_inplace_op(function, kernel.__name__, inputs, len(inputs) - 1, changed)


def call_for_several(
    kernel: Kernel,
    options: Options,
    inputs: list[nn.Tensor],
    outputs: Sequence[tuple[Shape, str]],
    updates: bool = False,
) -> tuple[nn.Tensor, ...]:
    """Like `call`, with a (shape, dtype) for each output. If it `updates` its last input, that is returned first."""
    results = [nn.Tensor.placeholder(*each) for each in outputs]
    function = define(kernel, options, _types([*inputs, *results]))
    if not updates:
        return nn.op.tensor_ir_op(function, kernel.__name__, inputs, results)
    changed = nn.Tensor.placeholder(inputs[-1].shape, inputs[-1].dtype)
    in_place = [len(inputs) - 1] + [-1] * len(results)
    return nn.op.tensor_ir_inplace_op(function, kernel.__name__, inputs, in_place, [changed, *results])


def call_global(name: str, arguments: list[Any], shape: Shape, dtype: str = "float32") -> nn.Tensor:
    """Like `call`, for a function that is registered with tvm-ffi when the library runs."""
    result_type = _relax_expr(nn.Tensor.placeholder(shape, dtype)).ty
    return nn.op.wrap_nested(relax.call_dps_packed(name, [*map(_relax_expr, arguments)], result_type), "result")


def _types(tensors: list[nn.Tensor]) -> tuple[TensorType, ...]:
    return tuple((tuple(n if isinstance(n, int) else n.name for n in t.shape), str(t.dtype)) for t in tensors)


@lru_cache(maxsize=64)  # every layer asks for the same kernels
def define(kernel: Kernel, options: Options, types: tuple[TensorType, ...]) -> tirx.PrimFunc:
    sizes = {n: index(n) if isinstance(n, int) else tirx.Var(n, "int64") for shape, _ in types for n in shape}
    with IRBuilder() as builder, T.prim_func(private=True):
        T.func_attr({"tirx.noalias": True})
        buffers = [T.buffer([sizes[n] for n in shape], dtype) for shape, dtype in types]
        kernel(*options, *(T.arg(f"buffer{number}", buffer) for number, buffer in enumerate(buffers)))
    return builder.get()


def index(value: Expr) -> Expr:
    """Indices are 64 bits wide, since a KV cache can pass 2^31 elements."""
    return T.int64(value) if isinstance(value, int) else T.Cast("int64", value)


def loop(extent: Expr) -> Any:
    return T.serial(index(extent))


def let(value: Expr) -> Expr:
    """Computes a value once, here."""
    return T.Bind(value)


def local(*shape: int, dtype: str = "float32") -> Buffer:
    """A local buffer. Without the annotation TVM puts it on the heap, and LLVM cannot move it into registers."""
    sizes = [index(size) for size in shape]
    return T.alloc_buffer(sizes, dtype, scope="local", annotations={"disable_lower_builtin": True})


def store(buffer: Buffer, at: Sequence[Expr], value: Expr) -> None:
    T.buffer_store(buffer, value, list(at))


def in_order(terms: Iterable[Expr]) -> Expr:
    """Sums the terms from left to right."""
    return reduce(lambda total, term: let(total + term), terms)


def ceil_div(a: Expr, b: int) -> Expr:
    return (a + (b - 1)) // b


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield


def _relax_expr(value: Any) -> Any:
    """The Relax expression behind an `nn.Tensor` or `nn.Object`, which TVM keeps private."""
    return value._expr  # noqa: SLF001
