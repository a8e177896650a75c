"""A learned factor on a layer's whole output."""

from engine_worker.kernels.parameters import Vector, VectorSlice
from engine_worker.models.blocks.block import DecoderBlock, ForwardContext, Rows, Scope


class Scale(DecoderBlock):
    def __init__(self, at: Scope) -> None:
        self.factor = Vector((VectorSlice.whole(at.name, 1),))

    def forward(self, context: ForwardContext, x: Rows) -> Rows:
        return context.ops.elementwise.scaled(x, context.ops.weights[self.factor])
