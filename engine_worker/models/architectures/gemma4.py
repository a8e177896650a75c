"""Gemma 4's text model. Its sizes use different parts: shared KV and per-layer inputs, keys as values, or experts."""

from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from engine_worker.kernels.mixture import Routing
from engine_worker.kernels.parameters import Activation
from engine_worker.models.architectures.base import MixedWindows, register
from engine_worker.models.architectures.config_fields import Fields, merged_rope, ropes_by_layer_type, text_config
from engine_worker.models.blocks import Attention, Embedding, GatedMlp, OutputHead, Residual, RopeConfig, Scope
from engine_worker.models.blocks.attention import (
    HeadShape,
    KeysAsValuesAttention,
    NormedValueAttention,
    SharedKvAttention,
)
from engine_worker.models.blocks.block import DecoderBlock
from engine_worker.models.blocks.boundary import Boundary
from engine_worker.models.blocks.parallel_experts import ParallelExperts
from engine_worker.models.blocks.per_layer_inputs import EmbeddingsBoundary, PerLayerInput, SavedEmbedding
from engine_worker.models.blocks.scale import Scale
from engine_worker.models.blocks.vocabulary import SoftCappedHead

_FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25}


class LayerConfig(BaseModel):
    """What differs in one layer, as Transformers saves it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    head_dim: PositiveInt | None = Field(default=None, multiple_of=32)
    num_key_value_heads: PositiveInt | None = None


@register("gemma4_text")
class Gemma4Text(MixedWindows):
    defaults: ClassVar[Fields] = {
        "vocab_size": 262144,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "tie_word_embeddings": True,
    }

    hidden_act: Activation = Field(default="gelu_pytorch_tanh", validation_alias="hidden_activation")
    local_rope: RopeConfig
    final_logit_softcapping: PositiveFloat | None = None
    use_bidirectional_attention: Literal["vision", False] = False
    # Published configs describe the layers with full attention, and Transformers saves `per_layer_config` instead.
    global_head_dim: PositiveInt = Field(default=512, multiple_of=32)
    num_global_key_value_heads: PositiveInt | None = None
    per_layer_config: dict[int, LayerConfig] | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: NonNegativeInt = Field(default=256, multiple_of=32)
    vocab_size_per_layer_input: NonNegativeInt = 262144
    enable_moe_block: bool = False
    num_experts: NonNegativeInt = 0
    top_k_experts: NonNegativeInt = 0
    moe_intermediate_size: NonNegativeInt = Field(default=0, multiple_of=32)

    def layer(self, at: Scope) -> list[DecoderBlock]:
        attention, mlp = self._attention(at / "self_attn"), self._mlp(at)
        blocks: list[DecoderBlock] = [
            Residual(self.norm(at / "input_layernorm"), attention, self.norm(at / "post_attention_layernorm")),
            Residual(self.norm(at / "pre_feedforward_layernorm"), mlp, self.norm(at / "post_feedforward_layernorm")),
        ]
        if width := self.hidden_size_per_layer_input:
            body = replace(at, name=self.tensor_names[0])
            blocks += [
                PerLayerInput(body, at, self.vocab_size_per_layer_input, width, self.hidden_act, self.rms_norm_eps)
            ]
        return [*blocks, Scale(at / "layer_scalar")]

    def embedding(self, at: Scope, scale: float = 1) -> Embedding:
        kind = SavedEmbedding if self.hidden_size_per_layer_input else Embedding
        return kind(at, self.vocab_size, self.hidden_size**0.5)

    def head(self, at: Scope, norm_at: Scope, scale: float = 1) -> OutputHead:
        if cap := self.final_logit_softcapping:
            return SoftCappedHead(at, self.vocab_size, self.norm(norm_at), cap)
        return super().head(at, norm_at)

    def boundary(self) -> Boundary:
        return EmbeddingsBoundary.of(self.hidden_size) if self.hidden_size_per_layer_input else super().boundary()

    def window(self, layer: int) -> int | None:
        return None if layer == self.num_hidden_layers - 1 else super().window(layer)

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % 6 != 0

    @classmethod
    def normalized(cls, given: Fields) -> Fields:
        full, sliding, scaling = ropes_by_layer_type(given)
        if (full is None) != (sliding is None):
            raise ValueError("rope_parameters must have full_attention and sliding_attention")
        ropes = {"rope_parameters": _FULL_ROPE if full is None else full, "rope_scaling": scaling}
        fields = super().normalized({"rope_theta": 1e6} | given | ropes)
        return fields | {"local_rope": cls.with_lengths(merged_rope(sliding), cls.defaults | given)}

    def _attention(self, at: Scope) -> Attention:
        window = self.window(at.layer)
        arguments = at, self._heads(at.layer), self.local_rope if window else self.rope_parameters
        options: dict[str, Any] = {"window": window, "score_scale": 1, "head_norm": self.norm}
        if (source := self._kv_source(at.layer)) != at.layer:
            return SharedKvAttention(*arguments, layer=source, **options)
        kind = KeysAsValuesAttention if self.attention_k_eq_v and not window else NormedValueAttention
        return kind(*arguments, **options)

    def _mlp(self, at: Scope) -> GatedMlp | ParallelExperts:
        is_wide = self.use_double_wide_mlp and self._kv_source(at.layer) != at.layer
        mlp = GatedMlp(at / "mlp", self.intermediate_size * (1 + is_wide), self.hidden_act)
        if not self.enable_moe_block:
            return mlp
        routing = Routing(self.num_experts, self.top_k_experts)
        return ParallelExperts(at, mlp, routing, self.moe_intermediate_size, self.hidden_act, self.rms_norm_eps)

    def _heads(self, layer: int) -> HeadShape:
        own = (self.per_layer_config or {}).get(layer, LayerConfig())
        if self.per_layer_config is None and not self.window(layer):
            kv = self.num_global_key_value_heads if self.attention_k_eq_v else None
            own = LayerConfig(head_dim=self.global_head_dim, num_key_value_heads=kv)
        return self.heads._replace(kv=own.num_key_value_heads or self.heads.kv, size=own.head_dim or self.head_dim)

    def _kv_source(self, layer: int) -> int:
        """The layer itself or, past the last that stores keys, the last of its kind that does."""
        storing = range(min(layer + 1, self.num_hidden_layers - self.num_kv_shared_layers))
        if not (alike := [each for each in storing if self.window(each) == self.window(layer)]):
            raise ValueError(f"num_kv_shared_layers leaves layer {layer} no earlier layer of its kind to share with")
        return alike[-1]

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        for layer in range(self.num_hidden_layers):
            if self.num_attention_heads % self._heads(layer).kv or self._heads(layer) != self._heads(
                self._kv_source(layer)
            ):
                raise ValueError(f"the KV heads of layer {layer} do not fit its queries, or the layer that it shares")
        if self.enable_moe_block and not (0 < self.top_k_experts <= self.num_experts and self.moe_intermediate_size):
            raise ValueError("enable_moe_block needs moe_intermediate_size, and top_k_experts from 1 to num_experts")
        return self


@register("gemma4")
class Gemma4(Gemma4Text):
    """The text model inside a checkpoint that also has encoders of images and sound, which are left out."""

    named_like = "llava"

    @classmethod
    def normalized(cls, given: Fields) -> Fields:
        return super().normalized(given | text_config(given) | {"model_type": given["model_type"]})
