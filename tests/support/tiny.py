"""Tiny checkpoints with seeded random weights. The reference script uses them too, so no product imports."""

import json
import re

import numpy as np
from safetensors.numpy import save_file

# Nothing here divides evenly by 4, and the vocabulary is not a whole number of groups.
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 300,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 256,
    "eos_token_id": 257,
}
LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 256}
VARIANTS = {
    "plain": {},
    "linear-rope": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "wide-heads": {
        "head_dim": 128,
        "hidden_size": 224,
        "num_attention_heads": 7,
        "num_key_value_heads": 1,
        "tie_word_embeddings": True,
    },
    "no-grouping": {"head_dim": 96, "num_attention_heads": 2, "num_key_value_heads": 2},
}


def _architecture(model_type, **fields):
    return {"model_type": model_type, "architectures": None, "pad_token_id": 0, **fields}


_GEMMA = {
    "hidden_activation": "gelu_pytorch_tanh",
    "sliding_window": 40,
    "sliding_window_pattern": 2,
    "query_pre_attn_scalar": 48,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1000.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "tie_word_embeddings": True,
}
_LONG_ROPE = {"type": "longrope", "short_factor": [1 + n / 16 for n in range(16)], "long_factor": [*range(1, 17)]}
# Windows end inside a page, and are shorter and longer than a block of keys.
ARCHITECTURES = {
    "llama3": {"rope_scaling": {"rope_type": "llama3", **LLAMA3_ROPE}},
    "mistral": _architecture("mistral", sliding_window=150),
    "qwen2": _architecture("qwen2", use_sliding_window=False, sliding_window=20, max_window_layers=1),
    "qwen3": _architecture("qwen3", use_sliding_window=True, sliding_window=20, max_window_layers=2),
    "phi3": _architecture(
        "phi3",
        hidden_size=384,
        head_dim=64,
        partial_rotary_factor=0.5,
        rope_scaling=_LONG_ROPE,
        original_max_position_embeddings=256,
    ),
    "gemma3": _architecture("gemma3_text", **_GEMMA),
    "granite": _architecture(
        "granite", embedding_multiplier=12.0, attention_multiplier=0.125, residual_multiplier=0.22, logits_scaling=0.5
    ),
    # On two stages, the last has only the layer without RoPE.
    "smollm3": _architecture("smollm3", no_rope_layer_interval=3, use_sliding_window=True, sliding_window=90),
}
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def random_tokens(count, seed=0):
    return np.random.RandomState(seed).randint(0, 256, count).tolist()


def random_weights(config):
    random = np.random.RandomState(0)  # its stream is frozen across NumPy versions
    hidden, width, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, kv = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    shapes = {"model.embed_tokens": (config["vocab_size"], hidden), "model.norm": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = (config["vocab_size"], hidden)
    for number in range(config["num_hidden_layers"]):
        layer = {
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (kv, hidden),
            "self_attn.v_proj": (kv, hidden),
            "self_attn.o_proj": (hidden, queries),
            "mlp.gate_proj": (width, hidden),
            "mlp.up_proj": (width, hidden),
            "mlp.down_proj": (hidden, width),
        }
        if config["model_type"] in ("qwen3", "gemma3_text"):
            layer |= {"self_attn.q_norm": (size,), "self_attn.k_norm": (size,)}
        if config["model_type"] == "gemma3_text":
            layer |= {"pre_feedforward_layernorm": (hidden,), "post_feedforward_layernorm": (hidden,)}
        if config["model_type"] == "phi3":
            layer = {name: shape for name, shape in layer.items() if not re.search(r"\.([qkv]|gate|up)_proj", name)}
            layer |= {"self_attn.qkv_proj": (queries + 2 * kv, hidden), "mlp.gate_up_proj": (2 * width, hidden)}
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}

    def draw(shape):
        return random.uniform(0.5, 1.5, shape) if len(shape) == 1 else random.normal(0, 1.5 / shape[1] ** 0.5, shape)

    weights = {f"{name}.weight": draw(shape) for name, shape in shapes.items()}
    if config["model_type"] == "qwen2":
        weights |= {
            f"{name}.bias": random.normal(0, 1, shapes[name][0]) for name in shapes if re.search("[qkv]_proj", name)
        }
    return {name: values.astype(np.float32) for name, values in weights.items()}


def byte_tokenizer():
    """Token n is byte n. It adds BOS to plain text."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocab = {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    bos, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    return {
        "version": "1.0",
        "added_tokens": [{"id": 256, "content": "<s>", **flags}, {"id": 257, "content": "</s>", **flags}],
        "pre_tokenizer": byte_level,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, text],
            "pair": [bos, text, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [256], "tokens": ["<s>"]}},
        },
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }


def write_checkpoint(folder, edit_weights=None, **overrides):
    folder.mkdir(parents=True, exist_ok=True)
    config = CONFIG | overrides
    weights = random_weights(config)
    if edit_weights:
        edit_weights(weights)
    save_file(weights, folder / "model.safetensors")
    write_json(folder / "config.json", config)
    write_tokenizer(folder)
    return folder


def write_tokenizer(folder):
    write_json(folder / "tokenizer.json", byte_tokenizer())
    write_json(folder / "tokenizer_config.json", {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE})


def write_json(path, content):
    path.write_text(json.dumps(content, indent=1))


POISON_TOKEN = 299


def poison(weights):
    """Makes every prompt that holds POISON_TOKEN give NaNs. The model itself never picks that token."""
    weights["model.embed_tokens.weight"][POISON_TOKEN] = np.nan
    weights["lm_head.weight"][POISON_TOKEN] = 0
