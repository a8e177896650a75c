"""Qwen3.5. No count of heads divides by three, and with two stages each kind of layer has one to itself."""

import numpy as np

from tests.support.family import TOKENS, Family, attention_shapes, decoder_shapes, mlp_shapes, norm_shapes

HIDDEN, WIDTH, EXPERTS = 96, 96, 5
TEXT = TOKENS | {
    "hidden_size": HIDDEN,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "attn_output_gate": True,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
    "mamba_ssm_dtype": "float32",
    "max_position_embeddings": 2048,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000000,
        "partial_rotary_factor": 0.5,
        "mrope_interleaved": True,
        "mrope_section": [6, 5, 5],
    },
}
DENSE = TEXT | {"model_type": "qwen3_5_text", "intermediate_size": WIDTH}
MOE = TEXT | {
    "model_type": "qwen3_5_moe_text",
    "num_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": WIDTH,
}
# The published models' heads, in a model that ends with a recurrent layer.
WIDE_HEADS = {
    "layer_types": ["full_attention", "linear_attention"],
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_value_heads": 4,
}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": HIDDEN}


def mixer_shapes(config, layer):
    if config["layer_types"][layer] == "full_attention":
        size = config["head_dim"]
        gated = {"self_attn.q_proj.weight": (2 * config["num_attention_heads"] * size, HIDDEN)}
        return attention_shapes(config) | gated | {f"self_attn.{kind}_norm.weight": (size,) for kind in "qk"}
    heads = config["linear_num_value_heads"]
    width = heads * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + width
    shapes = {
        "in_proj_qkv.weight": (channels, HIDDEN),
        "in_proj_z.weight": (width, HIDDEN),
        "in_proj_a.weight": (heads, HIDDEN),
        "in_proj_b.weight": (heads, HIDDEN),
        "conv1d.weight": (channels, 1, config["linear_conv_kernel_dim"]),
        "A_log": (heads,),
        "dt_bias": (heads,),
        "norm.weight": (config["linear_value_head_dim"],),
        "out_proj.weight": (HIDDEN, width),
    }
    return {f"linear_attn.{name}": shape for name, shape in shapes.items()}


def feed_forward_shapes(config):
    if "num_experts" not in config:
        return mlp_shapes("mlp", HIDDEN, WIDTH)
    width = config["moe_intermediate_size"]
    return mlp_shapes("mlp.shared_expert", HIDDEN, WIDTH) | {
        "mlp.gate.weight": (EXPERTS, HIDDEN),
        "mlp.shared_expert_gate.weight": (1, HIDDEN),
        "mlp.experts.gate_up_proj": (EXPERTS, 2 * width, HIDDEN),
        "mlp.experts.down_proj": (EXPERTS, HIDDEN, width),
    }


def edit_weights(weights):
    for name, values in weights.items():
        if name.endswith("A_log"):  # from heads that remember the whole prompt to those that forget at once
            values[:] = np.linspace(-6, 1, len(values))
        elif name.endswith("norm.weight") and "linear_attn" not in name:  # these are added to 1
            values -= 1


def family(text, layouts, body="model", outer=None):
    def layer_shapes(layer):
        return norm_shapes(text) | mixer_shapes(text, layer) | feed_forward_shapes(text)

    shapes = decoder_shapes(text, layer_shapes, body) | {"mtp.norm.weight": (HIDDEN,)}
    return Family(outer or text, shapes, layouts, edit_weights)


def multimodal(text, layouts):
    outer = {"model_type": text["model_type"].removesuffix("_text"), "text_config": text, "vision_config": VISION}
    outer["tie_word_embeddings"] = text.get("tie_word_embeddings", False)
    return family(text, layouts, "model.language_model", outer)


FAMILIES = {
    "qwen3_5": multimodal(DENSE | WIDE_HEADS | {"tie_word_embeddings": True}, ()),
    "qwen3_5_text": family(DENSE, ("cudasim",)),
    "qwen3_5_moe": multimodal(MOE, ("one shard",)),
    "qwen3_5_moe_text": family(MOE, (), "model.language_model"),
}
