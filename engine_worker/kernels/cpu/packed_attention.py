"""Attention over packed inputs, in which a row sees all of its own input and nothing else.

A task takes one head of one input. Blocks of keys are counted from the input's first row, and each query has its own
lane, so a row's bits do not depend on where its input lies in the step.
"""

from tvm.relax.frontend import nn
from tvm.tirx.script import builder as T

from engine_worker.kernels.cpu.full_attention import HEIGHT, KEY_BLOCK, LANES, OnlineSoftmax, keys_and_values_by_head
from engine_worker.kernels.cpu.processors import Processor
from engine_worker.kernels.cpu.vectors import lanes, parallel, scratch, splat, transposed
from engine_worker.kernels.ir import LOG2_E, Buffer, call, ceil_div, index, let, loop, store, when
from engine_worker.kernels.packed import span_of


def attend_within(processor: Processor, qkv: nn.Tensor, head_size: int, ends: nn.Tensor) -> nn.Tensor:
    rows, width = qkv.shape[0], qkv.shape[1] // 3
    kv = call(keys_and_values_by_head, (), [qkv], (2, width // head_size, rows, head_size))
    return call(packed_attention, (processor,), [qkv, kv, ends], (rows, width))


def packed_attention(processor: Processor, qkv: Buffer, kv: Buffer, ends: Buffer, out: Buffer) -> None:
    heads, size = int(kv.shape[1]), int(kv.shape[3])
    inputs, most = ends.shape[0], processor.attention_accumulators // HEIGHT  # vectors of queries in a band
    with parallel(heads * inputs) as task:
        # Threads begin with equal runs of tasks, so each run has every input.
        head = let(task // inputs)
        first, count = span_of(ends, let(task % inputs))
        last = let(first + count - 1)
        queries, outputs = scratch(size, most * LANES), scratch(size, most * LANES)

        with loop(ceil_div(count, most * LANES)) as band:
            start = let(first + band * most * LANES)
            vectors = let(T.min(ceil_div(last + 1 - start, LANES), index(most)))
            with loop(vectors) as vector, loop(size // LANES) as part:
                row, columns = let(start + vector * LANES), lanes(head * size + part * LANES, LANES)
                # Past the end, the last row is computed again, and so stored again with the same bits.
                square = transposed([let(qkv[T.min(row + n, last), columns]) for n in range(LANES)])
                for n, values in enumerate(square):
                    scaled = values * splat(LOG2_E * size**-0.5, LANES)
                    store(queries, [part * LANES + n, lanes(vector * LANES, LANES)], scaled)
            for width in range(1, most + 1):
                with when(vectors == width):
                    state = OnlineSoftmax(kv, head, width, queries, outputs)
                    with loop(ceil_div(count, KEY_BLOCK)) as block:
                        keys = let(T.min(count - block * KEY_BLOCK, index(KEY_BLOCK)))
                        state.advance_up_to(let(first + block * KEY_BLOCK), keys)
                    state.finish()
            with loop(vectors) as vector, loop(size // LANES) as part:
                row, columns = let(start + vector * LANES), lanes(head * size + part * LANES, LANES)
                square = transposed(
                    [let(outputs[part * LANES + n, lanes(vector * LANES, LANES)]) for n in range(LANES)]
                )
                for n, values in enumerate(square):
                    store(out, [T.min(row + n, last), columns], values)
