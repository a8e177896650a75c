"""Gemma 4: the small models' shared KV and per-layer inputs, and the large ones' keys as values and experts."""

from tests.support.family import TOKENS, Family, attention_shapes, decoder_shapes, mlp_shapes, norm_shapes

HIDDEN, WIDTH = 96, 128
SLIDING, FULL = "sliding_attention", "full_attention"
TEXT = TOKENS | {
    "model_type": "gemma4_text",
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "sliding_window": 40,
    "final_logit_softcapping": 5.0,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    },
}
# As published, beside its encoders.
SMALL = TEXT | {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
    "global_head_dim": 64,
    "num_global_key_value_heads": None,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 300,
}
# As Transformers saves it.
LARGE = TEXT | {
    "num_hidden_layers": 2,
    "layer_types": [SLIDING, FULL],
    "per_layer_config": {"1": {"head_dim": 512, "num_key_value_heads": 1}},
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
}


def layer_shapes(config, size, kv, width, without=()):
    shapes = norm_shapes(config) | attention_shapes(config | {"head_dim": size, "num_key_value_heads": kv})
    shapes |= {"self_attn.q_norm.weight": (size,), "self_attn.k_norm.weight": (size,), "layer_scalar": (1,)}
    shapes |= {f"{side}_feedforward_layernorm.weight": (HIDDEN,) for side in ("pre", "post")}
    shapes |= mlp_shapes("mlp", HIDDEN, width)
    return {name: shape for name, shape in shapes.items() if not any(part in name for part in without)}


def small_shapes(layer):
    size, is_shared = 64 if SMALL["layer_types"][layer] == FULL else 32, layer >= 3
    return layer_shapes(SMALL, size, 2, WIDTH * (1 + is_shared), ("k_proj", "v_proj", "k_norm") * is_shared) | {
        "per_layer_input_gate.weight": (32, HIDDEN),
        "per_layer_projection.weight": (HIDDEN, 32),
        "post_per_layer_input_norm.weight": (HIDDEN,),
    }


def large_shapes(layer):
    shapes = layer_shapes(LARGE, 512, 1, WIDTH, ["v_proj"]) if layer else layer_shapes(LARGE, 32, 2, WIDTH)
    norms = "pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2"
    return (
        shapes
        | {f"{name}.weight": (HIDDEN,) for name in norms}
        | {"router.proj.weight": (5, HIDDEN), "router.scale": (HIDDEN,), "router.per_expert_scale": (5,)}
        | {"experts.gate_up_proj": (5, 128, HIDDEN), "experts.down_proj": (5, HIDDEN, 64)}
    )


def temper(weights):
    """Scores are not scaled by the head size, and a router's logits are scaled by the hidden size."""
    for name in weights:
        weights[name] *= 0.1 if "q_norm" in name else 10 if "router.proj" in name else 1


BODY = "model.language_model"
SMALL_SHAPES = decoder_shapes(SMALL, small_shapes, BODY) | {
    f"{BODY}.embed_tokens_per_layer.weight": (300, 5 * 32),
    f"{BODY}.per_layer_model_projection.weight": (5 * 32, HIDDEN),
    f"{BODY}.per_layer_projection_norm.weight": (32,),
}
WHOLE = {"model_type": "gemma4", "text_config": SMALL, "vision_config": None, "audio_config": None}
FAMILIES = {
    "gemma4": Family(WHOLE, SMALL_SHAPES, edit_weights=temper),
    "gemma4_text": Family(LARGE, decoder_shapes(LARGE, large_shapes), (), temper),
}
