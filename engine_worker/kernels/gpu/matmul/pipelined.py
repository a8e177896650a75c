"""The tensor-core matmul.

Each sum has one float32 accumulator, which takes its inputs one fragment at a time in ascending order. So every tile
gives the same bits, and the row count may choose the tile. While a thread block multiplies one stage of weights and
activations in shared memory, asynchronous copies fill its other stages.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from tvm import tirx
from tvm.tirx.script import builder as T

from engine_worker.constants import STRIP, TILE
from engine_worker.kernels.gpu import ptx
from engine_worker.kernels.gpu.floats import FLOAT32
from engine_worker.kernels.gpu.formats import FRAGMENT_WORDS, Format
from engine_worker.kernels.gpu.hardware import Gpu
from engine_worker.kernels.gpu.matmul.epilogues import Block, Epilogue
from engine_worker.kernels.gpu.matmul.tiles import Tile, tiles_by_rows
from engine_worker.kernels.gpu.ptx import CHUNK
from engine_worker.kernels.gpu.threads import WARP, barrier, fill, for_own_chunks, launch, shared_words, unrolled
from engine_worker.kernels.ir import Buffer, Expr, ceil_div, let, local, loop, store, when

BAND = 8  # rows that one `mma` takes
TF32_BITS = -1 << 13  # those of a float32 that tensor cores read


def matmul(gpu: Gpu, format: Format, epilogue: Epilogue, inputs: Buffer, matrix: Buffer, *rest: Buffer) -> None:
    rows = inputs.shape[0]
    fixed_rows = int(rows) if isinstance(rows, tirx.IntImm) else None
    for tile, counts in tiles_by_rows(gpu, format, int(matrix.shape[0]), fixed_rows).items():
        with when(T.And(rows >= counts.start, rows < counts.stop)):
            matmul_in_tiles(gpu, tile, format, epilogue, inputs, matrix, *rest)


def matmul_in_tiles(
    gpu: Gpu, tile: Tile, format: Format, epilogue: Epilogue, inputs: Buffer, matrix: Buffer, *rest: Buffer
) -> None:
    pairs = tile.outputs // TILE
    # Rows vary fastest, so that the thread blocks which run together read the same weights.
    grid = ceil_div(inputs.shape[0], tile.rows), ceil_div(matrix.shape[0], pairs)
    with launch(tile.threads, *grid) as (thread, down, across):
        block = Block.in_grid(tile.rows, pairs, down, across, inputs, matrix, epilogue)
        multiply_block(gpu, tile, format, block, shared_words(tile.shared_words(gpu, format)), thread, rest)


def multiply_block(
    gpu: Gpu, tile: Tile, format: Format, block: Block, shared: Buffer, thread: Expr, rest: Sequence[Buffer]
) -> None:
    stages = _Stages(tile, format, block, shared, thread, tile.stages(gpu, format))
    warp = _Warp(tile, format, shared, thread)
    has_rows = let(warp.first_row < block.rows)

    with loop(stages.count - 1) as turn:
        stages.load(turn)
    with loop(stages.turns) as turn:
        ptx.wait_for_copies(stages.count - 2)
        barrier()  # this turn's stage is full, and no warp still reads the last turn's, which is loaded next
        stages.load(turn + stages.count - 1)
        with when(has_rows), unrolled(tile.groups(format)) as group, stages.when_inside(turn, group, 1):
            warp.multiply(stages.start(turn), group)

    barrier()
    warp.store_sums()
    barrier()
    block.finish(rest, thread, tile.threads, lambda r, o: FLOAT32.read_quad(shared[r * tile.result_words + o]))


class _Stages:
    """A stage is [strip, group, word] of weights, and then [row, word] of activations."""

    def __init__(self, tile: Tile, format: Format, block: Block, shared: Buffer, thread: Expr, count: int) -> None:
        self._tile = tile
        self._format = format
        self._block = block
        self._shared = shared
        self._thread = thread
        self._groups = int(block.matrix.shape[1])
        self.count = count
        self.turns = ceil_div(self._groups, tile.groups(format))

    def start(self, turn: Expr) -> Expr:
        return turn % self.count * self._tile.stage_words(self._format)

    def when_inside(self, turn: Expr, at: Expr, per_group: int) -> AbstractContextManager[None]:
        """Skips what lies past the last group, in a last turn that is not full."""
        groups = self._tile.groups(self._format)
        return (
            when(turn * groups * per_group + at < self._groups * per_group) if self._groups % groups else nullcontext()
        )

    def load(self, turn: Expr) -> None:
        tile, format, block = self._tile, self._format, self._block
        strip_words = tile.groups(format) * format.words

        def load_weights(strip: Expr, word: Expr) -> None:
            with self.when_inside(turn, word, format.words):
                source = format.word(block.matrix, block.strip(strip), turn * strip_words + word)
                ptx.copy_async(self._shared[self.start(turn) + strip * strip_words + word], source)

        def load_inputs(row: Expr, word: Expr) -> None:
            # A row past the end keeps whatever is there, which reaches only that row's sums.
            with when(row < block.rows), self.when_inside(turn, word, format.input_words):
                at = self.start(turn) + tile.weight_words(format) + row * tile.row_words + word
                ptx.copy_async(self._shared[at], block.inputs[block.input_row(row), turn * tile.depth + word])

        with when(turn < self.turns):
            for_own_chunks(tile.outputs // STRIP, strip_words, self._thread, tile.threads, load_weights)
            for_own_chunks(tile.rows, tile.depth, self._thread, tile.threads, load_inputs)
        ptx.commit_copies()  # even an empty group, so that a wait always counts the same


class _Warp:
    def __init__(self, tile: Tile, format: Format, shared: Buffer, thread: Expr) -> None:
        self._tile = tile
        self._format = format
        self._shared = shared
        self._lane = let(thread % WARP)
        across, down = tile.warps
        self._strips = tile.outputs // STRIP // across
        self._bands = tile.rows // BAND // down
        self._first_strip = let(thread // WARP % across * self._strips)
        self.first_row = let(thread // WARP // across * self._bands * BAND)
        self._sums = local(self._strips, self._bands, 4)
        fill(self._sums, 0)

    def multiply(self, stage: Expr, group: Expr) -> None:
        tile, format, lane = self._tile, self._format, self._lane
        inputs = local(self._bands, format.fragments, 2, dtype="int32")
        with unrolled(self._bands) as band, unrolled(format.fragments // 2) as half:
            row = self.first_row + band * BAND + lane % 8
            word = group * format.input_words + half * 2 * FRAGMENT_WORDS + lane // 8 * CHUNK
            at = stage + tile.weight_words(format) + row * tile.row_words + word
            ptx.load_matrices(inputs[band, 2 * half, 0], self._shared[at])
        with unrolled(self._strips) as strip:
            start = stage + ((self._first_strip + strip) * tile.groups(format) + group) * format.words
            weights = format.load_fragments(self._shared, start, lane)
            with unrolled(format.fragments) as n, unrolled(self._bands) as band:
                sums = self._sums[strip, band, 0]
                if format.type == "float32":
                    _mma_float32(sums, [weights[n, r] for r in range(4)], [inputs[band, n, r] for r in range(2)])
                else:
                    ptx.mma(format.floats.kind, sums, weights[n, 0], inputs[band, n, 0])

    def store_sums(self) -> None:
        """As [row, output], in place of the stages."""
        with unrolled(self._strips) as strip, unrolled(self._bands) as band, unrolled(4) as n:
            row = self.first_row + band * BAND + self._lane % 4 * 2 + n % 2
            output = (self._first_strip + strip) * STRIP + n // 2 * 8 + self._lane // 4
            store(self._shared, [row * self._tile.result_words + output], FLOAT32.bits(self._sums[strip, band, n]))


def _mma_float32(sums: Expr, a: list[Expr], b: list[Expr]) -> None:
    """Splits each float into the bits that tensor cores read and the rest. Only the product of two rests is dropped."""

    def split(words: list[Expr]) -> Buffer:
        parts = local(2, len(words), dtype="int32")
        for n, word in enumerate(words):
            store(parts, [0, n], word & TF32_BITS)
            store(parts, [1, n], FLOAT32.bits(FLOAT32.value(word) - FLOAT32.value(parts[0, n])))
        return parts

    left, right = split(a), split(b)
    for i, j in ((1, 0), (0, 1), (0, 0)):
        ptx.mma("float32", sums, left[i, 0], right[j, 0])
