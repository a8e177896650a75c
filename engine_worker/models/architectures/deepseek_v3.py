"""DeepSeek-V3 and R1, and Kimi K2: latent attention, and experts. A layer that predicts a second token is left out."""

from typing import ClassVar, Self

from pydantic import Field, PositiveInt, model_validator

from engine_worker.models.architectures.base import register
from engine_worker.models.architectures.config_fields import Fields
from engine_worker.models.architectures.mixtures import SigmoidExperts
from engine_worker.models.blocks import Residual, Scope
from engine_worker.models.blocks.latent_attention import LatentAttention, LatentShape


@register("deepseek_v3")
@register("kimi_k2")
class DeepseekV3(SigmoidExperts):
    defaults: ClassVar[Fields] = {
        "max_position_embeddings": 4096,
        "qk_rope_head_dim": 64,
        "first_k_dense_replace": 3,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
    }

    head_dim: PositiveInt = Field(multiple_of=32, validation_alias="qk_rope_head_dim")  # what RoPE calls a head
    q_lora_rank: PositiveInt | None = Field(default=1536, multiple_of=32)
    kv_lora_rank: PositiveInt = Field(default=512, multiple_of=32)
    qk_nope_head_dim: PositiveInt = Field(default=128, multiple_of=32)
    v_head_dim: PositiveInt = Field(default=128, multiple_of=32)
    rope_interleave: bool | None = True

    def layer(self, at: Scope) -> list[Residual]:
        sizes = self.qk_nope_head_dim, self.head_dim, self.v_head_dim
        shape = LatentShape(self.num_attention_heads, self.q_lora_rank, self.kv_lora_rank, *sizes)
        attention = LatentAttention(
            at / "self_attn", shape, self.rope_parameters, self.score_scale, bool(self.rope_interleave)
        )
        return [
            Residual(self.norm(at / "input_layernorm"), attention),
            Residual(self.norm(at / "post_attention_layernorm"), self.mlp(at / "mlp")),
        ]

    @property
    def score_scale(self) -> float:
        """YaRN's `mscale_all_dim` scales every dimension of the queries and keys, rotated or not."""
        rope = self.rope_parameters
        growth = rope.yarn_scale(rope.mscale_all_dim or 0) if rope.rope_type != "default" else 1
        return growth**2 * (self.qk_nope_head_dim + self.head_dim) ** -0.5

    @model_validator(mode="after")
    def _check_latent(self) -> Self:
        rope = self.rope_parameters
        if self.num_key_value_heads != self.num_attention_heads:
            raise ValueError("latent attention needs num_key_value_heads to equal num_attention_heads")
        if rope.partial_rotary_factor != 1 or rope.llama_4_scaling_beta:
            raise ValueError("latent attention supports neither partial_rotary_factor nor llama_4_scaling_beta")
        return self
