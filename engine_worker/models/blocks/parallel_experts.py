"""Gemma 4's mixture of experts, which runs beside a dense MLP."""

from dataclasses import replace

from engine_worker.kernels.mixture import Routing
from engine_worker.kernels.parameters import Activation, Vector, VectorSlice
from engine_worker.models.blocks.block import ForwardContext, Rows, Scope
from engine_worker.models.blocks.experts import Experts
from engine_worker.models.blocks.mlp import GatedMlp
from engine_worker.models.blocks.norm import RmsNorm


class ParallelExperts(Experts):
    """The MLP, the router and the experts each norm their input, and both results are normed before they are added."""

    def __init__(
        self, at: Scope, mlp: GatedMlp, routing: Routing, width: int, activation: Activation, epsilon: float
    ) -> None:
        super().__init__(at, routing, width, activation, router="router.proj")
        self.mlp = mlp
        names = "pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2"
        self.norm, self.mlp_output_norm, self.output_norm = (RmsNorm(at / name, epsilon=epsilon) for name in names)
        self.router_norm = RmsNorm(at, epsilon=epsilon)
        self.router_norm.weight = Vector((VectorSlice.whole((at / "router.scale").name, at.hidden_size),))
        self.scales = Vector((VectorSlice.whole((at / "router.per_expert_scale").name, routing.experts),))
        self.mixture = replace(self.mixture, by_expert=self.scales)

    def forward(self, context: ForwardContext, x: Rows, norm: RmsNorm, scale: float, residual: Rows | None) -> Rows:
        ops = context.ops
        dense = ops.normalize(self.mlp.forward(context, x, norm, scale, None), self.mlp_output_norm, residual)
        return ops.normalize(super().forward(context, x, self.norm, scale, None), self.output_norm, dense)

    def logits(self, context: ForwardContext, x: Rows, norm: RmsNorm) -> Rows:
        return context.ops.linear(x, self.router, norm=self.router_norm, scale=self.at.hidden_size**-0.5)
