"""A residual connection around a branch that the ranks split."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from engine_worker.kernels.parameters import WeightSlice
from engine_worker.models.blocks.block import Block, DecoderBlock, ForwardContext, Rows, Scope
from engine_worker.models.blocks.norm import RmsNorm


class Branch(Block, ABC):
    """Ranks split its first matrix by rows and its last by columns, so each computes one term of a sum."""

    def __init__(self, at: Scope) -> None:
        self.at = at

    @abstractmethod
    def forward(self, context: ForwardContext, x: Rows, norm: RmsNorm, scale: float, residual: Rows | None) -> Rows:
        """`branch(norm(x)) * scale + residual`, summed over the ranks, with all of it fused into the matmuls."""

    def stacked(self, projections: dict[str, tuple[int, range]], fused_as: str | None) -> list[WeightSlice]:
        """This rank's rows of each projection, given as (outputs, own range). `fused_as` names a fused matrix."""
        total = sum(outputs for outputs, _ in projections.values())
        slices = []
        first = 0
        for name, (outputs, own) in projections.items():
            shape = (total if fused_as else outputs, self.at.hidden_size)
            rows = range(first + own.start, first + own.stop)
            slices.append(WeightSlice.of_rows((self.at / (fused_as or name)).weight, shape, rows))
            first += outputs if fused_as else 0
        return slices


@dataclass(eq=False)
class Residual(DecoderBlock):
    """`x + output_norm(branch(norm(x)) * scale)`."""

    norm: RmsNorm
    branch: Branch
    output_norm: RmsNorm | None = None
    scale: float = 1

    def forward(self, context: ForwardContext, x: Rows) -> Rows:
        residual = context.needed_rows(self.branch, x)
        own = context.for_block(self.branch)
        y = self.branch.forward(own, x, self.norm, self.scale, None if self.output_norm else residual)
        return context.ops.normalize(y, self.output_norm, residual=residual) if self.output_norm else y
