"""Tiny LoRA adapters with seeded random weights, as PEFT saves them. The reference script uses them too."""

import re

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support import tiny

LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def write_adapter(folder, base, seed=0, edit_weights=None, vocab_size=None, **options):
    """For the tiny checkpoint in `base`. `options` are LoraConfig's, and `vocab_size` resizes the embeddings."""
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": str(base)}
    config |= {"r": 4, "lora_alpha": 8, "target_modules": LINEAR} | options
    random, weights = np.random.RandomState(seed), {}
    tensors = dict(sorted(load_file(base / "model.safetensors").items()))
    is_tied = HEAD not in tensors
    tensors.setdefault(HEAD, tensors[EMBEDDING])
    for name in (EMBEDDING, HEAD) if vocab_size else ():
        added = np.random.RandomState(is_tied or len(name)).normal(0, 0.2, (vocab_size, tensors[name].shape[1]))
        tensors[name] = np.concatenate([tensors[name], added])[:vocab_size]
    for name, values in tensors.items():
        module, _, kind = name.rpartition(".")
        if _is_among(module, config.get("modules_to_save") or []) or (kind == "bias" and config.get("bias") == "all"):
            layer = ".base_layer" if _is_among(module, config["target_modules"]) else ""
            weights[f"{module}{layer}.{kind}"] = values + random.normal(0, 0.1, values.shape)
            if vocab_size:
                weights |= {
                    f"{module}.original_module.weight": values,
                    f"{module}.modules_to_save.weight": weights[name],
                }
        elif kind == "weight" and _is_among(module, config["target_modules"]):
            ranks = [rank for key, rank in config.get("rank_pattern", {}).items() if _is_among(module, [key])]
            rank, (outputs, inputs) = (*ranks, config["r"])[0], values.shape
            a, b = random.normal(0, inputs**-0.5, (rank, inputs)), random.normal(0, 0.1, (outputs, rank))
            factors = {"embedding_A": b.T, "embedding_B": a.T} if name == EMBEDDING else {"A.weight": a, "B.weight": b}
            weights |= {f"{module}.lora_{part}": factor for part, factor in factors.items()}
            if name in (EMBEDDING, HEAD):
                weights[f"{module}.base_layer.weight"] = values
        elif vocab_size and name in (EMBEDDING, HEAD):
            weights[name] = values
    weights = {f"base_model.model.{name}": np.ascontiguousarray(each, np.float32) for name, each in weights.items()}
    if edit_weights:
        edit_weights(weights)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "adapter_model.safetensors")
    tiny.write_json(folder / "adapter_config.json", config)
    return folder


def _is_among(module, patterns):
    return any(re.fullmatch(rf"(.*\.)?({pattern})", module) for pattern in patterns)
