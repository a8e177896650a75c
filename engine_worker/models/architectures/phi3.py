"""Phi-3, Phi-3.5 and Phi-4: Mistral, with fused matrices in the checkpoint and LongRoPE for long contexts."""

from typing import ClassVar

from engine_worker.models.architectures.base import register
from engine_worker.models.architectures.config_fields import Fields
from engine_worker.models.architectures.mistral import Mistral
from engine_worker.models.blocks import Attention, GatedMlp, Residual, Scope


@register("phi3")
class Phi3(Mistral):
    defaults: ClassVar[Fields] = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "sliding_window": None}

    def layer(self, at: Scope) -> list[Residual]:
        rope, window = self.rope_parameters, self.window(at.layer)
        attention = Attention(at / "self_attn", self.heads, rope, window=window, fused_as="qkv_proj")
        mlp = GatedMlp(at / "mlp", self.intermediate_size, self.hidden_act, fused_as="gate_up_proj")
        return [
            Residual(self.norm(at / "input_layernorm"), attention),
            Residual(self.norm(at / "post_attention_layernorm"), mlp),
        ]

    @classmethod
    def normalized(cls, given: Fields) -> Fields:
        fields = super().normalized(given)
        trained = given.get("original_max_position_embeddings", 4096)
        rope = fields["rope_parameters"] | {"original_max_position_embeddings": trained}
        if rope.get("rope_type") in ("su", "yarn"):  # LongRoPE's earlier names
            rope["rope_type"] = "longrope"
        return fields | {"rope_parameters": rope}
