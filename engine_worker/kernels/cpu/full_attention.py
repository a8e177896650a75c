"""Attention in which every row sees every other, as in a vision encoder.

A task takes one head and a few vectors of queries, each query in its own lane. So the softmax never crosses lanes, keys
and values are read as scalars, and heads and rows can come in any number and size.
"""

from tvm.relax.frontend import nn
from tvm.tirx.script import builder as T

from engine_worker.kernels.cpu.loops import in_pieces
from engine_worker.kernels.cpu.processors import Processor
from engine_worker.kernels.cpu.vectors import Sums, exp2, fma, lanes, parallel, scratch, splat
from engine_worker.kernels.ir import LOG2_E, MASKED, Buffer, Expr, call, ceil_div, index, let, loop, store, when

LANES = 16
HEIGHT = 6  # keys, or dimensions of the values, that are multiplied with a task's queries in one pass
KEY_BLOCK = 8 * HEIGHT  # keys whose scores stay in the L1 cache


def attend_to_all(processor: Processor, qkv: nn.Tensor, head_size: int) -> nn.Tensor:
    rows, width = qkv.shape[0], qkv.shape[1] // 3
    kv = call(keys_and_values_by_head, (), [qkv], (2, width // head_size, rows, head_size))
    return call(full_attention, (processor,), [qkv, kv], (rows, width))


def keys_and_values_by_head(qkv: Buffer, kv: Buffer) -> None:
    """Makes each head's rows contiguous. Strided as in `qkv`, they would map to few sets of the CPU's cache."""
    heads, size = int(kv.shape[1]), int(kv.shape[3])
    with parallel(kv.shape[2]) as row, loop(2) as kind, loop(heads) as head:
        store(kv, [kind, head, row, lanes(0, size)], qkv[row, lanes(((kind + 1) * heads + head) * size, size)])


def full_attention(processor: Processor, qkv: Buffer, kv: Buffer, out: Buffer) -> None:
    _, heads, rows, size = map(int, kv.shape)
    vectors = processor.attention_accumulators // HEIGHT
    queries = vectors * LANES
    bands = ceil_div(rows, queries)
    with parallel(heads * bands) as task:
        head, first = let(task // bands), let(task % bands * queries)
        state = OnlineSoftmax(kv, head, vectors, scratch(size, queries), scratch(size, queries))
        with loop(queries) as query, loop(size) as dimension:
            # Past the end, the last row is computed again and the result ignored.
            value = qkv[T.min(first + query, index(rows - 1)), head * size + dimension]
            store(state.queries, [dimension, query], value * T.float32(LOG2_E * size**-0.5))
        in_pieces(rows, KEY_BLOCK, state.advance)
        state.finish()
        with loop(queries) as query, when(first + query < rows), loop(size) as dimension:
            store(out, [first + query, head * size + dimension], state.outputs[dimension, query])


class OnlineSoftmax:
    """The running softmax of a task's queries, which lie along the last axis of every buffer."""

    def __init__(self, kv: Buffer, head: Expr, vectors: int, queries: Buffer, outputs: Buffer) -> None:
        self.kv = kv
        self.head = head
        self.size = int(kv.shape[3])
        self.vectors = [lanes(number * LANES, LANES) for number in range(vectors)]
        width = vectors * LANES
        self.queries = queries
        self.outputs = outputs
        self.scores = scratch(KEY_BLOCK, width)
        self.peaks, self.totals, self.decays = scratch(width), scratch(width), scratch(width)
        for at in self.vectors:
            store(self.peaks, [at], splat(MASKED, LANES))
            store(self.totals, [at], splat(0.0, LANES))
            with loop(self.size) as dimension:
                store(self.outputs, [dimension, at], splat(0.0, LANES))

    def advance(self, first_key: Expr, keys: int) -> None:
        in_pieces(keys, HEIGHT, lambda first, count: self._score([first_key + first + n for n in range(count)], first))
        self._absorb(first_key, keys)

    def advance_up_to(self, first_key: Expr, keys: Expr) -> None:
        """For a count that is known only at run time. Scores past it repeat the last key's, and are not read."""
        with loop(ceil_div(keys, HEIGHT)) as piece:
            first = let(piece * HEIGHT)
            self._score([let(first_key + T.min(first + n, keys - 1)) for n in range(HEIGHT)], first)
        self._absorb(first_key, keys)

    def finish(self) -> None:
        with loop(self.size) as dimension:
            for at in self.vectors:
                store(self.outputs, [dimension, at], self.outputs[dimension, at] / self.totals[at])

    def _score(self, rows: list[Expr], first: Expr) -> None:
        sums = Sums([[splat(0.0, LANES)] * len(self.vectors)] * len(rows))
        with loop(self.size) as dimension:
            keys = [self.kv[0, self.head, row, dimension] for row in rows]
            sums.add_products(keys, [self.queries[dimension, at] for at in self.vectors])
        self._store_sums(sums, self.scores, first, len(rows))

    def _absorb(self, first_key: Expr, keys: Expr) -> None:
        self._softmax(keys)
        in_pieces(self.size, HEIGHT, lambda first, count: self._add_values(first_key, keys, first, count))

    def _softmax(self, keys: Expr) -> None:
        """Turns scores into weights relative to the highest score so far."""
        peaks = Sums([[self.peaks[at] for at in self.vectors]])
        with loop(keys) as key:
            for v, at in enumerate(self.vectors):
                peaks[0, v] = T.max(peaks[0, v], self.scores[key, at])
        totals = Sums([[splat(0.0, LANES)] * len(self.vectors)])
        with loop(keys) as key:
            for v, at in enumerate(self.vectors):
                weights = let(exp2(self.scores[key, at] - peaks[0, v]))
                store(self.scores, [key, at], weights)
                totals[0, v] = totals[0, v] + weights
        for v, at in enumerate(self.vectors):
            store(self.decays, [at], exp2(self.peaks[at] - peaks[0, v]))
            store(self.peaks, [at], peaks[0, v])
            store(self.totals, [at], fma(self.totals[at], self.decays[at], totals[0, v]))

    def _add_values(self, first_key: Expr, keys: Expr, first: Expr, count: int) -> None:
        sums = Sums([[self.outputs[first + n, at] * self.decays[at] for at in self.vectors] for n in range(count)])
        with loop(keys) as key:
            values = [self.kv[1, self.head, first_key + key, first + n] for n in range(count)]
            sums.add_products(values, [self.scores[key, at] for at in self.vectors])
        self._store_sums(sums, self.outputs, first, count)

    def _store_sums(self, sums: Sums, buffer: Buffer, first: Expr, count: int) -> None:
        for n in range(count):
            for v, at in enumerate(self.vectors):
                store(buffer, [first + n, at], sums[n, v])
