"""A mixture of experts, in place of a layer's MLP."""

from functools import partial

from engine_worker.constants import TILE
from engine_worker.kernels.mixture import Mixture, Routing
from engine_worker.kernels.parameters import Activation, Matrix, Vector, VectorSlice, WeightSlice
from engine_worker.models.blocks.block import ForwardContext, Rows, Scope
from engine_worker.models.blocks.mlp import GatedMlp, down_sensitivity, up_sensitivity
from engine_worker.models.blocks.norm import RmsNorm
from engine_worker.models.blocks.residual import Branch


class Experts(Branch):
    """Each rank holds some whole experts, and a share of the shared expert's width. Every rank routes every row.

    It names each expert's tensors as Qwen does. `checkpoints/expert_tensors.py` finds them in the other layouts.
    """

    counts_load = True

    def __init__(
        self,
        at: Scope,
        routing: Routing,
        width: int,
        activation: Activation,
        *,
        router: str = "gate",
        shared: GatedMlp | None = None,  # an expert that every row has
        shared_gate: str | None = None,  # the name of the matrix whose sigmoid weighs it
        has_biases: bool = False,  # on the router and the experts
        limit: float | None = None,
    ) -> None:
        super().__init__(at)
        hidden, own = at.hidden_size, at.coord.share(routing.experts)
        # A small error can change a row's experts, so the router is never quantized.
        rows = [WeightSlice.of_rows((at / router).weight, (routing.experts, hidden), range(routing.shared_gate_column))]
        rows += [WeightSlice.of_rows((at / shared_gate).weight, (1, hidden), range(TILE))] if shared_gate else []
        self.router = Matrix(tuple(rows), at.formats.layout("float32"))
        self.router_bias = (
            Vector((VectorSlice((at / router).bias, routing.experts, rows[0].rows),)) if has_biases else None
        )
        selection = VectorSlice.whole((at / router / "e_score_correction_bias").name, routing.experts)
        self.selection_bias = Vector((selection,)) if routing.scoring == "sigmoid" else None

        ups = [at / f"experts.{n}.{half}_proj" for n in own for half in ("gate", "up")]
        downs = [at / f"experts.{n}.down_proj" for n in own]
        self.gate_up = at.matrix(*_whole(ups, width, hidden), sensitivity=up_sensitivity(at), is_interleaved=True)
        self.down = at.matrix(*_whole(downs, hidden, width), sensitivity=down_sensitivity(at))
        self.up_bias = _biases(ups, width, is_interleaved=True) if has_biases else None
        self.down_bias = _biases(downs, hidden) if has_biases else None
        biases = self.up_bias, self.down_bias, self.selection_bias
        self.mixture = Mixture(routing, own, self.gate_up, self.down, activation, limit, *biases)
        self.shared = shared
        self.max_ranks = routing.experts
        # A batch reads most of the experts, and it is they that fill a shard's memory.
        self.cost = 3 * routing.experts * width * hidden

    def forward(self, context: ForwardContext, x: Rows, norm: RmsNorm, scale: float, residual: Rows | None) -> Rows:
        ops, mlp = context.ops, self.shared
        logits = self.logits(context, x, norm)
        shared = mlp and ops.mlp(x, mlp.gate_up, mlp.down, mlp.activation, norm=norm)
        mix = partial(ops.experts.mix, x, logits, self.mixture, context, context.counters)
        return mix(norm=norm, shared=shared, scale=scale, residual=residual, over=self.at.coord)

    def logits(self, context: ForwardContext, x: Rows, norm: RmsNorm) -> Rows:
        return context.ops.linear(x, self.router, norm=norm, bias=self.router_bias)


def _whole(projections: list[Scope], outputs: int, inputs: int) -> list[WeightSlice]:
    return [WeightSlice.of_rows(each.weight, (outputs, inputs), range(outputs)) for each in projections]


def _biases(projections: list[Scope], outputs: int, is_interleaved: bool = False) -> Vector:
    return Vector(tuple(VectorSlice.whole(each.bias, outputs) for each in projections), is_interleaved=is_interleaved)
