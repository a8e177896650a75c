"""Mistral and Ministral 3: Llama, in some releases with a sliding window."""

from typing import ClassVar

from engine_worker.models.architectures.base import MixedWindows, register
from engine_worker.models.architectures.config_fields import Fields, text_config
from engine_worker.models.blocks import Attention, GatedMlp, Residual, Scope


@register("mistral")
class Mistral(MixedWindows):
    defaults: ClassVar[Fields] = {"num_key_value_heads": 8, "max_position_embeddings": 131072}

    def layer(self, at: Scope) -> list[Residual]:
        attention = Attention(at / "self_attn", self.heads, self.rope_parameters, window=self.window(at.layer))
        mlp = GatedMlp(at / "mlp", self.intermediate_size, self.hidden_act)
        return [
            Residual(self.norm(at / "input_layernorm"), attention),
            Residual(self.norm(at / "post_attention_layernorm"), mlp),
        ]

    def slides_by_default(self, layer: int) -> bool:
        return self.sliding_window is not None

    def window(self, layer: int) -> int | None:
        # Phi-3 declares a window longer than its context, which would only turn off cascade attention.
        return super().window(layer) if (self.sliding_window or 0) < self.max_position_embeddings else None


_MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


@register("ministral3")
class Ministral3(Mistral):
    """It differs only in its RoPE, which also scales queries by their position."""

    defaults: ClassVar[Fields] = Mistral.defaults | {
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "rope_parameters": _MINISTRAL_ROPE,
        "sliding_window": None,
    }


@register("mistral3")
class Mistral3(Mistral):
    """Either text model, inside a checkpoint that also has a vision encoder, which is left out."""

    named_like = "llava"

    @classmethod
    def normalized(cls, given: Fields) -> Fields:
        text = text_config(given)
        inner = {"mistral": Mistral, "ministral3": Ministral3}.get(kind := str(text.get("model_type", "mistral")))
        if inner is None:
            raise ValueError(f"text_config.model_type is {kind!r}, but must be mistral or ministral3")
        # Transformers writes a true tie_word_embeddings at the top even for a model with a head of its own.
        outer = {name: given[name] for name in ("model_type", "dtype", "torch_dtype") if name in given}
        return inner.normalized(text | outer)
