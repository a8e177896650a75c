"""Gemma 3's text model. Most layers see only a window, and have a RoPE of their own."""

from typing import ClassVar, Literal

from pydantic import Field, PositiveInt

from engine_worker.models.config import Fields, MixedWindows, RopeConfig


class Gemma3Text(MixedWindows):
    defaults: ClassVar[Fields] = {
        "vocab_size": 262208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
    }
    has_head_norms = has_output_norms = True
    norm_offset = 1.0

    hidden_act: Literal["gelu_pytorch_tanh"] = Field(default="gelu_pytorch_tanh", validation_alias="hidden_activation")
    query_pre_attn_scalar: PositiveInt = 256
    sliding_window_pattern: PositiveInt = 6
    local_rope: RopeConfig
    final_logit_softcapping: None = None
    use_bidirectional_attention: Literal[False] = False

    @classmethod
    def normalized(cls, given: Fields) -> Fields:
        ropes = given.get("rope_parameters")
        ropes = ropes if isinstance(ropes, dict) else {}
        fields = super().normalized({"rope_theta": 1e6} | given | {"rope_parameters": ropes.get("full_attention")})
        local = ropes.get("sliding_attention", {"rope_theta": given.get("rope_local_base_freq", 1e4)})
        return fields | {"local_rope": local}

    @property
    def embedding_scale(self) -> float:
        return self.hidden_size**0.5

    @property
    def score_scale(self) -> float:
        return self.query_pre_attn_scalar**-0.5

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0

    def rope(self, layer: int) -> RopeConfig:
        return self.local_rope if self.window(layer) else self.rope_parameters


class Gemma3(Gemma3Text):
    """The text model inside a checkpoint that also has a vision encoder, which is left out."""

    named_like = "llava"

    @classmethod
    def normalized(cls, given: Fields) -> Fields:
        text = given["text_config"] if isinstance(given.get("text_config"), dict) else {}
        return super().normalized(given | text | {"model_type": given["model_type"]})
