"""Mixtral: Mistral, with experts in place of each MLP."""

from typing import ClassVar

from engine_worker.models.architectures.base import register
from engine_worker.models.architectures.config_fields import Fields
from engine_worker.models.architectures.mistral import Mistral
from engine_worker.models.architectures.mixtures import MixtureOfExperts
from engine_worker.models.blocks import Attention, Experts, Residual, Scope


@register("mixtral")
class Mixtral(Mistral, MixtureOfExperts):
    defaults: ClassVar[Fields] = Mistral.defaults | {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "sliding_window": None}

    def layer(self, at: Scope) -> list[Residual]:
        attention = Attention(at / "self_attn", self.heads, self.rope_parameters, window=self.window(at.layer))
        experts = Experts(at / "mlp", self.routing, self.intermediate_size, self.hidden_act)
        return [
            Residual(self.norm(at / "input_layernorm"), attention),
            Residual(self.norm(at / "post_attention_layernorm"), experts),
        ]
