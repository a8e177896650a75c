"""gpt-oss: attention with sinks, a short window in every other layer, and experts with biases and a clamped gate."""

from typing import ClassVar, Literal

from pydantic import AliasChoices, Field, PositiveFloat

from engine_worker.models.architectures.base import MixedWindows, register
from engine_worker.models.architectures.config_fields import Fields
from engine_worker.models.architectures.mixtures import MixtureOfExperts
from engine_worker.models.blocks import Experts, Residual, Scope
from engine_worker.models.blocks.attention import SinkAttention

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


@register("gpt_oss")
class GptOss(MixedWindows, MixtureOfExperts):
    defaults: ClassVar[Fields] = {
        "head_dim": 64,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "sliding_window": 128,
        "rope_theta": 150000.0,
        "rope_parameters": _YARN,
    }

    dtype: str = Field(default="bfloat16", validation_alias=AliasChoices("dtype", "torch_dtype"))  # its config has none
    attention_bias: bool = True  # type: ignore[assignment]
    swiglu_limit: PositiveFloat = 7.0
    swiglu_alpha: Literal[1.702] = 1.702  # type: ignore[valid-type]  # which makes the activation `quick_gelu`

    def layer(self, at: Scope) -> list[Residual]:
        window = self.window(at.layer)
        attention = SinkAttention(at / "self_attn", self.heads, self.rope_parameters, window=window, **self.biases)
        width, limit = self.intermediate_size, self.swiglu_limit
        experts = Experts(at / "mlp", self.routing, width, "quick_gelu", router="router", has_biases=True, limit=limit)
        return [
            Residual(self.norm(at / "input_layernorm"), attention),
            Residual(self.norm(at / "post_attention_layernorm"), experts),
        ]

    def slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0
