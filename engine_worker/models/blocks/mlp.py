"""The feed-forward half of a layer."""

from engine_worker.constants import GROUP
from engine_worker.kernels.parameters import Activation, Matrix, WeightSlice
from engine_worker.models.blocks.block import ForwardContext, Rows, Scope
from engine_worker.models.blocks.norm import RmsNorm
from engine_worker.models.blocks.residual import Branch
from engine_worker.quantization.formats import Sensitivity


class GatedMlp(Branch):
    """`down(activation(gate(x)) * up(x))`. Ranks split its width, in whole groups."""

    def __init__(self, at: Scope, width: int, activation: Activation, *, fused_as: str | None = None) -> None:
        super().__init__(at)
        own = at.coord.share(width, GROUP)
        halves = self.stacked({"gate_proj": (width, own), "up_proj": (width, own)}, fused_as)
        self.gate_up = at.matrix(*halves, sensitivity=up_sensitivity(at), is_interleaved=True)
        down = WeightSlice.of_columns((at / "down_proj").weight, (at.hidden_size, width), own)
        self.down = at.matrix(down, sensitivity=down_sensitivity(at))
        self.activation = activation
        self.max_ranks = width // GROUP
        self.cost = 3 * width * at.hidden_size

    @property
    def adaptable(self) -> list[Matrix]:
        return [self.gate_up, self.down]

    def forward(self, context: ForwardContext, x: Rows, norm: RmsNorm, scale: float, residual: Rows | None) -> Rows:
        return context.ops.mlp(
            x, self.gate_up, self.down, self.activation, norm=norm, scale=scale, residual=residual, over=self.at.coord
        )


def up_sensitivity(at: Scope) -> Sensitivity:
    return Sensitivity.MEDIUM if _is_near_an_end(at) else Sensitivity.LOW


def down_sensitivity(at: Scope) -> Sensitivity:
    return Sensitivity.HIGH if _is_near_an_end(at) else Sensitivity.LOW


def _is_near_an_end(at: Scope) -> bool:
    """In four bits, these layers' MLPs would cause a quarter of the whole model's error."""
    return at.layer < at.layers // 8 or at.layer == at.layers - 1
