"""Tiny quantized checkpoints. The tensors that a tool wrote are kept in tests/reference/quantized."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.support import tiny
from tests.support.families import FAMILIES

KEPT = Path(__file__).parents[1] / "reference" / "quantized"
# Two ranks cut a group of 64 of the MLP in half.
CONFIG = tiny.CONFIG | {
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "tie_word_embeddings": True,
}
PROMPT_LENGTH = 40


def digest(matrices):
    """Of float32 values, by name. Adding zero takes the sign off a zero."""
    content = b"".join((np.asarray(matrices[name], np.float32) + 0).tobytes() for name in sorted(matrices))
    return hashlib.sha256(content).hexdigest()


def cases():
    return {case["name"]: case for case in map(json.loads, (KEPT / "cases.jsonl").read_text().splitlines()[1:])}


def write_checkpoint(folder, name, quantization_config):
    if name == "mxfp4":
        return write_gpt_oss(folder)
    folder.mkdir(parents=True, exist_ok=True)
    floats = {name: values for name, values in tiny.random_weights(CONFIG).items() if "_proj" not in name}
    save_file(floats, folder / "floats.safetensors")
    (folder / "layers.safetensors").write_bytes((KEPT / f"{name}.safetensors").read_bytes())
    index = {"model.norm.weight": "floats.safetensors", "model.layers": "layers.safetensors"}
    tiny.write_json(folder / "model.safetensors.index.json", {"weight_map": index})
    tiny.write_json(folder / "config.json", CONFIG | {"quantization_config": quantization_config})
    tiny.write_tokenizer(folder)
    return folder


MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router"]}


def write_gpt_oss(folder):
    """Its quantizer needs a GPU, so the codes are random."""
    random = np.random.RandomState(0)

    def quantize(weights):
        for name in [name for name in weights if name.endswith("_proj")]:
            experts, inputs, outputs = weights.pop(name).shape
            weights[f"{name}_blocks"] = random.randint(0, 256, (experts, outputs, inputs // 32, 16), np.uint8)
            weights[f"{name}_scales"] = random.randint(120, 123, (experts, outputs, inputs // 32), np.uint8)

    return replace(FAMILIES["gpt_oss"], edit_weights=quantize).write(folder, quantization_config=MXFP4)
