"""A tiny checkpoint of one family of models, with seeded random weights."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from safetensors.numpy import save_file

from tests.support import tiny

LAYOUTS = ("one shard", "2x2", "three ranks", "cudasim")
TOKENS = {"vocab_size": 300, "bos_token_id": 256, "eos_token_id": 257, "pad_token_id": 0}


@dataclass(frozen=True)
class Family:
    config: dict  # the whole of config.json
    shapes: dict  # of every tensor, by its name in the published checkpoints
    layouts: tuple = LAYOUTS[:1]  # that CI runs. With SHARDSERVE_LARGE_TESTS, all of them run.
    edit_weights: Callable | None = None
    prompt_length: int = 333

    def write(self, folder, **overrides):
        random = np.random.RandomState(0)
        weights = {name: _draw(random, name, shape).astype(np.float32) for name, shape in self.shapes.items()}
        if self.edit_weights:
            self.edit_weights(weights)
        folder.mkdir(parents=True, exist_ok=True)
        save_file(weights, folder / "model.safetensors")
        tiny.write_json(folder / "config.json", self.config | overrides)
        tiny.write_tokenizer(folder)
        return folder


def decoder_shapes(config, layer_shapes, body="model", head="lm_head"):
    """`layer_shapes(number)` gives one layer's tensors, by their names within it."""
    vocabulary = config["vocab_size"], config["hidden_size"]
    shapes = {f"{body}.embed_tokens.weight": vocabulary, f"{body}.norm.weight": vocabulary[1:]}
    if not config.get("tie_word_embeddings"):
        shapes[f"{head}.weight"] = vocabulary
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"{body}.layers.{number}.{name}": shape for name, shape in layer_shapes(number).items()}
    return shapes


def norm_shapes(config):
    return dict.fromkeys(["input_layernorm.weight", "post_attention_layernorm.weight"], (config["hidden_size"],))


def attention_shapes(config):
    hidden = config["hidden_size"]
    size = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries, kv = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    shapes = {"q": (queries, hidden), "k": (kv, hidden), "v": (kv, hidden), "o": (hidden, queries)}
    return {f"self_attn.{name}_proj.weight": shape for name, shape in shapes.items()}


def mlp_shapes(name, hidden, width, parts=("gate_proj", "up_proj", "down_proj")):
    shapes = (width, hidden), (width, hidden), (hidden, width)
    return {f"{name}.{part}.weight": shape for part, shape in zip(parts, shapes, strict=True)}


def _draw(random, name, shape):
    """No norm, bias or sink is neutral, so that leaving one out shows."""
    if name.endswith(("bias", "sinks")):
        return random.normal(0, 0.5, shape)
    return random.uniform(0.5, 1.5, shape) if len(shape) == 1 else random.normal(0, 1.5 / shape[-1] ** 0.5, shape)
