"""The low-rank products on a GPU. It implements `LowRankKernels`. A thread block takes one band of rows.

A decode step has few bands, so `shrink` also splits the inputs into spans, whose sums `expand` adds in order.
"""

from tvm.relax.frontend import nn
from tvm.tirx.script import builder as T

from engine_worker.constants import ADAPTER_BAND, RANK_BLOCK, TILE
from engine_worker.kernels import ir
from engine_worker.kernels.gpu.floats import QUAD, Floats
from engine_worker.kernels.gpu.formats import format_for
from engine_worker.kernels.gpu.threads import barrier, fill, fma, launch, own_items, shared, unrolled
from engine_worker.kernels.ir import Buffer, ceil_div, in_order, let, local, loop, store, when
from engine_worker.kernels.lora import Band, TileParts
from engine_worker.kernels.parameters import Matrix

THREADS = 256
STRIPES = THREADS // RANK_BLOCK  # threads that take turns at the inputs of one rank
SPAN = 512


def shrink(inputs: nn.Tensor, matrix: Matrix, bands: nn.Tensor, down: nn.Tensor, scales: nn.Tensor) -> nn.Tensor:
    shape = inputs.shape[0], ceil_div(down.shape[3], SPAN), *scales.shape[1:]
    return ir.call(lora_shrink, (format_for(matrix.format.type).floats,), [inputs, bands, down, scales], shape)


def expand(parts: TileParts, scale: float, tensors: list[nn.Tensor]) -> list[nn.Tensor]:
    shrunk, _, _, up, *_ = tensors
    return [ir.call(lora_expand, (parts, scale), tensors, (shrunk.shape[0], up.shape[2] * TILE))]


def lora_shrink(floats: Floats, inputs: Buffer, bands: Buffer, down: Buffer, scales: Buffer, out: Buffer) -> None:
    _, blocks, parts, width, _ = (int(size) for size in down.shape)
    with launch(THREADS, bands.shape[0], out.shape[1], blocks * parts) as (thread, entry, span, own):
        band, block, part = Band(bands, entry), let(own // parts), let(own % parts)
        stripe, rank = let(thread // RANK_BLOCK), let(thread % RANK_BLOCK)
        by_stripe = shared(STRIPES, ADAPTER_BAND, RANK_BLOCK)
        sums = local(ADAPTER_BAND)
        with when(T.And(band.rows > 0, band.has(scales, block, part))):
            fill(sums, 0)
            with unrolled(SPAN // (STRIPES * QUAD)) as turn:
                column = let(span * SPAN + (turn * STRIPES + stripe) * QUAD)
                with when(column < width):
                    weights = [
                        let(T.Cast("float32", down[band.slot, block, part, column + n, rank])) for n in range(QUAD)
                    ]
                    with unrolled(ADAPTER_BAND) as r, when(r < band.rows):
                        values = floats.read_quad(inputs[band.row(r), column // floats.per_word])
                        for value, weight in zip(values, weights, strict=True):
                            store(sums, [r], fma(value, weight, sums[r]))
            with unrolled(ADAPTER_BAND) as r:
                store(by_stripe, [stripe, r, rank], sums[r])
            barrier()
            with when(stripe < band.rows):  # each stripe now finishes one row
                total = in_order(by_stripe[each, stripe, rank] for each in range(STRIPES))
                store(out, [band.row(stripe), span, block, part, rank], total * scales[band.slot, block, part, rank])


def lora_expand(
    parts: TileParts, scale: float, shrunk: Buffer, bands: Buffer, scales: Buffer, up: Buffer, *rest: Buffer
) -> None:
    *biases, out = rest
    _, spans, blocks, count, _ = shrunk.shape
    with launch(THREADS, bands.shape[0], ceil_div(int(out.shape[1]), THREADS)) as (thread, entry, across):
        band, column = Band(bands, entry), let(across * THREADS + thread)
        part = parts.of(column // TILE)
        totals = shared(ADAPTER_BAND, int(count), RANK_BLOCK)
        sums = local(ADAPTER_BAND)
        fill(sums, 0)
        with when(T.And(band.rows > 0, band.slot >= 0)), loop(blocks) as block:
            with own_items(band.rows * count * RANK_BLOCK, thread, THREADS) as item:
                r, own, rank = let(item // (count * RANK_BLOCK)), let(item // RANK_BLOCK % count), item % RANK_BLOCK
                with when(band.has(scales, block, own)):
                    row = band.row(r)
                    store(totals, [r, own, rank], in_order(shrunk[row, n, block, own, rank] for n in range(int(spans))))
            barrier()
            with when(T.And(column < out.shape[1], band.has(scales, block, part))), unrolled(RANK_BLOCK) as rank:
                weight = let(T.Cast("float32", up[band.slot, block, column // TILE, rank, column % TILE]))
                with unrolled(ADAPTER_BAND) as r, when(r < band.rows):
                    store(sums, [r], fma(totals[r, part, rank], weight, sums[r]))
            barrier()
        with when(column < out.shape[1]), unrolled(ADAPTER_BAND) as r, when(r < band.rows):
            bias = biases[0][column] if biases else T.float32(0)
            store(out, [band.row(r), column], fma(sums[r], T.float32(scale), bias))
