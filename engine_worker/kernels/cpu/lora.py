"""The low-rank products on a CPU. It implements `LowRankKernels`. Each rank, and then each output, has its own lane."""

from typing import NamedTuple, Self

import numpy as np
from tvm import DataType
from tvm.relax.frontend import nn
from tvm.tirx.script import builder as T

from engine_worker.constants import GROUP, RANK_BLOCK, TILE
from engine_worker.kernels import ir
from engine_worker.kernels.cpu.loops import cover
from engine_worker.kernels.cpu.vectors import (
    CACHE_LINE,
    Sums,
    convert,
    fma,
    lanes,
    parallel,
    prefetch,
    scratch,
    splat,
    view,
)
from engine_worker.kernels.ir import Buffer, Expr, in_order, index, let, loop, store, when
from engine_worker.kernels.layouts import INPUT_SCALE, QUADS
from engine_worker.kernels.lora import Band, TileParts
from engine_worker.kernels.parameters import Matrix

HEIGHTS = (4, 2, 1)  # the row counts that a pass can have
CHAINS = 4  # sums that take turns at a row's inputs, so that no addition waits for the one before
LEAD = 4096  # bytes to prefetch ahead


def shrink(inputs: nn.Tensor, matrix: Matrix, bands: nn.Tensor, down: nn.Tensor, scales: nn.Tensor) -> nn.Tensor:
    return ir.call(lora_shrink, (), [inputs, bands, down, scales], (inputs.shape[0], *scales.shape[1:]))


def expand(parts: TileParts, scale: float, tensors: list[nn.Tensor]) -> list[nn.Tensor]:
    """The matmul does it, before it scales its sums: a result as large as its own would not stay in the cache."""
    return [nn.Tensor.from_const(np.array(parts.parts, np.int32)), *tensors]


def lora_shrink(inputs: Buffer, bands: Buffer, down: Buffer, scales: Buffer, out: Buffer) -> None:
    blocks, parts = (int(size) for size in scales.shape[1:3])
    with parallel(bands.shape[0] * blocks * parts) as task:
        band = Band(bands, task // (blocks * parts))
        block, part = let(task // parts % blocks), let(task % parts)
        ranks = lanes(0, RANK_BLOCK)

        def one_pass(first: Expr, count: int) -> None:
            rows = [band.row(first + r) for r in range(count)]
            sums = Sums([[splat(0.0, RANK_BLOCK)] * CHAINS] * count)
            values = scratch(count, GROUP)
            with loop(inputs.shape[1]) as group:
                _fetch_ahead(down, [band.slot, block, part, group * GROUP], GROUP * RANK_BLOCK, cache_level=1)
                for r, row in enumerate(rows):
                    store(values, [r, lanes(0, GROUP)], _activations(inputs, row, group))
                with loop(GROUP // CHAINS) as turn:
                    for chain in range(CHAINS):
                        position = turn * CHAINS + chain
                        weights = let(convert(down[band.slot, block, part, group * GROUP + position, ranks], "float32"))
                        for r in range(count):
                            sums[r, chain] = fma(splat(values[r, position], RANK_BLOCK), weights, sums[r, chain])
            for r, row in enumerate(rows):
                total = in_order(sums[r, chain] for chain in range(CHAINS))
                store(out, [row, block, part, ranks], total * scales[band.slot, block, part, ranks])

        with when(T.And(band.rows > 0, band.has(scales, block, part))):
            cover(band.rows, HEIGHTS, one_pass)


class Expansion(NamedTuple):
    """The buffers that `expand` gives a matmul."""

    parts: Buffer
    shrunk: Buffer
    bands: Buffer
    scales: Buffer
    up: Buffer

    @classmethod
    def split_off(cls, buffers: list[Buffer]) -> tuple[Self | None, list[Buffer]]:
        """Also returns the matmul's other addends. Those are floats."""
        if not buffers or str(buffers[0].ty.dtype) != "int32":
            return None, buffers
        return cls(*buffers[: len(cls._fields)]), buffers[len(cls._fields) :]

    def add_to(self, products: Buffer, half: Expr, tile: Expr, first_row: Expr, height: Expr) -> None:
        """`products[half]` has a tile's sums for these rows, which are whole windows of the table."""
        part = let(index(self.parts[tile]))
        with loop(height) as entry:
            band = Band(self.bands, first_row + entry)

            def one_pass(first: Expr, count: int) -> None:
                rows = [band.row(first + r) for r in range(count)]
                places = [(half, row - first_row, lanes(0, TILE)) for row in rows]
                sums = Sums([[products[at]] for at in places])
                with loop(RANK_BLOCK) as rank:
                    weights = self.up[band.slot, block, tile, rank, lanes(0, TILE)]
                    sums.add_products([self.shrunk[row, block, part, rank] for row in rows], [weights])
                for r, at in enumerate(places):
                    store(products, at, sums[r, 0])

            with when(band.rows > 0), loop(self.up.shape[1]) as block, when(band.has(self.scales, block, part)):
                _fetch_ahead(self.up, [band.slot, block, tile, 0], RANK_BLOCK * TILE, cache_level=2)
                cover(band.rows, HEIGHTS, one_pass)


def _activations(inputs: Buffer, row: Expr, group: Expr) -> Expr:
    """A group of a matmul's inputs, as floats."""
    if str(inputs.ty.dtype) == "float32":
        return inputs[row, group, lanes(0, GROUP)]
    levels = convert(view(inputs[row, group, lanes(0, QUADS)], "int8", GROUP), "float32")
    return levels * splat(T.reinterpret("float32", inputs[row, group, INPUT_SCALE]), GROUP)


def _fetch_ahead(weights: Buffer, at: list[Expr], count: int, cache_level: int) -> None:
    size = DataType(str(weights.ty.dtype)).itemsize
    for offset in range(0, count, CACHE_LINE // size):
        prefetch(weights, [*at, LEAD // size + offset], cache_level)
