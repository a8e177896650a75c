"""The blocks of a text encoder such as BERT. They keep no cache, so a step holds whole inputs.

Each input has one row of logits, its last. So `logits_indices` tells where the inputs end.
"""

from dataclasses import replace

from engine_worker.constants import GROUP
from engine_worker.kernels.parameters import Activation, Vector, VectorSlice, WeightSlice
from engine_worker.models.blocks.attention import first_rank_bias
from engine_worker.models.blocks.block import DecoderBlock, ForwardContext, Rows, Scope
from engine_worker.models.blocks.mlp import down_sensitivity
from engine_worker.models.blocks.norm import LayerNorm
from engine_worker.models.blocks.vocabulary import Embedding
from engine_worker.quantization.formats import Sensitivity


class PlacedEmbedding(Embedding):
    """Adds learned vectors for each token's position and segment, and norms the sum."""

    def __init__(
        self, at: Scope, vocab_size: int, positions: int, segments: int, epsilon: float, padding: int | None
    ) -> None:
        super().__init__(at / "word_embeddings", vocab_size)
        self.by_position, self.by_segment = (
            Vector((VectorSlice.whole((at / name).weight, rows * at.hidden_size),), rows=rows)
            for name, rows in (("position_embeddings", positions), ("token_type_embeddings", segments))
        )
        self.norm = LayerNorm(at / "LayerNorm", epsilon)
        self.padding = padding

    def forward(self, context: ForwardContext, x: Rows) -> Rows:
        ops = context.ops
        ids, positions = ops.packed.locate(x, context.logits_indices, self.padding)
        tables = ops.tensors(self.by_segment, self.by_position)
        return self.norm.forward(ops, ops.packed.add_places(super().forward(context, ids), x, positions, *tables))


class _PostNormed(DecoderBlock):
    """`norm(x + branch(x))`. The branch projects up to this rank's share of `width`, and back down."""

    def __init__(
        self, ins: list[Scope], out: Scope, width: int, unit: int, epsilon: float, sensitivity: Sensitivity
    ) -> None:
        hidden, own = out.hidden_size, out.coord.share(width, unit)
        self.coord = out.coord
        self.up = out.matrix(*(WeightSlice.of_rows(at.weight, (width, hidden), own) for at in ins))
        self.up_bias = Vector(tuple(VectorSlice(at.bias, width, own) for at in ins))
        down = WeightSlice.of_columns((out / "dense").weight, (hidden, width), own)
        self.down = out.matrix(down, sensitivity=sensitivity)
        if out.formats.rounds_activations:
            self.up, self.down = (replace(each, is_rotated=True) for each in (self.up, self.down))
        self.bias = first_rank_bias(out / "dense")
        self.norm = LayerNorm(out / "LayerNorm", epsilon)
        self.max_ranks = width // unit
        self.cost = (len(ins) + 1) * width * hidden


class EncoderAttention(_PostNormed):
    """Every row sees all of its own input. With `keeps_first`, only each input's first row goes on."""

    def __init__(self, at: Scope, head_size: int, epsilon: float, keeps_first: bool) -> None:
        qkv = [at / f"self.{name}" for name in ("query", "key", "value")]
        super().__init__(qkv, at / "output", at.hidden_size, head_size, epsilon, Sensitivity.LOW)
        self.head_size = head_size
        self.keeps_first = keeps_first

    def forward(self, context: ForwardContext, x: Rows) -> Rows:
        ops, ends = context.ops, context.logits_indices
        attended = ops.attend_within(ops.linear(x, self.up, bias=self.up_bias), self.head_size, ends)
        if self.keeps_first:
            x, attended = (ops.packed.pool(each, ends, ("cls",)) for each in (x, attended))
        return self.norm.forward(ops, ops.linear(attended, self.down, bias=self.bias, residual=x, over=self.coord))


class EncoderMlp(_PostNormed):
    def __init__(self, at: Scope, width: int, activation: Activation, epsilon: float) -> None:
        super().__init__([at / "intermediate.dense"], at / "output", width, GROUP, epsilon, down_sensitivity(at))
        self.activation = activation

    def forward(self, context: ForwardContext, x: Rows) -> Rows:
        ops, biases = context.ops, (self.up_bias, self.bias)
        summed = ops.mlp(x, self.up, self.down, self.activation, biases=biases, residual=x, over=self.coord)
        return self.norm.forward(ops, summed)
