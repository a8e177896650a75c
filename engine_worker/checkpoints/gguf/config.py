"""A GGUF file's metadata as a `config.json`. What the file leaves out has the value that llama.cpp gives it."""

import re
from collections import defaultdict
from typing import Literal

import numpy as np

from engine_worker.checkpoints.gguf.blocks import TYPES, read_rows
from engine_worker.checkpoints.gguf.header import ORIGINAL, Header, Tensor
from engine_worker.checkpoints.gguf.tensors import ANY_EXPERT, ROPE_TABLES
from engine_worker.checkpoints.quantized.scheme import QuantizationConfig
from engine_worker.models.architectures.config_fields import Fields
from engine_worker.quantization.quantize import as_floats
from engine_worker.quantization.stored_types import StoredTypes

MODEL_TYPES = {name: name for name in ("llama", "qwen2", "qwen3", "phi3", "granite", "granitemoe", "smollm3")} | {
    "qwen3moe": "qwen3_moe",
    "gemma3": "gemma3_text",
    "gpt-oss": "gpt_oss",
}
_REQUIRED = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
_OPTIONAL = {
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "sliding_window": "attention.sliding_window",
    "rope_local_base_freq": "rope.freq_base_swa",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
}
_ROPE_SCALING = {
    "factor": "factor",
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}
GEMMA_27B_LAYERS = 62


class GgufTypes(QuantizationConfig):
    modules: dict[Literal[*TYPES], tuple[str, ...]]  # type: ignore[valid-type]

    @property
    def stored_types(self) -> StoredTypes:
        def pattern(name: str) -> str:
            return re.escape(name).replace(re.escape(ANY_EXPERT), r"\d+") + "$"

        return tuple(("|".join(map(pattern, names)), TYPES[kind].held_as) for kind, names in self.modules.items())


def model_fields(header: Header) -> Fields:
    if (kind := header.metadata.get("general.type", "model")) != "model":
        raise header.unsupported(f"the general.type {kind!r}", "name a file that holds a whole model")
    if (architecture := header["general.architecture"]) not in MODEL_TYPES:
        remedy = f"{ORIGINAL}; a GGUF file may be of {', '.join(MODEL_TYPES)}"
        raise header.unsupported(f"the architecture {architecture!r}", remedy)
    own, tensors = header.under(f"{architecture}."), header.tensors
    if "pooling_type" in own or own.get("attention.causal") is False:
        raise header.unsupported("a model for embeddings or ranking", "use a causal language model")
    if "token_embd.weight" not in tensors:
        raise header.unsupported("no token_embd.weight, and so no model", "name a file that holds a whole model")
    fields = {name: header[f"{architecture}.{key}"] for name, key in _REQUIRED.items()}
    if varying := [_REQUIRED[name] for name, value in fields.items() if isinstance(value, list)]:
        raise header.unsupported(f"a {varying[0]} for each layer")
    fields |= {name: own[key] for name, key in _OPTIONAL.items() if own.get(key)}
    usual_head_size = fields["hidden_size"] // max(1, fields["num_attention_heads"])
    head_size = fields.setdefault("head_dim", usual_head_size)
    types = {each.type for each in tensors.values()}
    fields |= {
        "model_type": "mixtral" if architecture == "llama" and "num_experts" in fields else MODEL_TYPES[architecture],
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "num_key_value_heads": fields.get("num_key_value_heads", fields["num_attention_heads"]),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "dtype": "bfloat16" if "BF16" in types else "float16" if "F16" in types else "float32",
        "rope_parameters": _rope(header, own, head_size),
    }
    if isinstance(slides := own.get("attention.sliding_window_pattern"), list):
        fields["layer_types"] = ["sliding_attention" if each else "full_attention" for each in slides]
    elif slides:
        fields["sliding_window_pattern"] = slides
    if architecture == "gemma3":
        is_27b = fields["num_hidden_layers"] == GEMMA_27B_LAYERS
        fields["query_pre_attn_scalar"] = usual_head_size if is_27b else head_size
        if "sliding_window" not in fields:
            fields["sliding_window_pattern"] = 1
    if architecture == "qwen3moe":
        fields["norm_topk_prob"] = True
    if architecture == "gpt-oss":
        fields["rope_parameters"].setdefault("truncate", False)
    if architecture.startswith("granite"):
        fields.setdefault("attention_multiplier", head_size**-0.5)
        if own.get("rope.scaling.finetuned") is False:
            raise header.unsupported("a Granite without RoPE")
    return fields


def quantization_fields(tensors: dict[str, Tensor]) -> Fields:
    modules = defaultdict(list)
    for name, tensor in tensors.items():
        if TYPES[tensor.type].held_as:
            modules[tensor.type].append(name.removesuffix(".weight"))
    return {"quantization_config": {"quant_method": "gguf", "modules": modules}} if modules else {}


def _rope(header: Header, own: Fields, head_size: int) -> Fields:
    def table(name: str) -> list[float]:
        tensor = header.tensors[name]
        return as_floats(read_rows(tensor, np.array([0]), slice(0, tensor.shape[0])))[0].tolist()

    rope = {name: own[f"rope.scaling.{key}"] for name, key in _ROPE_SCALING.items() if f"rope.scaling.{key}" in own}
    kind = own.get("rope.scaling.type", "linear" if rope.get("factor") else "none")
    rope = {} if kind == "none" else rope | {"rope_type": kind}
    plain, long, short = (table(name) if name in header.tensors else None for name in ROPE_TABLES)
    if (plain and rope) or (long and kind not in ("none", "longrope")):
        raise header.unsupported(f"both a table of RoPE's factors and {kind} scaling")
    if plain or long:  # Llama 3's scaling is stored as one such table
        factors = {"long_factor": long or plain, "short_factor": short or plain}
        rope = factors | {"rope_type": "longrope", "attention_factor": own.get("rope.scaling.attn_factor", 1.0)}
    rotated = own.get("rope.dimension_count", head_size)
    if rotated != head_size and header["general.architecture"] != "phi3":
        raise header.unsupported(f"RoPE on {rotated} of a head's {head_size} dimensions")
    return rope | {"rope_theta": own.get("rope.freq_base", 10000.0), "partial_rotary_factor": rotated / head_size}
