"""Llama 2 and 3, and SmolLM2: pre-norm layers of attention with RoPE, and a gated MLP."""

from engine_worker.models.architectures.base import Architecture, register
from engine_worker.models.blocks import Attention, GatedMlp, Residual, Scope


@register("llama")
class Llama(Architecture):
    attention_bias: bool = False  # type: ignore[assignment]

    def layer(self, at: Scope) -> list[Residual]:
        attention = Attention(at / "self_attn", self.heads, self.rope_parameters, **self.biases)
        mlp = GatedMlp(at / "mlp", self.intermediate_size, self.hidden_act)
        return [
            Residual(self.norm(at / "input_layernorm"), attention),
            Residual(self.norm(at / "post_attention_layernorm"), mlp),
        ]
