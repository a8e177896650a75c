"""Paged attention on tensor cores. Prefill and decoding are one kernel, with eight warps and with one.

A thread block takes the query heads that share a KV head, and the rows of one item of work at a time. For a latent
it has several warps for each query, and each sums a part of the dimensions.
"""

from tvm.tirx.script import builder as T

from engine_worker.kernels.gpu import ptx
from engine_worker.kernels.gpu.attention.output import Output
from engine_worker.kernels.gpu.attention.results import write_piece, write_whole
from engine_worker.kernels.gpu.attention.softmax import Folded, Segment, State
from engine_worker.kernels.gpu.attention.tiles import KvTiles, LatentTiles, Tiles
from engine_worker.kernels.gpu.attention.work import DECODE, PREFILL, SEGMENT, Item, Split
from engine_worker.kernels.gpu.floats import Floats
from engine_worker.kernels.gpu.threads import WARP, barrier, launch, shared_words
from engine_worker.kernels.ir import Buffer, Expr, ceil_div, let, loop, when

DECODE_BLOCKS = 1024  # more than any GPU runs at once


def attention(split: Split, floats: Floats, runs: Buffer, work: Buffer, *rest: Buffer) -> None:
    """`rest` is the arrivals, the queries, the page table, the cache, those of an `Output`, and the partial results."""
    rows = rest[1].shape[0]
    with when(split.is_prefill(rows, rows, runs.shape[0])):
        _launch(split, floats, PREFILL, ceil_div(rows, split.rows(PREFILL)), work, *rest)
    _launch(split, floats, DECODE, ceil_div(DECODE_BLOCKS * split.parts, len(split.columns)), work, *rest)


def _launch(split: Split, floats: Floats, kind: int, blocks: Expr, work: Buffer, *buffers: Buffer) -> None:
    arrivals, queries, page_table, cache, *rest, partials = buffers
    output = Output(split.heads, floats, rest)
    with launch(WARP * split.warps(kind), len(split.columns) // split.parts, blocks) as (thread, across, block):
        shared = shared_words(split.shared_words(split.bands(kind)))
        lane, column = let(thread % WARP), let(across * split.parts + thread // WARP % split.parts)
        with loop((work[kind, work.shape[1] - 1, 0] - block + blocks - 1) // blocks) as turn:
            item = Item(*(let(work[kind, turn * blocks + block, field]) for field in range(len(Item._fields))))
            tiles = (LatentTiles if split.heads.latent else KvTiles)(
                split, kind, item, column, shared, thread, page_table, cache
            )
            tiles.load_queries(queries)
            state = _attend(split, item, tiles, Segment(split, shared, lane), lane)

            def write(query: Expr, dimension: Expr, sums: list[Expr], peak: Expr, total: Expr) -> None:
                row, head, is_real = tiles.query(tiles.first_query + query)
                with when(is_real):
                    output.write(row, head, tiles.first_dimension + dimension, sums, peak, total)

            with when(item.pieces == 1):
                write_whole(state, lane, write)
            if kind == DECODE:
                with when(item.pieces > 1):
                    write_piece(split, state, item, column, lane, arrivals, partials, write)


def _attend(split: Split, item: Item, tiles: Tiles, segment: Segment, lane: Expr) -> State:
    window = split.heads.window
    folded = Folded(segment, tiles.own_quad)
    first_tile = let(item.first_key // split.key_tile * split.key_tile)
    tiles.begin(first_tile)
    # The piece of a split item may lie wholly outside what its rows see.
    count = T.Select(item.end_key > item.first_key, ceil_div(item.end_key - first_tile, split.key_tile), 0)
    with loop(count) as turn:
        start = let(first_tile + T.Cast("int32", turn) * split.key_tile)
        end = let(start + split.key_tile)

        def is_seen(half: Expr, key: Expr) -> Expr:
            age = item.position + T.Cast("int32", tiles.first_query + lane // 4 + 8 * half) // split.group - start - key
            return T.And(age >= 0, age < window) if window else age >= 0

        tiles.score(segment, turn, end)
        reaches_the_rows = end > item.position
        with when(T.Or(reaches_the_rows, start + window < item.position + item.rows) if window else reaches_the_rows):
            segment.mask(is_seen)
        segment.weigh()
        tiles.add_values(segment, turn, end)
        with when(T.Or(end % SEGMENT == 0, end >= item.end_key)):
            folded.absorb()
    ptx.wait_for_copies(0)
    barrier()  # the next item overwrites the queries
    return folded.result()
