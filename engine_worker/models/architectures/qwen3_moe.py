"""Qwen3 with experts, which may leave some layers dense."""

from typing import ClassVar

from pydantic import Field, PositiveInt

from engine_worker.kernels.mixture import Routing
from engine_worker.models.architectures.base import register
from engine_worker.models.architectures.config_fields import Fields
from engine_worker.models.architectures.mixtures import MixtureOfExperts
from engine_worker.models.blocks import Attention, Experts, GatedMlp, Residual, Scope


@register("qwen3_moe")
class Qwen3Moe(MixtureOfExperts):
    defaults: ClassVar[Fields] = {"max_position_embeddings": 32768, "num_key_value_heads": 4}

    moe_intermediate_size: PositiveInt = Field(multiple_of=32)
    attention_bias: bool = False  # type: ignore[assignment]
    norm_topk_prob: bool | None = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[int, ...] = ()
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = 4096

    def layer(self, at: Scope) -> list[Residual]:
        rope, window = self.rope_parameters, self.sliding_window if self.use_sliding_window else None
        attention = Attention(at / "self_attn", self.heads, rope, window=window, head_norm=self.norm, **self.biases)
        return [
            Residual(self.norm(at / "input_layernorm"), attention),
            Residual(self.norm(at / "post_attention_layernorm"), self.mlp(at / "mlp")),
        ]

    def mlp(self, at: Scope) -> GatedMlp | Experts:
        if at.layer in self.mlp_only_layers or (at.layer + 1) % self.decoder_sparse_step:
            return GatedMlp(at, self.intermediate_size, self.hidden_act)
        return Experts(at, self.routing, self.moe_intermediate_size, self.hidden_act)

    @property
    def routing(self) -> Routing:
        return Routing(self.num_experts, self.num_experts_per_tok, is_normalized=bool(self.norm_topk_prob))
