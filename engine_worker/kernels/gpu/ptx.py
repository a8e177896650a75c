"""The instructions that TIR does not have, each as a small CUDA function. The PTX ISA manual defines them.

An operand in memory or in a `local` buffer is given as its first element, such as `sums[n, 0]`.
"""

from collections.abc import Callable

from tvm.backend.cuda.op import cuda_func_call
from tvm.tirx.script import builder as T

from engine_worker.kernels.ir import Expr, let

CHUNK = 4  # words in the 16 bytes that `copy_async` moves, and that `load_matrices` takes from each row

_SHARED = '"r"((unsigned)__cvta_generic_to_shared(shared))'
_MMA = {
    "float16": "m16n8k16.row.col.f32.f16.f16.f32",
    "bfloat16": "m16n8k16.row.col.f32.bf16.bf16.f32",
    "float32": "m16n8k8.row.col.f32.tf32.tf32.f32",
}
_VECTORS = {1: "int", 2: "int2", 4: "int4"}


def _run(name: str, parameters: str, body: str, *arguments: Expr) -> None:
    source = f"__device__ __forceinline__ void {name}({parameters}) {{ {body} }}\n"
    T.evaluate(cuda_func_call(name, *arguments, source_code=source))


def _value(dtype: str, name: str, parameters: str, body: str, *arguments: Expr) -> Expr:
    """`body` assigns to `result`."""
    kind = {"float32": "float", "int32": "int"}[dtype]
    source = f"__device__ __forceinline__ {kind} {name}({parameters}) {{ {kind} result; {body} return result; }}\n"
    return let(cuda_func_call(name, *arguments, source_code=source, return_type=dtype))


def mma(kind: str, sums: Expr, a: Expr, b: Expr) -> None:
    """A warp adds A (16 lines) times B (8 lines) to 16 x 8 sums. A line is eight words. Lane `4 * g + t` holds:

    a: A[g, t], A[g + 8, t], A[g, t + 4], A[g + 8, t + 4]      b: B[g, t], B[g, t + 4]
    sums: [g, 2t], [g, 2t + 1], [g + 8, 2t], [g + 8, 2t + 1]

    Of a float32, only the first ten bits of the fraction count.
    """
    body = f"""asm volatile(
  "mma.sync.aligned.{_MMA[kind]} {{%0,%1,%2,%3}}, {{%4,%5,%6,%7}}, {{%8,%9}}, {{%0,%1,%2,%3}};"
  : "+f"(s[0]), "+f"(s[1]), "+f"(s[2]), "+f"(s[3])
  : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));"""
    _run(f"mma_{kind}", "float* s, const int* a, const int* b", body, *map(T.address_of, (sums, a, b)))


def load_matrices(registers: Expr, shared: Expr, *, transposed: bool = False) -> None:
    """Lanes `8 * n` to `8 * n + 7` name the rows of matrix n. Lane `4 * g + t` gets word t of row g of each matrix."""
    form = ".trans" if transposed else ""
    body = f"""asm volatile("ldmatrix.sync.aligned.m8n8.x4{form}.shared.b16 {{%0,%1,%2,%3}}, [%4];"
  : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : {_SHARED} : "memory");"""
    name = "load_matrices_transposed" if transposed else "load_matrices"
    _run(name, "int* r, const void* shared", body, T.address_of(registers), T.address_of(shared))


def copy_async(shared: Expr, source: Expr) -> None:
    body = f'asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: {_SHARED}, "l"(source) : "memory");'
    _run("copy_async", "void* shared, const void* source", body, T.address_of(shared), T.address_of(source))


def copy_async_or_zero(shared: Expr, source: Expr, is_read: Expr) -> None:
    operands = f'{_SHARED}, "l"(source), "r"(bytes)'
    body = f'asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: {operands} : "memory");'
    arguments = T.address_of(shared), T.address_of(source), T.Select(is_read, 16, 0)
    _run("copy_async_or_zero", "void* shared, const void* source, int bytes", body, *arguments)


def commit_copies() -> None:
    """Makes a group of this thread's copies since the last call."""
    _run("commit_copies", "", 'asm volatile("cp.async.commit_group;" ::: "memory");')


def wait_for_copies(pending: int) -> None:
    """Waits for all but the newest `pending` groups. Other threads' copies also need a barrier."""
    _run(f"wait_for_copies_{pending}", "", f'asm volatile("cp.async.wait_group {pending};" ::: "memory");')


def move(to: Expr, source: Expr, words: int) -> None:
    """One wide load and store. Both places must be aligned to its size."""
    body = f"*({_VECTORS[words]}*)to = *(const {_VECTORS[words]}*)source;"
    _run(f"move_{words}", "void* to, const void* source", body, T.address_of(to), T.address_of(source))


def move_from_l2(to: Expr, source: Expr) -> None:
    """Four floats that another thread block of this launch has written, which the L1 cache may not have."""
    body = "*(float4*)to = __ldcg((const float4*)source);"
    _run("move_from_l2", "float* to, const float* source", body, T.address_of(to), T.address_of(source))


def pack(kind: str, low: Expr, high: Expr) -> Expr:
    """Two floats, rounded to 16 bits each."""
    form = {"float16": "f16x2", "bfloat16": "bf16x2"}[kind]
    body = f'asm("cvt.rn.{form}.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));'
    return _value("int32", f"pack_{kind}", "float low, float high", body, low, high)


def fma_bfloat16_pairs(a: Expr, b: Expr, c: Expr) -> Expr:
    body = 'asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));'
    return _value("int32", "fma_bfloat16_pairs", "int a, int b, int c", body, a, b, c)


def permute_bytes(a: Expr, b: Expr, selectors: int) -> Expr:
    """Each hex digit chooses one byte of the result: 0 to 3 from `a`, and 4 to 7 from `b`."""
    body = "result = __byte_perm(a, b, selectors);"
    return _value("int32", "permute_bytes", "int a, int b, int selectors", body, a, b, T.int32(selectors))


def exp2(x: Expr) -> Expr:
    """Within two units in the last place, and exactly 1 at 0."""
    return _value("float32", "exp2_approx", "float x", 'asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));', x)


def across_lanes(combine: Callable[[Expr, Expr], Expr], value: Expr, lanes: int) -> Expr:
    """Reduces a float over each `lanes` adjacent lanes, along a fixed tree. All of them get the result."""
    body = "result = __shfl_xor_sync(0xFFFFFFFF, value, distance);"
    value = let(value)
    for distance in (1 << bit for bit in range(lanes.bit_length() - 1)):
        other = _value("float32", "exchange_lanes", "float value, int distance", body, value, T.int32(distance))
        value = let(combine(value, other))
    return value


def is_last_to_arrive(counter: Expr, warps: Expr) -> Expr:
    """True in the last of the warps that call it, which then sees what the others wrote. The counter returns to 0."""
    body = """
  __threadfence();
  __syncwarp();
  result = threadIdx.x % 32 == 0 && atomicInc((unsigned*)counter, (unsigned)warps - 1) == (unsigned)warps - 1;
  result = __shfl_sync(0xFFFFFFFF, result, 0);
  __syncwarp();
  __threadfence();"""
    return _value("int32", "is_last_to_arrive", "int* counter, int warps", body, T.address_of(counter), warps) != 0
