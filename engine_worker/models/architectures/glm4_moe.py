"""GLM-4.5 to 4.7: DeepSeek-V3's experts, after ordinary attention with half of each head rotated."""

from typing import ClassVar

from engine_worker.models.architectures.base import register
from engine_worker.models.architectures.config_fields import Fields
from engine_worker.models.architectures.mixtures import SigmoidExperts
from engine_worker.models.blocks import Attention, Residual, Scope


@register("glm4_moe")
class Glm4Moe(SigmoidExperts):
    defaults: ClassVar[Fields] = {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.0,
    }

    attention_bias: bool = False  # type: ignore[assignment]
    use_qk_norm: bool = False

    def layer(self, at: Scope) -> list[Residual]:
        head_norm = self.norm if self.use_qk_norm else None
        rope = self.rope_parameters
        attention = Attention(at / "self_attn", self.heads, rope, qkv_bias=self.attention_bias, head_norm=head_norm)
        return [
            Residual(self.norm(at / "input_layernorm"), attention),
            Residual(self.norm(at / "post_attention_layernorm"), self.mlp(at / "mlp")),
        ]
