"""Gemma 4's per-layer inputs: each layer also reads the token, and its embedding.

A layer holds its own columns of the table of per-layer embeddings, so stages divide the table as they do the layers.
"""

from dataclasses import dataclass

from engine_worker.constants import GROUP
from engine_worker.kernels.parameters import Activation, Matrix, WeightSlice
from engine_worker.models.blocks.block import DecoderBlock, ForwardContext, Rows, Scope
from engine_worker.models.blocks.boundary import Boundary
from engine_worker.models.blocks.norm import RmsNorm
from engine_worker.models.blocks.vocabulary import Embedding
from engine_worker.quantization.formats import Sensitivity

TOKENS, EMBEDDINGS = "tokens", "embeddings"  # in `ForwardContext.saved`


class SavedEmbedding(Embedding):
    def forward(self, context: ForwardContext, x: Rows) -> Rows:
        context.saved.update({TOKENS: x, EMBEDDINGS: super().forward(context, x)})
        return context.saved[EMBEDDINGS]


@dataclass(frozen=True)
class EmbeddingsBoundary(Boundary):
    """Also passes on the tokens and their embeddings."""

    @classmethod
    def of(cls, hidden_size: int) -> "EmbeddingsBoundary":
        return cls(2 * hidden_size + GROUP)

    def pack(self, context: ForwardContext, x: Rows) -> Rows:
        return context.ops.elementwise.join(x, context.saved[EMBEDDINGS], context.saved[TOKENS], into=context.out)

    def unpack(self, context: ForwardContext, received: Rows) -> Rows:
        x, context.saved[EMBEDDINGS], context.saved[TOKENS] = context.ops.elementwise.split(received)
        return x


class PerLayerInput(DecoderBlock):
    """`x + norm(out(activation(gate(x)) * input))`. Ranks split only the table, by tokens, since the rest is small."""

    def __init__(
        self, body: Scope, at: Scope, vocab_size: int, width: int, activation: Activation, epsilon: float
    ) -> None:
        hidden, own = at.hidden_size, range(at.layer * width, (at.layer + 1) * width)
        self.coord = at.coord
        self.tokens = at.coord.share(vocab_size, GROUP)
        table = WeightSlice((body / "embed_tokens_per_layer").weight, (vocab_size, at.layers * width), self.tokens, own)
        self.table = at.matrix(table, sensitivity=Sensitivity.HIGH)
        projection = (body / "per_layer_model_projection").weight
        self.projection = at.matrix(WeightSlice.of_rows(projection, (at.layers * width, hidden), own))
        self.input_norm = RmsNorm(body / "per_layer_projection_norm", epsilon=epsilon, width=width)
        self.gate = at.matrix(WeightSlice.of_rows((at / "per_layer_input_gate").weight, (width, hidden), range(width)))
        self.out = at.matrix(WeightSlice.of_rows((at / "per_layer_projection").weight, (hidden, width), range(hidden)))
        self.output_norm = RmsNorm(at / "post_per_layer_input_norm", epsilon=epsilon)
        self.activation = activation
        self.cost = 3 * width * hidden

    @property
    def adaptable(self) -> list[Matrix]:
        return [self.projection, self.gate, self.out]

    def forward(self, context: ForwardContext, x: Rows) -> Rows:
        ops, width, (rows, hidden) = context.ops, self.input_norm.width, x.shape
        looked_up = ops.embed(context.saved[TOKENS], self.table, self.tokens.start, width**0.5, self.coord)
        projected = ops.linear(context.saved[EMBEDDINGS], self.projection, scale=hidden**-0.5)
        own = ops.normalize(projected, self.input_norm, residual=looked_up)
        if own.shape[0].name != rows.name:  # only the rows that need logits have come this far
            own = ops.take_rows(own, context.logits_indices)
        gated = ops.elementwise.gated(ops.linear(x, self.gate), own, self.activation)
        return ops.normalize(ops.linear(gated, self.out, scale=0.5**0.5), self.output_norm, residual=x)
