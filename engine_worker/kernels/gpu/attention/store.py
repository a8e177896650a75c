"""Applies RoPE to a step's queries and keys, and puts its keys and values in the cache."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

from tvm.tirx.script import builder as T

from engine_worker.constants import PAGE, STRIP, TILE
from engine_worker.kernels.gpu import ptx
from engine_worker.kernels.gpu.attention.places import OWN_PAGE, POSITION, cached
from engine_worker.kernels.gpu.floats import QUAD, Floats
from engine_worker.kernels.gpu.matmul.epilogues import Epilogue, Quad
from engine_worker.kernels.gpu.rows import inverse_rms
from engine_worker.kernels.gpu.threads import WARP, barrier, fma, launch, own_items, shared
from engine_worker.kernels.heads import Heads, Rope
from engine_worker.kernels.ir import Buffer, Expr, let, local, store, when
from engine_worker.kernels.rope import fill_pair


def fill_rope_table(rope: Rope, frequencies: Buffer, places: Buffer, table: Buffer) -> None:
    with launch(WARP, table.shape[0]) as (lane, row), own_items(len(rope.frequencies), lane, WARP) as pair:
        fill_pair(rope, frequencies, table, row, let(T.max(places[row, POSITION], 0)), pair)


class _Targets:
    """The buffers that end a kernel's arguments: any RoPE table, the places, the cache and the queries."""

    def __init__(self, heads: Heads, buffers: Sequence[Buffer]) -> None:
        self._heads = heads
        *self.others, self.places, self._cache, self._queries = buffers
        self._rope_table: Buffer = self.others.pop() if heads.rope else None

    def rotated(self, row: Expr, dimension: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
        """`a` is at `dimension`, which is in the first half of the rotated ones, and `b` is its partner."""
        cos, sin = (let(self._rope_table[row, at + dimension]) for at in (0, self._heads.rotated // 2))
        return let(fma(a, cos, -(b * sin))), let(fma(b, cos, a * sin))

    def put(self, row: Expr, head: Expr, dimension: Expr, values: list[Expr]) -> None:
        """Queries have the cache's type."""
        heads, places = self._heads, self.places
        floats = Floats(str(self._cache.ty.dtype))
        with when(head < heads.queries):
            scaled = (
                [each * self._rope_table[row, heads.rotated] for each in values] if heads.scales_queries else values
            )
            floats.write(self._queries[row, (head * heads.size + dimension) // floats.per_word], scaled)
        with when(head >= heads.queries):
            kv = let(head - heads.queries)
            page, token = places[row, OWN_PAGE], places[row, POSITION] % PAGE
            floats.write(cached(self._cache, page, kv % heads.kv, kv // heads.kv, token, dimension), values)


@dataclass(frozen=True)
class QkvStore(Epilogue):
    """The QKV matmul's epilogue. Its buffers are any bias, and then the `_Targets`."""

    heads: Heads

    @property
    def can_pair(self) -> bool:
        """Whether the dimensions that RoPE mixes are whole strips apart."""
        return self.heads.rotated % (2 * STRIP) == 0

    def strips(self, pair: Expr) -> tuple[Expr, Expr]:
        pairs, rotated = self.heads.size // TILE, self.heads.rotated // TILE
        first, own = pair // pairs * 2 * pairs, pair % pairs
        return first + T.Select(own < rotated, own, 2 * own), first + T.Select(
            own < rotated, own + rotated, 2 * own + 1
        )

    def finish(self, buffers: Sequence[Buffer], row: Expr, a: Quad, b: Quad) -> None:
        heads = self.heads
        targets = _Targets(heads, buffers)
        head, dimension = let(a.output // heads.size), let(a.output % heads.size)
        position = let(targets.places[row, POSITION])
        values = local(2, QUAD)
        for half, quad in enumerate((a, b)):
            for n, value in enumerate(quad.plus(targets.others, row).values):
                store(values, [half, n], value)
        with when(position >= 0):
            if heads.rope:
                with when(_is_rotated(heads, head, dimension)):
                    for n in range(QUAD):
                        for half, value in enumerate(targets.rotated(row, dimension + n, values[0, n], values[1, n])):
                            store(values, [half, n], value)
            for half, quad in enumerate((a, b)):
                own = [values[half, n] for n in range(QUAD)]
                targets.put(row, head, quad.output % heads.size, own)


def store_qkv(heads: Heads, epsilon: float | None, qkv: Buffer, *rest: Buffer) -> None:
    """What `QkvStore` does, as a kernel, after an RMS norm of each head if there is an `epsilon`."""
    targets = _Targets(heads, rest)
    size, half = heads.size, heads.rotated // 2
    with launch(WARP, qkv.shape[0], heads.queries + 2 * heads.stored_kv) as (lane, row, head):
        position = let(targets.places[row, POSITION])
        own = shared(size)
        squares = local(1)
        store(squares, [0], T.float32(0))
        with own_items(size, lane, WARP) as dimension:
            store(own, [dimension], value := let(qkv[row, head * size + dimension]))
            store(squares, [0], fma(value, value, squares[0]))
        if epsilon is not None:
            scale = inverse_rms(ptx.across_lanes(operator.add, squares[0], WARP), size, epsilon)
            with when(head < heads.queries + heads.kv), own_items(size, lane, WARP) as dimension:
                store(own, [dimension], own[dimension] * scale * targets.others[0][head * size + dimension])
            if heads.norms_values:
                with when(head >= heads.queries + heads.kv), own_items(size, lane, WARP) as dimension:
                    store(own, [dimension], own[dimension] * scale)
        barrier()
        if heads.rope:
            with own_items(half, lane, WARP) as low, when(_is_rotated(heads, head, low)):
                turned = targets.rotated(row, low, own[low], own[low + half])
                store(own, [low], turned[0])
                store(own, [low + half], turned[1])
            barrier()
        with when(position >= 0), own_items(size // QUAD, lane, WARP) as quad:
            targets.put(row, head, quad * QUAD, [own[quad * QUAD + n] for n in range(QUAD)])


def _is_rotated(heads: Heads, head: Expr, dimension: Expr) -> Expr:
    return T.And(head < heads.queries + heads.kv, dimension < heads.rotated)
