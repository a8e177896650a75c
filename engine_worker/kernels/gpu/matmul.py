"""The one matmul, for any row count, with or without tensor cores.

A thread block takes one tile of outputs and one band of rows. Its warps split the groups of inputs round-robin, and
their sums are added in warp order. Rows come in strips of eight. In each strip a thread holds four outputs of two
rows, which is the tensor cores' layout.
"""

from tvm.tirx.script import builder as T

from engine_worker.constants import TILE
from engine_worker.kernels.activations import Nonlinearity
from engine_worker.kernels.gpu.formats import Format
from engine_worker.kernels.gpu.hardware import Gpu
from engine_worker.kernels.gpu.mma import Mma, ptx_mma
from engine_worker.kernels.gpu.threads import WARP, barrier, launch, own_items, shared
from engine_worker.kernels.ir import Buffer, Expr, ceil_div, in_order, index, let, local, loop, store, when
from engine_worker.kernels.layouts import WeightBlock

BAND = 32
STRIP = 8
OWN_OUTPUTS, OWN_ROWS = 4, 2
OWN = [(output, row) for output in range(OWN_OUTPUTS) for row in range(OWN_ROWS)]
MMA_WORDS = 8
WARPS = 8


def matmul(
    gpu: Gpu,
    format: Format,
    nonlinearity: Nonlinearity[Format] | None,
    scale: float,
    inputs: Buffer,
    matrix: Buffer,
    *rest: Buffer,
) -> None:
    """`rest` is the bias and the residual, if there are any, and then the output."""
    *addends, out = rest
    rows = out.shape[0]
    threads = WARP * WARPS
    parts = 2 if nonlinearity and nonlinearity.is_gated else 1
    share = BAND * TILE // threads

    with launch(threads, int(out.shape[1]) // TILE, ceil_div(rows, BAND)) as (thread, tile, band):
        by_warp = shared(WARPS, BAND * TILE)
        products = local(parts, share)
        worker = _Thread(gpu, format, inputs, thread, let(band * BAND))
        for part in range(parts):
            worker.multiply(matrix, tile * parts + part, by_warp)
            barrier()
            with loop(share) as n:
                total = in_order(by_warp[warp, n * threads + thread] for warp in range(WARPS))
                store(products, [part, n], total)
            barrier()

        with loop(share) as n:
            item = let(n * threads + thread)
            at = (band * BAND + item // TILE, tile * TILE + item % TILE)
            with when(at[0] < rows):
                value = let(products[0, n] if scale == 1 else products[0, n] * T.float32(scale))
                for addend in addends:
                    value = let(addend[at[-len(addend.shape) :]] + value)
                if nonlinearity:
                    value = value / (T.float32(1) + T.exp(-nonlinearity.sigmoid_argument(value)))
                store(out, at, value * products[1, n] if parts == 2 else value)


class _Thread:
    def __init__(self, gpu: Gpu, format: Format, inputs: Buffer, thread: Expr, first_row: Expr) -> None:
        self.format = format
        self.inputs = inputs
        self.first_row = first_row
        self.warps = WARPS
        self.mma = (
            ptx_mma if gpu.has_tensor_cores and format.kind != "float32" else None
        )  # tensor cores would round a float32
        self.warp, self.g, self.t = let(thread // WARP), let(thread % WARP // 4), let(thread % 4)

    def multiply(self, matrix: Buffer, tile: Expr, by_warp: Buffer) -> None:
        """Leaves this thread's sums over its warp's groups in `by_warp`."""
        format = self.format
        strips = range(BAND // STRIP)
        sums = local(len(strips), len(OWN))
        totals = local(len(OWN), dtype=format.total_dtype)
        for strip in strips:
            for n in range(len(OWN)):
                store(sums, [strip, n], T.float32(0))

        with own_items(matrix.shape[1], self.warp, self.warps) as group:
            block = WeightBlock(matrix, tile, group)
            weights = self._load_fragments(block) if self.mma else []
            for strip in strips:
                with when(self.first_row + strip * STRIP < self.inputs.shape[0]):
                    rows = [self._row(strip, self.t * OWN_ROWS + r) for r in range(OWN_ROWS)]
                    for n, (_, r) in enumerate(OWN):
                        store(totals, [n], format.start(self.inputs, rows[r], group))
                    if self.mma:
                        self._add_with_mma(self.mma, totals, weights, self._row(strip, self.g), group)
                    else:
                        self._add_without_mma(totals, block, rows)
                    for n, (o, r) in enumerate(OWN):
                        value = format.finish(sums[strip, n], totals[n], block, self._output(o), self.inputs, rows[r])
                        store(sums, [strip, n], value)

        for strip in strips:
            for n, (o, r) in enumerate(OWN):
                item = (strip * STRIP + self.t * OWN_ROWS + r) * TILE + self._output(o)
                store(by_warp, [self.warp, item], sums[strip, n])

    def _output(self, number: int) -> Expr:
        return self.g * OWN_OUTPUTS + number

    def _row(self, strip: int, number: Expr) -> Expr:
        """Past the end, the last row is computed again and the result ignored."""
        return let(T.min(self.first_row + strip * STRIP + number, self.inputs.shape[0] - 1))

    def _add_without_mma(self, totals: Buffer, block: WeightBlock, rows: list[Expr]) -> None:
        with loop(self.format.words) as word:
            weights = [self.format.word(block, self._output(o), word) for o in range(OWN_OUTPUTS)]
            activations = [let(self.inputs[row, block.group, word]) for row in rows]
            for n, (o, r) in enumerate(OWN):
                store(totals, [n], self.format.add(totals[n], weights[o], activations[r]))

    # The instruction does not care which words a lane brings, so long as its weights and activations agree. Taking
    # words 2t and 2t + 1 of neighbouring outputs lets a thread read its weights 16 bytes at a time.

    def _load_fragments(self, block: WeightBlock) -> list[list[Expr]]:
        """This thread's words of weights, as [word, output]."""
        format = self.format
        fragments = []
        per_stored = self.format.words_per_stored
        for first in range(0, format.words, MMA_WORDS):
            for word in range(0, 2, per_stored):
                stored = local(OWN_OUTPUTS, dtype="int32")
                whole = T.ramp(0, 1, OWN_OUTPUTS)
                start = (first + 2 * self.t + word) // per_stored * TILE + self._output(0)
                store(stored, [whole], block[T.ramp(start, index(1), OWN_OUTPUTS)])
                fragments += [[format.widen(stored[o], p) for o in range(OWN_OUTPUTS)] for p in range(per_stored)]
        return fragments

    def _add_with_mma(self, mma: Mma, totals: Buffer, weights: list[list[Expr]], row: Expr, group: Expr) -> None:
        for turn in range(self.format.words // MMA_WORDS):
            activations = [let(self.inputs[row, group, turn * MMA_WORDS + 2 * self.t + word]) for word in range(2)]
            for o in range(0, OWN_OUTPUTS, 2):
                pairs = [weights[2 * turn + word][o + half] for word in range(2) for half in range(2)]
                mma(self.format.kind, 4 * self.g + self.t, totals, o * OWN_ROWS, pairs, activations)
