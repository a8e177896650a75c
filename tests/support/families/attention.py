"""Dense models that differ from Llama in their attention or their RoPE."""

from tests.support.family import TOKENS, Family, attention_shapes, decoder_shapes, mlp_shapes, norm_shapes

HIDDEN, WIDTH = 192, 96
BASE = TOKENS | {
    "model_type": "llama",
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
}


def family(fields, own_shapes=None, **options):
    config = BASE | fields
    layer = norm_shapes(config) | attention_shapes(config) | mlp_shapes("mlp", HIDDEN, WIDTH) | (own_shapes or {})
    return Family(config, decoder_shapes(config, lambda n: layer), **options)


YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 128}

GEMMA3 = {"model_type": "gemma3_text", "head_dim": 32, "attention_bias": True, "rope_scaling": YARN}
GEMMA3 |= {"sliding_window": 40, "sliding_window_pattern": 2, "query_pre_attn_scalar": 32}
GEMMA3_SHAPES = {
    **{f"self_attn.{name}_proj.bias": (size,) for name, size in {"q": 192, "k": 64, "v": 64, "o": HIDDEN}.items()},
    **{f"self_attn.{name}_norm.weight": (32,) for name in "qk"},
    **{f"{name}_feedforward_layernorm.weight": (HIDDEN,) for name in ("pre", "post")},
}

FAMILIES = {"yarn-and-biases": family(GEMMA3, GEMMA3_SHAPES)}
