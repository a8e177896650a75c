"""Paged attention without tensor cores. It serves float32 caches, and start-up checks the other kernel against it.

A thread block takes one query head of one row. Keys come in tiles at fixed positions. A thread scores one key of the
tile, and then sums two dimensions of the tile's values.
"""

import operator
from collections.abc import Callable

from tvm.tirx.script import builder as T

from engine_worker.constants import PAGE
from engine_worker.kernels.gpu.attention.output import Output
from engine_worker.kernels.gpu.attention.places import KEYS, POSITION, TABLE, VALUES, cached, oldest_key
from engine_worker.kernels.gpu.floats import Floats
from engine_worker.kernels.gpu.threads import across_threads, barrier, fill, fma, launch, own_items, shared, unrolled
from engine_worker.kernels.heads import Heads
from engine_worker.kernels.ir import LOG2_E, MASKED, Buffer, Expr, ceil_div, let, local, loop, store, when
from engine_worker.kernels.layouts import look_up

THREADS = 128  # also the number of keys in a tile


def plain_attention(
    heads: Heads, floats: Floats, queries: Buffer, places: Buffer, page_table: Buffer, cache: Buffer, *rest: Buffer
) -> None:
    """`rest` is the buffers of an `Output`."""
    output = Output(heads, floats, rest)
    size, value_size, values = heads.size, heads.value_size, KEYS if heads.latent else VALUES
    with launch(THREADS, queries.shape[0], heads.queries) as (thread, row, head):
        kv_head = look_up([kv for kv, count in enumerate(heads.queries_per_kv) for _ in range(count)], head)
        position = let(places[row, POSITION])
        query, weights, by_thread = shared(size), shared(THREADS), shared(1, THREADS)
        turns = ceil_div(value_size // 2, THREADS)
        peak, total, score, outputs = local(1), local(1), local(1), local(turns, 2)
        fill(peak, MASKED)
        fill(total, 0)
        fill(outputs, 0)

        def read(kind: int, key: Expr, dimension: Expr) -> Expr:
            page = page_table[places[row, TABLE] + key // PAGE]
            return T.Cast("float32", cached(cache, page, kv_head, kind, key % PAGE, dimension))

        def across(combine: Callable[[Expr, Expr], Expr], value: Expr) -> Expr:
            return across_threads(combine, by_thread, thread, [value])[0]

        with when(position >= 0):
            with own_items(size, thread, THREADS) as dimension:
                store(query, [dimension], Floats(str(cache.ty.dtype)).read(queries, row, head * size + dimension))
            barrier()
            oldest = let(oldest_key(position, heads.window))
            with loop(position // THREADS + 1 - oldest // THREADS) as tile:
                start = let((oldest // THREADS + tile) * THREADS)
                first, end = let(T.max(start, oldest)), let(T.min(start + THREADS, position + 1))
                fill(score, MASKED)
                with when(T.And(start + thread >= first, start + thread < end)):
                    fill(score, 0)
                    with loop(size) as dimension:
                        store(score, [0], fma(query[dimension], read(KEYS, start + thread, dimension), score[0]))
                    store(score, [0], score[0] * T.float32(LOG2_E * heads.score_scale))

                highest = let(T.max(peak[0], across(T.max, score[0])))
                decay = let(T.exp2(peak[0] - highest))
                store(peak, [0], highest)
                store(weights, [thread], T.exp2(score[0] - highest))
                store(total, [0], fma(total[0], decay, weights[thread]))
                barrier()
                with unrolled(turns) as turn, unrolled(2) as n, when((turn * THREADS + thread) * 2 < value_size):
                    store(outputs, [turn, n], outputs[turn, n] * decay)
                    with loop(end - first) as key:
                        value = read(values, first + key, (turn * THREADS + thread) * 2 + n)
                        store(outputs, [turn, n], fma(weights[first + key - start], value, outputs[turn, n]))

            whole = across(operator.add, total[0])
            with unrolled(turns) as turn, when((turn * THREADS + thread) * 2 < value_size):
                sums = [outputs[turn, n] for n in range(2)]
                output.write(row, head, (turn * THREADS + thread) * 2, sums, peak[0], whole)
