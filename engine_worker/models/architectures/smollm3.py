"""SmolLM3: Llama, with no position embedding (NoPE) in every fourth layer."""

from typing import ClassVar, Self

from pydantic import PositiveInt, model_validator

from engine_worker.models.architectures.base import MixedWindows, register
from engine_worker.models.architectures.config_fields import Fields
from engine_worker.models.blocks import Attention, GatedMlp, Residual, Scope


@register("smollm3")
class SmolLM3(MixedWindows):
    defaults: ClassVar[Fields] = {
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "sliding_window": None,
        "tie_word_embeddings": True,
    }

    no_rope_layers: tuple[bool, ...] | None = None  # despite its name, true where a layer has RoPE
    no_rope_layer_interval: PositiveInt = 4
    use_sliding_window: bool = False
    attention_bias: bool = False  # type: ignore[assignment]

    def layer(self, at: Scope) -> list[Residual]:
        rope = self.rope_parameters if self.has_rope(at.layer) else None
        attention = Attention(at / "self_attn", self.heads, rope, window=self.window(at.layer), **self.biases)
        mlp = GatedMlp(at / "mlp", self.intermediate_size, self.hidden_act)
        return [
            Residual(self.norm(at / "input_layernorm"), attention),
            Residual(self.norm(at / "post_attention_layernorm"), mlp),
        ]

    def has_rope(self, layer: int) -> bool:
        return self.no_rope_layers[layer] if self.no_rope_layers else (layer + 1) % self.no_rope_layer_interval != 0

    def slides_by_default(self, layer: int) -> bool:
        return self.use_sliding_window and self.sliding_window is not None and not self.has_rope(layer)

    @model_validator(mode="after")
    def _check_rope_layers(self) -> Self:
        if self.no_rope_layers and len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError("no_rope_layers must have an entry for each of num_hidden_layers")
        return self
