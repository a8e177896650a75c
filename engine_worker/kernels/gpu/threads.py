"""Thread blocks and their memory."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tvm.tirx.script import builder as T

from engine_worker.kernels.gpu.ptx import CHUNK
from engine_worker.kernels.ir import Buffer, Expr, ceil_div, index, let, loop, store, when

WARP = 32


@contextmanager
def launch(threads: int, *blocks: Expr) -> Iterator[tuple[Expr, ...]]:
    """Yields the thread index, and then the thread block's index on each axis. Only the first may exceed 65,535."""
    with ExitStack() as scopes:
        bindings = [*zip(blocks, ("blockIdx.x", "blockIdx.y", "blockIdx.z"), strict=False), (threads, "threadIdx.x")]
        *block, thread = (scopes.enter_context(T.launch_thread(axis, T.Cast("int32", n))) for n, axis in bindings)
        # Otherwise ptxas spills registers, to fit as many thread blocks on a multiprocessor as it can.
        scopes.enter_context(T.attr(0, "tirx.launch_bounds_min_blocks_per_sm", 1))
        yield tuple(let(index(number)) for number in (thread, *block))


def shared(*shape: int, dtype: str = "float32") -> Buffer:
    return T.alloc_buffer([index(size) for size in shape], dtype, scope="shared")


def shared_words(count: int) -> Buffer:
    """A kernel's one buffer of dynamic shared memory, which unlike `shared` may pass 48 KiB."""
    return T.alloc_buffer([index(count)], "int32", scope="shared.dyn")


def unrolled(extent: int) -> Any:
    """A loop that CUDA unrolls, so that the buffers it indexes stay in registers while the source stays short."""
    return T.serial(index(extent), annotations={"pragma_unroll": True})


def fill(buffer: Buffer, value: float) -> None:
    with ExitStack() as loops:
        store(buffer, [loops.enter_context(unrolled(int(size))) for size in buffer.shape], T.float32(value))


def barrier() -> None:
    T.evaluate(T.tvm_storage_sync("shared"))


@contextmanager
def own_items(count: Expr, thread: Expr, threads: int) -> Iterator[Expr]:
    """Loops over this thread's share of the items: every `threads`-th one."""
    with loop(ceil_div(index(count) - thread, threads)) as turn:
        yield let(turn * threads + thread)


def for_own_chunks(lines: int, words: int, thread: Expr, threads: int, copy: Callable[[Expr, Expr], None]) -> None:
    """Calls `copy(line, first word)` for this thread's share of some lines. Neighbours take adjacent 16 bytes."""
    chunks = words // CHUNK
    # A thread's chunks lie at constant distances from its first, so they need no registers for their addresses.
    per_line = max(threads // lines, math.gcd(chunks, 8))
    per_turn = threads // per_line
    with unrolled(ceil_div(lines, per_turn)) as turn, unrolled(ceil_div(chunks, per_line)) as part:
        line, chunk = turn * per_turn + thread // per_line, part * per_line + thread % per_line
        with when(T.And(line < lines, chunk < chunks)):
            copy(line, chunk * CHUNK)


def across_threads(combine: Callable[[Expr, Expr], Expr], scratch: Buffer, thread: Expr, own: list[Expr]) -> list[Expr]:
    """Reduces each value over the thread block, along a fixed tree. `scratch` is a shared [value, thread]."""
    for row, value in enumerate(own):
        store(scratch, [row, thread], value)
    barrier()
    half = int(scratch.shape[1]) // 2
    while half:
        with when(thread < half):
            for row in range(len(own)):
                store(scratch, [row, thread], combine(scratch[row, thread], scratch[row, thread + half]))
        barrier()
        half //= 2
    results = [let(scratch[row, 0]) for row in range(len(own))]
    barrier()
    return results


def fma(a: Expr, b: Expr, c: Expr) -> Expr:
    """Spelled out so that the compiler rounds every copy of a loop's body alike."""
    return T.call_pure_extern("float32", "fma", a, b, c)
