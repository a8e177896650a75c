"""Qwen3.5's text models. Most layers are Gated DeltaNet, and the others gate the result of their attention.

Their RoPE has three axes for images. Text has the same position on all of them, so it is the usual one.
"""

from typing import ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from engine_worker.models.architectures.base import Architecture, register
from engine_worker.models.architectures.config_fields import Fields, text_config
from engine_worker.models.architectures.mixtures import MixtureOfExperts
from engine_worker.models.blocks import Experts, GatedMlp, Residual, RmsNorm, Scope
from engine_worker.models.blocks.attention import GatedAttention
from engine_worker.models.blocks.gated_delta import DeltaShape, GatedDeltaNet


@register("qwen3_5")
@register("qwen3_5_text")
class Qwen35(Architecture):
    """A checkpoint's vision encoder, and its layer that predicts a second token, are left out."""

    defaults: ClassVar[Fields] = {
        "vocab_size": 248320,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25,
    }

    layer_types: tuple[Literal["full_attention", "linear_attention"], ...] | None = None
    full_attention_interval: PositiveInt = 4
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_key_head_dim: PositiveInt = Field(default=128, multiple_of=32, le=256)
    linear_value_head_dim: PositiveInt = Field(default=128, multiple_of=32)
    linear_conv_kernel_dim: PositiveInt = 4
    hidden_act: Literal["silu"] = "silu"  # the convolution's too
    attention_bias: bool = False  # type: ignore[assignment]
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["swish", "silu"] = "swish"

    def layer(self, at: Scope) -> list[Residual]:
        return [
            Residual(self.norm(at / "input_layernorm"), self.mixer(at)),
            Residual(self.norm(at / "post_attention_layernorm"), self.mlp(at / "mlp")),
        ]

    def mixer(self, at: Scope) -> GatedAttention | GatedDeltaNet:
        by_interval = (at.layer + 1) % self.full_attention_interval == 0
        if self.layer_types[at.layer] == "full_attention" if self.layer_types else by_interval:
            return GatedAttention(
                at / "self_attn", self.heads, self.rope_parameters, head_norm=self.norm, **self.biases
            )
        heads = self.linear_num_key_heads, self.linear_num_value_heads
        shape = DeltaShape(*heads, self.linear_key_head_dim, self.linear_value_head_dim, self.linear_conv_kernel_dim)
        return GatedDeltaNet(at / "linear_attn", shape, self.rms_norm_eps)

    def mlp(self, at: Scope) -> GatedMlp | Experts:
        return GatedMlp(at, self.intermediate_size, self.hidden_act)

    def norm(self, *at: Scope, width: int | None = None) -> RmsNorm:
        return RmsNorm(*at, epsilon=self.rms_norm_eps, width=width, offset=1)

    @classmethod
    def normalized(cls, given: Fields) -> Fields:
        outer = {name: given[name] for name in ("model_type", "tie_word_embeddings") if name in given}
        return super().normalized(given | text_config(given) | outer)

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have one entry for each of num_hidden_layers")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
        return self


@register("qwen3_5_moe")
@register("qwen3_5_moe_text")
class Qwen35Moe(Qwen35, MixtureOfExperts):
    defaults: ClassVar[Fields] = Qwen35.defaults | {"num_key_value_heads": 2, "num_experts_per_tok": 8}

    intermediate_size: PositiveInt = Field(
        default=512, multiple_of=32, validation_alias="shared_expert_intermediate_size"
    )
    moe_intermediate_size: PositiveInt = Field(default=512, multiple_of=32)

    def mlp(self, at: Scope) -> Experts:
        shared = GatedMlp(at / "shared_expert", self.intermediate_size, self.hidden_act)
        width = self.moe_intermediate_size
        return Experts(at, self.routing, width, self.hidden_act, shared=shared, shared_gate="shared_expert_gate")
