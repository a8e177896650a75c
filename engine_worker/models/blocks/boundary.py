"""What one pipeline stage passes to the next."""

from dataclasses import dataclass

from engine_worker.models.blocks.block import ForwardContext, Rows


@dataclass(frozen=True)
class Boundary:
    """Most models pass only their activations."""

    width: int

    def pack(self, context: ForwardContext, x: Rows) -> Rows:
        """Fills `context.out`."""
        return context.ops.copy(x, into=context.out)

    def unpack(self, context: ForwardContext, received: Rows) -> Rows:
        return received
