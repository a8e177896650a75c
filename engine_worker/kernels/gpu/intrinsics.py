"""Atomics, and other CUDA functions that TIR lacks."""

from tvm.backend.cuda.op import cuda_func_call
from tvm.tirx.script import builder as T

from engine_worker.kernels.ir import Expr, index, let


def _call(name: str, result: str, parameters: str, body: str, *arguments: Expr) -> Expr:
    c_type = {"void": "void", "int64": "long long"}[result]
    source = f"\n__device__ __forceinline__ {c_type} intrinsic_{name}({parameters}) {{ {body}; }}\n"
    return cuda_func_call(f"intrinsic_{name}", *arguments, source_code=source, return_type=result)


def shuffle_xor(value: Expr, lanes: int) -> Expr:
    body = "return __shfl_xor_sync(0xffffffff, value, lanes)"
    return let(_call("shuffle_xor", "int64", "long long value, int lanes", body, value, lanes))


def fetch(item: Expr) -> Expr:
    """Reads what another thread block may have written. Kernels' pointers are `restrict`, so plain loads may move."""
    return let(_call("fetch", "int64", "void* item", "return *(volatile long long*)item", T.address_of(item)))


def publish(item: Expr, value: Expr) -> None:
    body = "*(volatile long long*)item = value"
    T.evaluate(_call("publish", "void", "void* item, long long value", body, T.address_of(item), index(value)))


def atomic_add64(item: Expr, value: Expr) -> Expr:
    """Returns the value before."""
    body = "return atomicAdd((unsigned long long*)item, (unsigned long long)value)"
    return let(_call("add64", "int64", "void* item, long long value", body, T.address_of(item), index(value)))


def atomic_add32(item: Expr, value: Expr) -> None:
    body = "atomicAdd((unsigned*)item, (unsigned)value)"
    T.evaluate(_call("add32", "void", "void* item, long long value", body, T.address_of(item), index(value)))


def fence() -> None:
    T.evaluate(_call("fence", "void", "", "__threadfence()"))


def exp(x: Expr) -> Expr:
    return T.call_pure_extern("float32", "expf", x)
