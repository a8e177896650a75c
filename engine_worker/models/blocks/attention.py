"""Causal grouped-query attention over a paged KV cache."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from engine_worker.kernels.heads import Heads
from engine_worker.kernels.parameters import Matrix, Vector, VectorSlice, WeightSlice
from engine_worker.models.blocks.block import ForwardContext, KvPages, Rows, Scope
from engine_worker.models.blocks.norm import RmsNorm
from engine_worker.models.blocks.residual import Branch
from engine_worker.models.blocks.rope import RopeConfig
from engine_worker.quantization.formats import Sensitivity


class HeadShape(NamedTuple):
    queries: int
    kv: int
    size: int


class Projection(NamedTuple):
    """Some outputs of one of the checkpoint's linear layers."""

    name: str
    outputs: int  # of the whole layer
    own: range


class Attention(Branch):
    """Ranks split the query heads. A KV head is held by every rank that has one of its queries."""

    heads: Heads
    sinks: Vector | None = None

    def __init__(
        self,
        at: Scope,
        shape: HeadShape,
        rope: RopeConfig | None,
        *,
        window: int | None = None,  # keys that a query sees, its own included
        score_scale: float | None = None,
        qkv_bias: bool = False,
        out_bias: bool = False,
        head_norm: Callable[..., RmsNorm] | None = None,  # makes the norm of each query and key head, before RoPE
        fused_as: str | None = None,  # the name of the checkpoint's QKV matrix, if it has only one
    ) -> None:
        super().__init__(at)
        size, hidden = shape.size, at.hidden_size
        self.own_heads = queries = at.coord.share(shape.queries)
        queries_per_kv = Counter(head * shape.kv // shape.queries for head in queries)
        rotation = rope.for_heads(size) if rope else None
        heads = Heads(size, tuple(queries_per_kv.values()), rotation, score_scale or size**-0.5, window)
        self.heads = heads = self.adapted(heads)

        q = Projection("q_proj", shape.queries * size, range(queries.start * size, queries.stop * size))
        k = Projection("k_proj", shape.kv * size, range(min(queries_per_kv) * size, (max(queries_per_kv) + 1) * size))
        parts = self.projections(q, k, k._replace(name="v_proj"))
        slices = [WeightSlice.of_rows((at / name).weight, (outputs, hidden), own) for name, outputs, own in parts]
        if fused_as:
            slices = self.stacked({name: (outputs, own) for name, outputs, own in parts}, fused_as)
        # In four bits, it would cause over two fifths of the whole model's error, mostly through the values.
        self.qkv = at.matrix(*slices, sensitivity=Sensitivity.MEDIUM)
        biases = tuple(VectorSlice((at / name).bias, outputs, own) for name, outputs, own in parts)
        self.qkv_bias = Vector(biases) if qkv_bias else None
        normed = [at / "q_norm"] * heads.queries + [at / "k_norm"] * heads.stored_kv
        self.head_norm = head_norm(*normed, width=size) if head_norm else None

        self.out = at.matrix(WeightSlice.of_columns((at / "o_proj").weight, (hidden, q.outputs), q.own))
        self.out_bias = first_rank_bias(at / "o_proj") if out_bias else None
        self.max_ranks = shape.queries
        self.cost = ((2 + heads.is_gated) * q.outputs + 2 * heads.stores_kv * k.outputs) * hidden
        if heads.stores_kv:
            self.cache = KvPages.of(heads, at.formats)

    def adapted(self, heads: Heads) -> Heads:
        """A subclass says here how its heads differ."""
        return heads

    def projections(self, q: Projection, k: Projection, v: Projection) -> list[Projection]:
        """What a projected row is made of."""
        return [q, k, v]

    @property
    def adaptable(self) -> list[Matrix]:
        return [self.qkv, self.out]

    def forward(self, context: ForwardContext, x: Rows, norm: RmsNorm, scale: float, residual: Rows | None) -> Rows:
        assert scale == 1 or not self.out_bias, "the bias would not be scaled"
        ops, cache = context.ops, context.caches[self]
        vectors: dict[str, Any] = {"bias": self.qkv_bias, "head_norm": self.head_norm, "sinks": self.sinks}
        needed = context.needed_rows(self, ops.attend(x, self.qkv, self.heads, cache, context, norm=norm, **vectors))
        return ops.linear(needed, self.out, scale=scale, bias=self.out_bias, residual=residual, over=self.at.coord)


def first_rank_bias(at: Scope) -> Vector | None:
    """Of a layer whose result is summed over the ranks, so that only one may add it."""
    return Vector((VectorSlice.whole(at.bias, at.hidden_size),)) if at.coord.rank == 0 else None


class GatedAttention(Attention):
    """Multiplies each head's result by the sigmoid of a gate. `q_proj` has each head's query, and then its gate."""

    def adapted(self, heads: Heads) -> Heads:
        return replace(heads, is_gated=True)

    def projections(self, q: Projection, k: Projection, v: Projection) -> list[Projection]:
        size = self.heads.size
        starts = range(2 * q.own.start, 2 * q.own.stop, size)
        parts = [Projection(q.name, 2 * q.outputs, range(start, start + size)) for start in starts]
        return [*parts[::2], k, v, *parts[1::2]]


class SinkAttention(Attention):
    """Each head has a learned score that takes a share of the softmax, and adds nothing to the result."""

    def __init__(self, at: Scope, shape: HeadShape, rope: RopeConfig | None, **options: Any) -> None:
        super().__init__(at, shape, rope, **options)
        self.sinks = Vector((VectorSlice((at / "sinks").name, shape.queries, self.own_heads),))

    def adapted(self, heads: Heads) -> Heads:
        return replace(heads, has_sinks=True)


class NormedValueAttention(Attention):
    """Its `head_norm` also norms each value head, with no weights."""

    def adapted(self, heads: Heads) -> Heads:
        return replace(heads, norms_values=True)


class KeysAsValuesAttention(NormedValueAttention):
    """`k_proj` gives the values too. They are cached apart, since they have neither the keys' weights nor RoPE."""

    def projections(self, q: Projection, k: Projection, v: Projection) -> list[Projection]:
        return [q, k, k]


class SharedKvAttention(Attention):
    """Has only queries, and reads the cache of an earlier layer with the same shape and window."""

    def __init__(self, at: Scope, shape: HeadShape, rope: RopeConfig | None, *, layer: int, **options: Any) -> None:
        super().__init__(at, shape, rope, **options)
        self.shared_layer = layer

    def adapted(self, heads: Heads) -> Heads:
        return replace(heads, stores_kv=False)

    def projections(self, q: Projection, k: Projection, v: Projection) -> list[Projection]:
        return [q]
