"""The embedding and the output head. Ranks split the vocabulary in whole groups, so the last may be padded."""

from engine_worker.constants import GROUP
from engine_worker.kernels.parameters import WeightSlice
from engine_worker.models.blocks.block import DecoderBlock, ForwardContext, Rows, Scope
from engine_worker.models.blocks.norm import RmsNorm
from engine_worker.quantization.formats import Sensitivity


class _Vocabulary(DecoderBlock):
    def __init__(self, at: Scope, vocab_size: int, scale: float) -> None:
        self.coord = at.coord
        self.scale = scale
        self.tokens = at.coord.share(vocab_size, GROUP)
        own = WeightSlice.of_rows(at.weight, (vocab_size, at.hidden_size), self.tokens)
        self.matrix = at.matrix(own, sensitivity=Sensitivity.HIGH)  # its errors go straight into the logits
        self.max_ranks = -(-vocab_size // GROUP)


class Embedding(_Vocabulary):
    def __init__(self, at: Scope, vocab_size: int, scale: float = 1, takes_images: bool = False) -> None:
        super().__init__(at, vocab_size, scale)
        self.takes_images = takes_images

    def forward(self, context: ForwardContext, x: Rows) -> Rows:
        """Takes tokens. A negative one stands for row `-1 - token` of the encoded crops."""
        ops = context.ops
        rows = ops.embed(x, self.matrix, self.tokens.start, self.scale, self.coord)
        return ops.fill_rows(rows, x, context.crops) if self.takes_images else rows


class OutputHead(_Vocabulary):
    def __init__(self, at: Scope, vocab_size: int, norm: RmsNorm, scale: float = 1) -> None:
        super().__init__(at, vocab_size, scale)
        self.norm = norm
        self.cost = vocab_size * at.hidden_size

    def forward(self, context: ForwardContext, x: Rows) -> Rows:
        """Leaves this rank's logits in `context.out`."""
        return context.ops.logits(x, self.matrix, self.norm, self.scale, into=context.out)


class SoftCappedHead(OutputHead):
    def __init__(self, at: Scope, vocab_size: int, norm: RmsNorm, cap: float) -> None:
        super().__init__(at, vocab_size, norm)
        self.cap = cap

    def forward(self, context: ForwardContext, x: Rows) -> Rows:
        return context.ops.elementwise.soft_cap(super().forward(context, x), self.cap)
