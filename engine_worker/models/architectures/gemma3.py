"""Gemma 3's text model. Most layers see only a window, and have a RoPE of their own."""

from typing import ClassVar, Literal

from pydantic import Field, PositiveInt

from engine_worker.models.architectures.base import MixedWindows, register
from engine_worker.models.architectures.config_fields import Fields, merged_rope, ropes_by_layer_type, text_config
from engine_worker.models.blocks import Attention, Embedding, GatedMlp, Residual, RmsNorm, RopeConfig, Scope


@register("gemma3_text")
class Gemma3Text(MixedWindows):
    defaults: ClassVar[Fields] = {
        "vocab_size": 262208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
    }

    hidden_act: Literal["gelu_pytorch_tanh"] = Field(default="gelu_pytorch_tanh", validation_alias="hidden_activation")
    attention_bias: bool = False  # type: ignore[assignment]
    query_pre_attn_scalar: PositiveInt = 256
    sliding_window_pattern: PositiveInt = 6
    local_rope: RopeConfig
    final_logit_softcapping: None = None
    use_bidirectional_attention: Literal[False] = False

    def layer(self, at: Scope) -> list[Residual]:
        window = self.window(at.layer)
        rope = self.local_rope if window else self.rope_parameters
        scale = self.query_pre_attn_scalar**-0.5
        attention = Attention(
            at / "self_attn", self.heads, rope, window=window, score_scale=scale, head_norm=self.norm, **self.biases
        )
        mlp = GatedMlp(at / "mlp", self.intermediate_size, self.hidden_act)
        return [
            Residual(self.norm(at / "input_layernorm"), attention, self.norm(at / "post_attention_layernorm")),
            Residual(self.norm(at / "pre_feedforward_layernorm"), mlp, self.norm(at / "post_feedforward_layernorm")),
        ]

    def embedding(self, at: Scope, scale: float = 1) -> Embedding:
        return super().embedding(at, scale=self.hidden_size**0.5)

    def norm(self, *at: Scope, width: int | None = None) -> RmsNorm:
        return RmsNorm(*at, epsilon=self.rms_norm_eps, width=width, offset=1)

    @classmethod
    def normalized(cls, given: Fields) -> Fields:
        full, sliding, scaling = ropes_by_layer_type(given)
        fields = super().normalized({"rope_theta": 1e6} | given | {"rope_parameters": full, "rope_scaling": scaling})
        local = merged_rope({"rope_theta": given.get("rope_local_base_freq", 1e4)}, sliding)
        return fields | {"local_rope": cls.with_lengths(local, cls.defaults | given)}

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0


@register("gemma3")
class Gemma3(Gemma3Text):
    """The text model inside a checkpoint that also has a vision encoder, which is left out."""

    named_like = "llava"

    @classmethod
    def normalized(cls, given: Fields) -> Fields:
        return super().normalized(given | text_config(given) | {"model_type": given["model_type"]})
