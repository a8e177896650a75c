"""Multi-head latent attention. A token's cache is one latent, and one rotated key that all the heads share."""

from typing import NamedTuple

from engine_worker.kernels.heads import Heads
from engine_worker.kernels.parameters import Matrix, WeightSlice
from engine_worker.models.blocks.block import ForwardContext, KvPages, Rows, Scope
from engine_worker.models.blocks.norm import RmsNorm
from engine_worker.models.blocks.residual import Branch
from engine_worker.models.blocks.rope import RopeConfig

LATENT_EPSILON = 1e-6  # of both latents' norms, whatever `rms_norm_eps` is


class LatentShape(NamedTuple):
    heads: int
    query_rank: int | None  # queries may have a latent too
    kv_rank: int
    plain: int  # dimensions of a query or key head that RoPE leaves alone
    rotated: int
    value: int


class LatentAttention(Branch):
    """Ranks split the heads. Each computes the latents whole, and keeps the whole cache."""

    heads: Heads

    def __init__(
        self, at: Scope, shape: LatentShape, rope: RopeConfig, score_scale: float, is_interleaved: bool
    ) -> None:
        super().__init__(at)
        own, hidden = at.coord.share(shape.heads), at.hidden_size
        query_size, key_size = shape.plain + shape.rotated, shape.kv_rank + shape.rotated

        def rows(name: str, outputs: int, inputs: int, part: range | None = None) -> WeightSlice:
            return WeightSlice.of_rows((at / name).weight, (outputs, inputs), part or range(outputs))

        def own_part(size: int) -> range:
            return range(own.start * size, own.stop * size)

        self.query_norm, self.query_up = None, None
        if rank := shape.query_rank:
            queries = rows("q_a_proj", rank, hidden)
            self.query_norm = RmsNorm(at / "q_a_layernorm", epsilon=LATENT_EPSILON, width=rank)
            self.query_up = at.matrix(rows("q_b_proj", shape.heads * query_size, rank, own_part(query_size)))
        else:
            queries = rows("q_proj", shape.heads * query_size, hidden, own_part(query_size))
        self.down = at.matrix(queries, rows("kv_a_proj_with_mqa", key_size, hidden))
        self.kv_norm = RmsNorm(at / "kv_a_layernorm", epsilon=LATENT_EPSILON, width=shape.kv_rank)
        self.key_up, self.value_up = _halves(at / "kv_b_proj", shape, own)
        out_shape = hidden, shape.heads * shape.value
        self.out = at.matrix(WeightSlice.of_columns((at / "o_proj").weight, out_shape, own_part(shape.value)))

        self.is_interleaved = is_interleaved
        self.heads = Heads(
            key_size, (len(own),), rope.for_heads(shape.rotated), score_scale, None, latent=shape.kv_rank
        )
        self.cache = KvPages.of(self.heads, at.formats)
        self.max_ranks = shape.heads
        per_head = query_size * (rank or hidden) + (shape.plain + shape.value) * shape.kv_rank + shape.value * hidden
        self.cost = ((rank or 0) + key_size) * hidden + shape.heads * per_head

    @property
    def adaptable(self) -> list[Matrix]:
        return [each for each in (self.down, self.query_up, self.out) if each]

    def forward(self, context: ForwardContext, x: Rows, norm: RmsNorm, scale: float, residual: Rows | None) -> Rows:
        ops = context.ops
        projected = ops.linear(x, self.down, norm=norm)
        attended = ops.latent.attend(
            ops.linear(projected, self.query_up, norm=self.query_norm) if self.query_up else projected,
            projected,
            self.heads,
            context.caches[self],
            context,
            norm=self.kv_norm,
            is_interleaved=self.is_interleaved,
            key_up=self.key_up,
            value_up=self.value_up,
        )
        needed = context.needed_rows(self, attended)
        return ops.linear(needed, self.out, scale=scale, residual=residual, over=self.at.coord)


def _halves(at: Scope, shape: LatentShape, own: range) -> tuple[Matrix, Matrix]:
    """Each head's key matrix, transposed, and its value matrix.

    They stay floats, because a compiled folder's codes could not be transposed without quantizing them again.
    """
    format = at.formats.weights()
    format = format if isinstance(format.type, str) else at.formats.layout("bfloat16")
    size = shape.plain + shape.value
    whole, latent = (shape.heads * size, shape.kv_rank), range(shape.kv_rank)
    by_head = [range(head * size, (head + 1) * size) for head in own]
    keys = tuple(WeightSlice(at.weight, whole, rows[: shape.plain], latent, is_transposed=True) for rows in by_head)
    values = tuple(WeightSlice(at.weight, whole, rows[shape.plain :], latent) for rows in by_head)
    return Matrix(keys, format), Matrix(values, format)
