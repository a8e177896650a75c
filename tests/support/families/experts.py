"""Mixtures of experts that have ordinary attention."""

from tests.support.family import TOKENS, Family, attention_shapes, decoder_shapes, mlp_shapes, norm_shapes

HIDDEN, WIDTH, EXPERTS = 192, 96, 7
BASE = TOKENS | {
    "hidden_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "num_experts_per_tok": 3,
    "tie_word_embeddings": False,
}


def family(fields, own_shapes, **options):
    config = BASE | fields
    shapes = decoder_shapes(config, lambda n: norm_shapes(config) | attention_shapes(config) | own_shapes(n))
    return Family(config, shapes, **options)


def expert_shapes(name, count=EXPERTS, **options):
    each = [mlp_shapes(f"{name}.experts.{n}", HIDDEN, WIDTH, **options) for n in range(count)]
    return {f"{name}.gate.weight": (count, HIDDEN)} | {name: shape for one in each for name, shape in one.items()}


GRANITE = {
    "model_type": "granitemoe",
    "intermediate_size": WIDTH,
    "num_local_experts": EXPERTS,
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.22,
    "logits_scaling": 0.5,
}
GRANITE_SHAPES = {
    "block_sparse_moe.router.layer.weight": (EXPERTS, HIDDEN),
    "block_sparse_moe.input_linear.weight": (EXPERTS, 2 * WIDTH, HIDDEN),
    "block_sparse_moe.output_linear.weight": (EXPERTS, HIDDEN, WIDTH),
}
MIXTRAL = {"model_type": "mixtral", "intermediate_size": WIDTH, "num_local_experts": EXPERTS, "sliding_window": None}
QWEN3 = {
    "model_type": "qwen3_moe",
    "head_dim": 32,
    "intermediate_size": 160,
    "moe_intermediate_size": WIDTH,
    "num_experts": EXPERTS,
    "norm_topk_prob": False,
    "mlp_only_layers": [0],
}


def qwen3_shapes(layer):
    mlp = expert_shapes("mlp") if layer else mlp_shapes("mlp", HIDDEN, 160)
    return mlp | {"self_attn.q_norm.weight": (32,), "self_attn.k_norm.weight": (32,)}


GLM = {
    "model_type": "glm4_moe",
    "head_dim": 64,
    "partial_rotary_factor": 0.5,
    "attention_bias": True,
    "use_qk_norm": True,
    "intermediate_size": 160,
    "moe_intermediate_size": WIDTH,
    "n_routed_experts": 16,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 1,
}


def glm_shapes(layer):
    shapes = {f"self_attn.{name}_proj.bias": (heads * 64,) for name, heads in (("q", 6), ("k", 2), ("v", 2))}
    shapes |= {"self_attn.q_norm.weight": (64,), "self_attn.k_norm.weight": (64,)}
    if not layer:
        return shapes | mlp_shapes("mlp", HIDDEN, 160)
    shapes |= expert_shapes("mlp", 16) | mlp_shapes("mlp.shared_experts", HIDDEN, 2 * WIDTH)
    return shapes | {"mlp.gate.e_score_correction_bias": (16,)}


FAMILIES = {
    "glm4_moe": family(GLM, glm_shapes),
    "granitemoe": family(GRANITE, lambda n: GRANITE_SHAPES),
    "mixtral": family(MIXTRAL, lambda n: expert_shapes("block_sparse_moe", parts=("w1", "w3", "w2"))),
    "qwen3_moe": family(QWEN3, qwen3_shapes),
}
