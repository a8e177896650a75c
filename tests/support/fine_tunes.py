"""Folders as fine-tuning leaves them. The reference script uses them too, so no product imports."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support import tiny
from tests.support.adapters import EMBEDDING, HEAD, LINEAR, write_adapter

TIED = {"tie_word_embeddings": True}
PROMPT = [*tiny.random_tokens(40), 299, 290, 7]  # it has tokens that a resized vocabulary adds


def train_the_head(weights):
    weights[HEAD] = weights[EMBEDDING] + np.random.RandomState(1).normal(0, 0.1, (300, 96)).astype(np.float32)


def keep_only_the_head(weights):
    weights[HEAD] = weights.pop(EMBEDDING)


def drop_the_prefix(weights):
    for name in list(weights):
        weights[name.removeprefix("model.")] = weights.pop(name)


def with_a_wrong_index(folder):
    """It names the right files, with the wrong tensors in each."""
    weights = load_file(path := tiny.write_checkpoint(folder) / "model.safetensors")
    path.unlink()
    for part in range(2):
        save_file(dict(sorted(weights.items())[part::2]), folder / f"model-{part}.safetensors")
    weight_map = {name: f"model-{1 - number % 2}.safetensors" for number, name in enumerate(sorted(weights)[:-3])}
    tiny.write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})
    return folder


def adapter(base=None, **options):
    return lambda folder: write_adapter(
        folder / "lora", tiny.write_checkpoint(folder / "base", **base or {}), **options
    )


def beside_its_base(folder):
    return write_adapter(folder, tiny.write_checkpoint(folder), base_model_name_or_path="/trainer/base")


PATTERNS = {"rank_pattern": {"q_proj": 2, r"layers\.1\.mlp\..*": 6}, "alpha_pattern": {"layers.2.self_attn.v_proj": 24}}
# Each writes into a folder, and gives the model's path.
FINE_TUNES = {
    "trained head": lambda folder: tiny.write_checkpoint(folder, train_the_head, **TIED),
    "only the head": lambda folder: tiny.write_checkpoint(folder, keep_only_the_head, **TIED),
    "no prefix": lambda folder: tiny.write_checkpoint(folder, drop_the_prefix, **TIED),
    "wrong index": with_a_wrong_index,
    "adapter beside its base": beside_its_base,
    "adapter": adapter(),
    "rsLoRA with patterns": adapter(use_rslora=True, lora_alpha=3, **PATTERNS),
    "fused matrices": adapter(tiny.ARCHITECTURES["phi3"], target_modules=["qkv_proj", "gate_up_proj"]),
    "trained biases": adapter(tiny.ARCHITECTURES["qwen2"], bias="all"),
    "saved modules": adapter(modules_to_save=["embed_tokens", "lm_head", "input_layernorm"]),
    "adapted embeddings": adapter(target_modules=["embed_tokens", "lm_head", *LINEAR]),
    "tied, adapted embedding": adapter(TIED, target_modules=["embed_tokens"]),
    "tied, adapted head": adapter(TIED, target_modules=["lm_head"]),
    "tied, saved embedding": adapter(TIED, modules_to_save=["embed_tokens"]),
    "tied, saved head": adapter(TIED, modules_to_save=["lm_head"]),
    "resized": adapter({"vocab_size": 280}, vocab_size=300),
    "resized and saved": adapter({"vocab_size": 280}, vocab_size=300, modules_to_save=["embed_tokens", "lm_head"]),
    "tied, resized": adapter(TIED | {"vocab_size": 280}, vocab_size=300),
}


def _added(content, special):
    return {"content": content, "special": special, "normalized": False, "lstrip": False, "rstrip": False}


def _template(name):
    return f"{name} {{{{ eos_token }}}}"


TEXT = "a<|im_end|> <tool> <pad>!</s>"
# The files that each has beside the byte tokenizer, where tokenizer_config.json adds to the tiny one.
TOKENIZERS = {
    "listed in the config": {
        "tokenizer_config.json": {
            "added_tokens_decoder": {"259": _added("<|im_end|>", True), "258": _added("<tool>", False)}
        }
    },
    "changed in the config": {
        "tokenizer_config.json": {"added_tokens_decoder": {"257": _added("</s>", False)}, "eos_token": "<s>"}
    },
    "only named": {
        "tokenizer_config.json": {"eos_token": "<|im_end|>", "pad_token": "!", "additional_special_tokens": ["<tool>"]}
    },
    "older files": {
        "added_tokens.json": {"<tool>": 258, "<|im_end|>": 259},
        "special_tokens_map.json": {"eos_token": {"content": "<|im_end|>"}, "pad_token": "<pad>"},
        "chat_template.jinja": _template("file"),
    },
    "outdated older files": {
        "tokenizer_config.json": {"added_tokens_decoder": {}},
        "added_tokens.json": {"<tool>": 258},
        "special_tokens_map.json": {"eos_token": "<|im_end|>"},
        "chat_template.jinja": _template("file"),
    },
    "a template for tools": {
        "chat_template.jinja": _template("plain"),
        "additional_chat_templates/tool_use.jinja": _template("tools"),
    },
    "only named templates": {
        "additional_chat_templates/default.jinja": _template("plain"),
        "additional_chat_templates/tool_use.jinja": _template("tools"),
    },
}
MESSAGES = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def write_tokenizer(folder, name):
    tiny.write_tokenizer(folder)
    for file, content in TOKENIZERS[name].items():
        (path := folder / file).parent.mkdir(exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
        else:
            tiny.write_json(path, (json.loads(path.read_text()) if path.exists() else {}) | content)
    return folder
