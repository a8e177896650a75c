"""Qwen2 and Qwen2.5 add biases to queries, keys and values. Qwen3 instead norms each query and key head."""

from typing import ClassVar

from pydantic import NonNegativeInt

from engine_worker.models.architectures.base import MixedWindows, register
from engine_worker.models.architectures.config_fields import Fields
from engine_worker.models.blocks import Attention, GatedMlp, Residual, Scope


class _Qwen(MixedWindows):
    use_sliding_window: bool = False
    max_window_layers: NonNegativeInt = 28

    def slides_by_default(self, layer: int) -> bool:
        return self.use_sliding_window and self.sliding_window is not None and layer >= self.max_window_layers


@register("qwen2")
class Qwen2(_Qwen):
    defaults: ClassVar[Fields] = {"max_position_embeddings": 32768}
    attention_bias: bool = True  # type: ignore[assignment]  # Transformers ignores it

    def layer(self, at: Scope) -> list[Residual]:
        window = self.window(at.layer)
        attention = Attention(at / "self_attn", self.heads, self.rope_parameters, window=window, qkv_bias=True)
        mlp = GatedMlp(at / "mlp", self.intermediate_size, self.hidden_act)
        return [
            Residual(self.norm(at / "input_layernorm"), attention),
            Residual(self.norm(at / "post_attention_layernorm"), mlp),
        ]


@register("qwen3")
class Qwen3(_Qwen):
    defaults: ClassVar[Fields] = {"max_position_embeddings": 32768, "head_dim": 128}
    attention_bias: bool = False  # type: ignore[assignment]

    def layer(self, at: Scope) -> list[Residual]:
        rope, window = self.rope_parameters, self.window(at.layer)
        attention = Attention(at / "self_attn", self.heads, rope, window=window, head_norm=self.norm, **self.biases)
        mlp = GatedMlp(at / "mlp", self.intermediate_size, self.hidden_act)
        return [
            Residual(self.norm(at / "input_layernorm"), attention),
            Residual(self.norm(at / "post_attention_layernorm"), mlp),
        ]
