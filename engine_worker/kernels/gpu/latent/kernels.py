"""What comes before and after attention over latents."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm.tirx.script import builder as T

from engine_worker.constants import MAX_STEP_TOKENS, PAGE, TILE
from engine_worker.kernels.gpu import ptx
from engine_worker.kernels.gpu.attention.places import KEYS, OWN_PAGE, POSITION, cached
from engine_worker.kernels.gpu.floats import FLOAT32, QUAD, Floats
from engine_worker.kernels.gpu.formats import Format
from engine_worker.kernels.gpu.hardware import Gpu
from engine_worker.kernels.gpu.matmul import pipelined, plain
from engine_worker.kernels.gpu.matmul.epilogues import Block, Epilogue, Quad
from engine_worker.kernels.gpu.matmul.tiles import FEW_ROWS, MEDIUM
from engine_worker.kernels.gpu.rows import inverse_rms
from engine_worker.kernels.gpu.threads import WARP, fill, fma, launch, own_items, shared_words
from engine_worker.kernels.heads import Heads
from engine_worker.kernels.ir import Buffer, Expr, ceil_div, let, local, store, when
from engine_worker.kernels.latent import Rotation


def store_latent(heads: Heads, rotation: Rotation, floats: Floats, epsilon: float, *buffers: Buffer) -> None:
    """A warp splits a query into plain dimensions, as `floats`, and rotated ones. The last warp fills the cache."""
    queries, projected, weight, rope_table, places, cache, unrotated, absorbed = buffers
    latent, first = heads.value_size, int(projected.shape[1]) - heads.size
    size = int(unrotated.shape[1]) * floats.per_word // heads.queries
    stored = Floats(str(cache.ty.dtype))
    with launch(WARP, queries.shape[0], heads.queries + 1) as (lane, row, head):
        with when(head < heads.queries):
            start = let(head * (size + heads.rotated))
            with own_items(size // QUAD, lane, WARP) as quad:
                values = FLOAT32.read_quad(queries[row, start + quad * QUAD])
                floats.write(unrotated[row, (head * size + quad * QUAD) // floats.per_word], values)
            with own_items(rotation.pairs, lane, WARP) as pair:
                values = rotation.turned(rope_table, queries, row, start + size, pair)
                stored.write(absorbed[row, (head * heads.size + latent + 2 * pair) // stored.per_word], values)

        with when(T.And(head == heads.queries, places[row, POSITION] >= 0)):
            page, token = let(places[row, OWN_PAGE]), let(places[row, POSITION] % PAGE)
            squares = local(1)
            fill(squares, 0)
            with own_items(latent, lane, WARP) as dimension:
                value = let(projected[row, first + dimension])
                store(squares, [0], fma(value, value, squares[0]))
            scale = inverse_rms(ptx.across_lanes(operator.add, squares[0], WARP), latent, epsilon)
            with own_items(latent // QUAD, lane, WARP) as quad:
                quads = map(FLOAT32.read_quad, [projected[row, first + quad * QUAD], weight[quad * QUAD]])
                values = [value * scale * own for value, own in zip(*quads, strict=True)]
                stored.write(cached(cache, page, 0, KEYS, token, quad * QUAD), values)
            with own_items(rotation.pairs, lane, WARP) as pair:
                values = rotation.turned(rope_table, projected, row, first + latent, pair)
                stored.write(cached(cache, page, 0, KEYS, token, latent + 2 * pair), values)


def matmul_by_head(
    gpu: Gpu, format: Format, heads: int, floats: Floats, inputs: Buffer, matrix: Buffer, out: Buffer
) -> None:
    """Each head's part of the matrix takes its own columns of `inputs`, and fills the first of its columns of `out`."""
    rows, head_pairs = inputs.shape[0], int(matrix.shape[0]) // heads
    epilogue = _ByHead(floats, head_pairs * TILE, int(out.shape[1]) // heads)

    def block_of(height: int, pairs: int, down: Expr, across: Expr, head: Expr) -> Block:
        own = _Columns(inputs, let(head * (inputs.shape[1] // heads)))
        block = Block.in_grid(height, pairs, down, across, inputs, matrix, epilogue)
        first = let(head * head_pairs)
        return replace(block, inputs=own, first_pair=let(first + block.first_pair), end_pair=let(first + head_pairs))

    if not gpu.has_tensor_cores:
        with launch(plain.WARPS * WARP, ceil_div(rows, plain.ROWS), head_pairs, heads) as (thread, *at):
            plain.multiply_block(format, block_of(plain.ROWS, 1, *at), thread, [out])
        return
    for tile, fewest, most in ((FEW_ROWS, 1, FEW_ROWS.rows), (MEDIUM, FEW_ROWS.rows + 1, MAX_STEP_TOKENS)):
        pairs = tile.outputs // TILE
        grid = ceil_div(rows, tile.rows), ceil_div(head_pairs, pairs), heads
        with when(T.And(rows >= fewest, rows <= most)), launch(tile.threads, *grid) as (thread, *at):
            shared = shared_words(tile.shared_words(gpu, format))
            pipelined.multiply_block(gpu, tile, format, block_of(tile.rows, pairs, *at), shared, thread, [out])


@dataclass(frozen=True)
class _ByHead(Epilogue):
    floats: Floats
    outputs: int  # of each head
    stride: int  # words from one head's results to the next's

    def finish(self, buffers: Sequence[Buffer], row: Expr, a: Quad, b: Quad) -> None:
        for output, sums in (a, b):
            word = output // self.outputs * self.stride + output % self.outputs // self.floats.per_word
            self.floats.write(buffers[0][row, word], sums)


@dataclass(frozen=True, eq=False)
class _Columns:
    """A buffer's columns from `first` on."""

    buffer: Buffer
    first: Expr

    def __getitem__(self, at: tuple[Expr, Expr]) -> Expr:
        return self.buffer[at[0], self.first + at[1]]
