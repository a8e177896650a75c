"""The low-rank products on a CPU. It implements `LowRankKernels`. Each rank, and then each output, has its own lane."""

from tvm import DataType
from tvm.relax.frontend import nn
from tvm.tirx.script import builder as T

from engine_worker.constants import GROUP, RANK_BLOCK, TILE
from engine_worker.kernels import ir
from engine_worker.kernels.cpu.loops import cover
from engine_worker.kernels.cpu.matmul import CACHE_LINE
from engine_worker.kernels.cpu.vectors import Sums, convert, fma, lanes, parallel, prefetch, splat, view
from engine_worker.kernels.ir import Buffer, Expr, ceil_div, in_order, index, let, local, loop, store, when
from engine_worker.kernels.layouts import INPUT_SCALE, QUADS
from engine_worker.kernels.lora import Band, TileParts
from engine_worker.kernels.parameters import Matrix

HEIGHTS = (4, 2, 1)  # the row counts that a pass can have
CHAINS = 4  # sums that take turns at a row's inputs, so that no addition waits for the one before
TASK_TILES = 32
LEAD = 4096  # bytes to prefetch ahead


def shrink(inputs: nn.Tensor, matrix: Matrix, bands: nn.Tensor, down: nn.Tensor, scales: nn.Tensor) -> nn.Tensor:
    return ir.call(lora_shrink, (), [inputs, bands, down, scales], (inputs.shape[0], *scales.shape[1:]))


def lora_shrink(inputs: Buffer, bands: Buffer, down: Buffer, scales: Buffer, out: Buffer) -> None:
    blocks, parts = (int(size) for size in scales.shape[1:3])
    with parallel(bands.shape[0] * blocks * parts) as task:
        band = Band(bands, task // (blocks * parts))
        block, part = let(task // parts % blocks), let(task % parts)
        ranks = lanes(0, RANK_BLOCK)

        def one_pass(first: Expr, count: int) -> None:
            rows = [band.row(first + r) for r in range(count)]
            sums = Sums([[splat(0.0, RANK_BLOCK)] * CHAINS] * count)
            values = local(count, GROUP)
            with loop(inputs.shape[1]) as group:
                _fetch_ahead(down, [band.slot, block, part, group * GROUP], GROUP * RANK_BLOCK)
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


def lora_expand(
    parts: TileParts, scale: float, shrunk: Buffer, bands: Buffer, scales: Buffer, up: Buffer, *rest: Buffer
) -> None:
    *biases, out = rest
    tiles = int(up.shape[2])
    tasks = ceil_div(tiles, TASK_TILES)
    with parallel(bands.shape[0] * tasks) as task:
        band, first_tile = Band(bands, task // tasks), let(task % tasks * TASK_TILES)

        def one_pass(first: Expr, count: int) -> None:
            rows = [band.row(first + r) for r in range(count)]
            with loop(T.min(tiles - first_tile, index(TASK_TILES))) as number:
                tile = let(first_tile + number)
                part = parts.of(tile)
                sums = Sums([[splat(0.0, TILE)]] * count)
                with loop(up.shape[1]) as block, when(band.has(scales, block, part)):
                    _fetch_ahead(up, [band.slot, block, tile, 0], RANK_BLOCK * TILE)
                    with loop(RANK_BLOCK) as rank:
                        weights = up[band.slot, block, tile, rank, lanes(0, TILE)]
                        sums.add_products([shrunk[row, block, part, rank] for row in rows], [weights])
                at = lanes(tile * TILE, TILE)
                for r, row in enumerate(rows):
                    product = let(sums[r, 0] * splat(float(scale), TILE))
                    store(out, [row, at], in_order([product, *(bias[at] for bias in biases)]))

        cover(band.rows, HEIGHTS, one_pass)


expand = lora_expand


def _activations(inputs: Buffer, row: Expr, group: Expr) -> Expr:
    """A group of a matmul's inputs, as floats."""
    if str(inputs.ty.dtype) == "float32":
        return inputs[row, group, lanes(0, GROUP)]
    levels = convert(view(inputs[row, group, lanes(0, QUADS)], "int8", GROUP), "float32")
    return levels * splat(T.reinterpret("float32", inputs[row, group, INPUT_SCALE]), GROUP)


def _fetch_ahead(weights: Buffer, at: list[Expr], count: int) -> None:
    size = DataType(str(weights.ty.dtype)).itemsize
    for offset in range(0, count, CACHE_LINE // size):
        prefetch(weights, [*at, LEAD // size + offset], cache_level=1)
