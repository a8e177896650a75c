"""Causal grouped-query attention over a paged KV cache."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from engine_worker.constants import PAGE
from engine_worker.kernels.heads import Heads
from engine_worker.kernels.parameters import Vector, VectorSlice, WeightSlice
from engine_worker.models.blocks.block import ForwardContext, KvPages, Rows, Scope
from engine_worker.models.blocks.norm import RmsNorm
from engine_worker.models.blocks.residual import Branch
from engine_worker.models.blocks.rope import RopeConfig


class HeadShape(NamedTuple):
    queries: int
    kv: int
    size: int


class Attention(Branch):
    """Ranks split the query heads. A KV head is held by every rank that has one of its queries."""

    heads: Heads

    def __init__(
        self,
        at: Scope,
        shape: HeadShape,
        rope: RopeConfig | None,
        *,
        window: int | None = None,  # keys that a query sees, its own included
        score_scale: float | None = None,
        qkv_bias: bool = False,
        head_norm: Callable[..., RmsNorm] | None = None,  # makes the norm of each query and key head, before RoPE
        fused_as: str | None = None,  # the name of the checkpoint's QKV matrix, if it has only one
    ) -> None:
        super().__init__(at)
        size = shape.size
        queries = at.coord.share(shape.queries)
        queries_per_kv = Counter(head * shape.kv // shape.queries for head in queries)
        own_queries = range(queries.start * size, queries.stop * size)
        own_kv = range(min(queries_per_kv) * size, (max(queries_per_kv) + 1) * size)
        kv = shape.kv * size, own_kv
        projections = {"q_proj": (shape.queries * size, own_queries), "k_proj": kv, "v_proj": kv}

        self.qkv = at.matrix(*self.stacked(projections, fused_as))
        biases = tuple(VectorSlice((at / name).bias, *each) for name, each in projections.items())
        self.qkv_bias = Vector(biases) if qkv_bias else None
        normed = [at / "q_norm"] * len(queries) + [at / "k_norm"] * len(queries_per_kv)
        self.head_norm = head_norm(*normed, width=size) if head_norm else None
        out_shape = at.hidden_size, shape.queries * size
        self.out = at.matrix(WeightSlice.of_columns((at / "o_proj").weight, out_shape, own_queries))

        rotation = rope.for_heads(size) if rope else None
        self.heads = Heads(size, tuple(queries_per_kv.values()), rotation, score_scale or size**-0.5, window)
        self.max_ranks = shape.queries
        self.cost = 2 * (shape.queries + shape.kv) * size * at.hidden_size
        self.cache = KvPages((len(queries_per_kv), 2, PAGE * size), at.formats.cache_dtype)

    def forward(self, context: ForwardContext, x: Rows, norm: RmsNorm, scale: float, residual: Rows | None) -> Rows:
        ops = context.ops
        cache = context.caches[self]
        attended = ops.attend(
            x, self.qkv, self.heads, cache, context, norm=norm, bias=self.qkv_bias, head_norm=self.head_norm
        )
        needed = context.needed_rows(self, attended)
        return ops.linear(needed, self.out, scale=scale, residual=residual, over=self.at.coord)
