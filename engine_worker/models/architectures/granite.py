"""Granite 3: Llama with four constant multipliers, and in the MoE models with experts."""

from pydantic import PositiveFloat

from engine_worker.models.architectures.base import Architecture, register
from engine_worker.models.architectures.mixtures import MixtureOfExperts
from engine_worker.models.blocks import Attention, Embedding, Experts, GatedMlp, OutputHead, Residual, Scope


@register("granite")
class Granite(Architecture):
    embedding_multiplier: PositiveFloat = 1.0
    attention_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0

    def embedding(self, at: Scope, scale: float = 1) -> Embedding:
        return super().embedding(at, scale=self.embedding_multiplier)

    def layer(self, at: Scope) -> list[Residual]:
        attention = Attention(at / "self_attn", self.heads, self.rope_parameters, score_scale=self.attention_multiplier)
        return [
            Residual(self.norm(at / "input_layernorm"), attention, scale=self.residual_multiplier),
            Residual(self.norm(at / "post_attention_layernorm"), self.mlp(at / "mlp"), scale=self.residual_multiplier),
        ]

    def mlp(self, at: Scope) -> GatedMlp | Experts:
        return GatedMlp(at, self.intermediate_size, self.hidden_act)

    def head(self, at: Scope, norm_at: Scope, scale: float = 1) -> OutputHead:
        return super().head(at, norm_at, scale=1 / self.logits_scaling)


@register("granitemoe")
class GraniteMoe(Granite, MixtureOfExperts):
    def mlp(self, at: Scope) -> Experts:
        return Experts(at, self.routing, self.intermediate_size, self.hidden_act)
