"""What comes before and after attention over latents."""

from dataclasses import dataclass

from tvm.tirx.script import builder as T

from engine_worker.constants import GROUP, PAGE, TILE
from engine_worker.kernels.cpu.formats import Format
from engine_worker.kernels.cpu.matmul import BAND, Band
from engine_worker.kernels.cpu.processors import Processor
from engine_worker.kernels.cpu.rows import inverse_rms
from engine_worker.kernels.cpu.vectors import lanes, parallel, scratch
from engine_worker.kernels.heads import Heads
from engine_worker.kernels.ir import Buffer, Expr, ceil_div, index, let, loop, store
from engine_worker.kernels.latent import Rotation
from engine_worker.kernels.layouts import KEYS, Run


def store_latent(heads: Heads, rotation: Rotation, query_size: int, epsilon: float, *buffers: Buffer) -> None:
    """Fills the cache, and the rotated dimensions of the absorbed queries."""
    queries, projected, weight, rope_table, runs, page_table, cache, absorbed = buffers
    latent, first, dtype = heads.value_size, int(projected.shape[1]) - heads.size, str(cache.ty.dtype)
    with parallel(runs.shape[0]) as number:
        run = Run(runs, page_table, number, head=index(0))
        page = run.page(run.last_page)
        with loop(run.rows) as n:
            row, token = let(run.first_row + n), let(run.position % PAGE + n)
            scale = inverse_rms(projected, row, first, latent, epsilon)
            with loop(latent // GROUP) as group:
                normed = (
                    projected[row, lanes(first + group * GROUP, GROUP)] * scale * weight[lanes(group * GROUP, GROUP)]
                )
                transposed = T.ramp(group * GROUP * PAGE + token, index(PAGE), GROUP)
                store(cache, [page, 0, KEYS, transposed], T.Cast(f"{dtype}x{GROUP}", normed))
            with loop(rotation.pairs) as pair:
                for half, value in enumerate(rotation.turned(rope_table, projected, row, first + latent, pair)):
                    store(cache, [page, 0, KEYS, (latent + 2 * pair + half) * PAGE + token], T.Cast(dtype, value))
            with loop(heads.queries) as head, loop(rotation.pairs) as pair:
                start = (head + 1) * query_size - heads.rotated
                for half, value in enumerate(rotation.turned(rope_table, queries, row, start, pair)):
                    store(absorbed, [row, head * heads.size + latent + 2 * pair + half], value)


def matmul_by_head(
    processor: Processor, format: Format, heads: int, stride: int, x: Buffer, matrix: Buffer, out: Buffer
) -> None:
    """Each head's part of a float matrix takes its own columns of `x`, and fills the first of its columns of `out`."""
    rows, tiles = out.shape[0], int(matrix.shape[0])
    with parallel(ceil_div(rows, BAND) * tiles) as task:
        first_row, tile = let(task // tiles * BAND), let(task % tiles)
        head, height = let(tile // (tiles // heads)), let(T.min(rows - first_row, index(BAND)))
        products = scratch(1, BAND, TILE)
        band = Band(processor, format, _Groups(x, head * stride), matrix, lambda n: first_row + n, height)
        band.multiply(tile, tile + 1, products, 0)
        column = let(head * (out.shape[1] // heads) + tile % (tiles // heads) * TILE)
        with loop(height) as row:
            store(out, [first_row + row, lanes(column, TILE)], products[0, row, lanes(0, TILE)])


@dataclass(frozen=True, eq=False)
class _Groups:
    """The columns from `first` on, as the [row, group, position] that a matmul with float weights reads."""

    x: Buffer
    first: Expr

    def __getitem__(self, at: tuple[Expr, Expr, Expr]) -> Expr:
        row, group, position = at
        return self.x[row, self.first + group * GROUP + position]
