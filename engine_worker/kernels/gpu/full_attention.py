"""Attention in which every row sees every other, as in a vision encoder, or every other of its own input.

A thread block takes one head and a band of rows. Each thread keeps one row's query and running softmax in registers,
and all threads read the same tile of keys and values from shared memory.
"""

from tvm.tirx.script import builder as T

from engine_worker.kernels.gpu.threads import barrier, fma, launch, own_items, shared
from engine_worker.kernels.ir import LOG2_E, MASKED, Buffer, Expr, ceil_div, index, let, local, loop, store, when
from engine_worker.kernels.packed import span_of

THREADS = 64
KEYS = 32  # in a tile
BANDS = 8  # thread blocks that share one head of a packed input


def full_attention(size: int, qkv: Buffer, out: Buffer) -> None:
    rows, width = map(int, out.shape)
    with launch(THREADS, ceil_div(rows, THREADS), width // size) as (thread, band, head):
        _attend(size, qkv, out, index(0), index(rows), thread, band, head)


def packed_attention(size: int, qkv: Buffer, ends: Buffer, out: Buffer) -> None:
    with launch(THREADS, ends.shape[0], int(out.shape[1]) // size, BANDS) as (thread, number, head, block):
        first, rows = span_of(ends, number)
        with own_items(ceil_div(rows, THREADS), block, BANDS) as band:
            _attend(size, qkv, out, first, rows, thread, band, head)


def _attend(size: int, qkv: Buffer, out: Buffer, first: Expr, rows: Expr, thread: Expr, band: Expr, head: Expr) -> None:
    """One band of the `rows` that begin at `first`."""

    def read(kind: int, row: Expr, dimension: Expr) -> Expr:
        """Past the end, the last row is read again and the result ignored."""
        return qkv[first + T.min(row, rows - 1), kind * int(out.shape[1]) + head * size + dimension]

    row = let(band * THREADS + thread)
    state = _OnlineSoftmax(size)
    for dimension in range(size):
        store(state.query, [dimension], read(0, row, dimension) * T.float32(LOG2_E * size**-0.5))
    with loop(ceil_div(rows, KEYS)) as tile:
        with own_items(KEYS * size, thread, THREADS) as item:
            for kind, buffer in ((1, state.keys), (2, state.values)):
                store(buffer, [item // size, item % size], read(kind, tile * KEYS + item // size, item % size))
        barrier()
        with loop(T.min(rows - tile * KEYS, index(KEYS))) as key:
            state.advance(key)
        barrier()
    with when(row < rows):
        for dimension in range(size):
            store(out, [first + row, head * size + dimension], state.output[dimension] / state.total[0])


class _OnlineSoftmax:
    """Loops over a head's dimensions are unrolled, since registers cannot be indexed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.keys = shared(KEYS, size)
        self.values = shared(KEYS, size)
        self.query = local(size)
        self.output = local(size)
        self.peak = local(1)
        self.total = local(1)
        store(self.peak, [0], T.float32(MASKED))
        store(self.total, [0], T.float32(0))
        for dimension in range(size):
            store(self.output, [dimension], T.float32(0))

    def advance(self, key: Expr) -> None:
        sums = [T.float32(0)] * 4  # so that each product need not wait for the one before
        for dimension in range(self.size):
            sums[dimension % 4] = let(fma(self.query[dimension], self.keys[key, dimension], sums[dimension % 4]))
        score = let((sums[0] + sums[1]) + (sums[2] + sums[3]))
        with when(score > self.peak[0]):
            decay = let(T.exp2(self.peak[0] - score))
            store(self.peak, [0], score)
            store(self.total, [0], self.total[0] * decay)
            for dimension in range(self.size):
                store(self.output, [dimension], self.output[dimension] * decay)
        weight = let(T.exp2(score - self.peak[0]))
        store(self.total, [0], self.total[0] + weight)
        for dimension in range(self.size):
            store(self.output, [dimension], fma(weight, self.values[key, dimension], self.output[dimension]))
