"""Models with latent attention."""

from tests.support.families.experts import BASE, HIDDEN, WIDTH, expert_shapes
from tests.support.family import Family, decoder_shapes, mlp_shapes, norm_shapes

# No two sizes are alike, and on a GPU the latent is summed in two parts.
DEEPSEEK = BASE | {
    "model_type": "deepseek_v3",
    "num_attention_heads": 5,
    "num_key_value_heads": 5,
    "q_lora_rank": 128,
    "kv_lora_rank": 192,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "v_head_dim": 96,
    "intermediate_size": 160,
    "moe_intermediate_size": WIDTH,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "n_group": 4,
    "topk_group": 2,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 1,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "rope_theta": 10000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "original_max_position_embeddings": 128,
        "mscale": 1.0,
        "mscale_all_dim": 0.7,
    },
}
# Its heads are more than a CPU's task or a GPU's warp takes.
WITHOUT_QUERY_LATENT = DEEPSEEK | {
    "num_attention_heads": 17,
    "num_key_value_heads": 17,
    "q_lora_rank": None,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "first_k_dense_replace": 2,
    "rope_interleave": False,
    "rope_scaling": None,
}


def family(config, **options):
    heads, query_rank, rank = config["num_attention_heads"], config["q_lora_rank"], config["kv_lora_rank"]
    plain, rotated, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    queries = heads * (plain + rotated)
    attention = {"q_proj": (queries, HIDDEN)}
    if query_rank:
        attention = {
            "q_a_proj": (query_rank, HIDDEN),
            "q_a_layernorm": (query_rank,),
            "q_b_proj": (queries, query_rank),
        }
    attention |= {"kv_a_proj_with_mqa": (rank + rotated, HIDDEN), "kv_a_layernorm": (rank,)}
    attention |= {"kv_b_proj": (heads * (plain + value), rank), "o_proj": (HIDDEN, heads * value)}

    def layer_shapes(layer):
        shapes = norm_shapes(config) | {f"self_attn.{name}.weight": shape for name, shape in attention.items()}
        if layer < config["first_k_dense_replace"]:
            return shapes | mlp_shapes("mlp", HIDDEN, 160)
        shapes |= expert_shapes("mlp", 8) | mlp_shapes("mlp.shared_experts", HIDDEN, WIDTH)
        return shapes | {"mlp.gate.e_score_correction_bias": (8,)}

    return Family(config, decoder_shapes(config, layer_shapes), **options)


FAMILIES = {"deepseek_v3": family(DEEPSEEK), "deepseek_v3-direct": family(WITHOUT_QUERY_LATENT, prompt_length=150)}
