"""Mistral's current dense models, alone and beside a vision encoder."""

from tests.support.family import TOKENS, Family, attention_shapes, decoder_shapes, mlp_shapes, norm_shapes

TEXT = TOKENS | {
    "model_type": "mistral",
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}
ROPE = {
    "type": "yarn",
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 16.0,
    "original_max_position_embeddings": 128,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}
MINISTRAL = TEXT | {"model_type": "ministral3", "rope_parameters": ROPE, "tie_word_embeddings": True}
TOWER = {"model_type": "pixtral", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}


def shapes(text, *names):
    return decoder_shapes(
        text, lambda n: norm_shapes(text) | attention_shapes(text) | mlp_shapes("mlp", 96, 160), *names
    )


def with_encoder(text, **options):
    tower = TOWER | {"num_attention_heads": 1, "head_dim": 32}
    config = {"model_type": "mistral3", "text_config": text, "vision_config": tower, "image_token_index": 299}
    tensors = shapes(text, "language_model.model", "language_model.lm_head") | {"vision_tower.ln_pre.weight": (32,)}
    return Family(config, tensors, **options)


FAMILIES = {
    "ministral3": Family(MINISTRAL, shapes(MINISTRAL), layouts=()),
    "mistral3": with_encoder(TEXT | {"rope_theta": 1e9}, layouts=()),
    "mistral3-ministral3": with_encoder(MINISTRAL),
}
