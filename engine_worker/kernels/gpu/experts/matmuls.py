"""The grouped matmul. A thread block takes an item of work, and gathers its rows as it loads them.

The grid has room for the most items that a step of this size can have, so the host never learns the routing.
"""

from dataclasses import dataclass
from functools import cached_property, partial

from tvm.tirx.script import builder as T

from engine_worker.constants import MAX_STEP_TOKENS, TILE
from engine_worker.kernels.experts import Item, item_count
from engine_worker.kernels.gpu.formats import Format
from engine_worker.kernels.gpu.hardware import Gpu
from engine_worker.kernels.gpu.matmul import pipelined, plain
from engine_worker.kernels.gpu.matmul.epilogues import Block, Epilogue
from engine_worker.kernels.gpu.matmul.tiles import FEW_ROWS, MEDIUM, Tile, tiles_for
from engine_worker.kernels.gpu.threads import WARP, launch, shared_words
from engine_worker.kernels.ir import Buffer, Expr, ceil_div, index, let, when
from engine_worker.kernels.mixture import Routing


@dataclass(frozen=True)
class Bands:
    """How many of an expert's rows an item has, by the step's row count."""

    gpu: Gpu
    format: Format
    routing: Routing
    experts: int  # on this rank

    @cached_property
    def tiles(self) -> dict[Tile, range]:
        """A tile serves until the average expert has nearly filled it. The plain matmul has the rows of the first."""
        tiles = [FEW_ROWS, MEDIUM, tiles_for(self.gpu, self.format)[-1]] if self.gpu.has_tensor_cores else [FEW_ROWS]
        ends = [1 + 3 * tile.rows * self.routing.experts // (4 * self.routing.top_k) for tile in tiles[:-1]]
        bounds = [min(each, MAX_STEP_TOKENS + 1) for each in (1, *ends, MAX_STEP_TOKENS + 1)]
        return {tile: rows for tile, rows in zip(tiles, map(range, bounds, bounds[1:]), strict=True) if rows}

    def height(self, rows: Expr) -> Expr:
        height = index(0)
        for tile, counts in self.tiles.items():
            height = T.Select(rows >= counts.start, index(tile.rows), height)
        return let(height)

    @property
    def most_items(self) -> int:
        return self.experts + MAX_STEP_TOKENS * self.routing.top_k // FEW_ROWS.rows


def grouped_matmul(
    bands: Bands,
    format: Format,
    epilogue: Epilogue,
    choices_per_input: int,
    experts: Buffer,
    members: Buffer,
    work: Buffer,
    inputs: Buffer,
    matrix: Buffer,
    *rest: Buffer,
) -> None:
    """The result has a row for each choice. `experts` only gives the row count."""
    gpu, (rows, top_k) = bands.gpu, experts.shape
    expert_pairs = int(matrix.shape[0]) // bands.experts

    def block_of(item: Item, pairs: int, across: Expr) -> Block:
        def input_row(n: Expr) -> Expr:
            return item.choice(members, n) // choices_per_input

        first, end = let(item.expert * expert_pairs + across * pairs), let((item.expert + 1) * expert_pairs)
        return Block(item.size, input_row, partial(item.choice, members), pairs, first, end, inputs, matrix, epilogue)

    for tile, counts in bands.tiles.items():
        pairs = tile.outputs // TILE
        threads = tile.threads if gpu.has_tensor_cores else plain.WARPS * WARP
        items = T.min(rows * top_k, bands.experts + rows * top_k // tile.rows)
        with (
            when(T.And(rows >= counts.start, rows < counts.stop)),
            launch(threads, items, ceil_div(expert_pairs, pairs)) as (thread, number, across),
        ):
            shared = shared_words(tile.shared_words(gpu, format)) if gpu.has_tensor_cores else None
            with when(number < item_count(work)):
                block = block_of(Item.at(work, number), pairs, across)
                if gpu.has_tensor_cores:
                    pipelined.multiply_block(gpu, tile, format, block, shared, thread, rest)
                else:
                    plain.multiply_block(format, block, thread, rest)
