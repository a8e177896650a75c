"""Gives a GGUF file's tensors the names that Transformers has for them."""

import re

from engine_worker.checkpoints.gguf.blocks import TYPES
from engine_worker.checkpoints.gguf.header import Header, Tensor

ANY_EXPERT = "*"  # stands for the number in the name of a stack of experts
ROPE_TABLES = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_OUTSIDE_LAYERS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_LAYERS = {
    "attn_norm": "input_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")},
    **{f"attn_{part}": f"self_attn.{part}" for part in ("q_norm", "k_norm", "sinks")},
    "attn_output": "self_attn.o_proj",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_exps": f"mlp.experts.{ANY_EXPERT}.{part}_proj" for part in ("gate", "up", "down")},
}
_BY_ARCHITECTURE = {
    "gemma3": {"ffn_norm": "pre_feedforward_layernorm"},
    "gpt-oss": {"ffn_gate_inp": "mlp.router"},
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
}
_TURN_NEIGHBOURS = ("llama", "granite", "granitemoe", "smollm3")


def renamed_tensors(header: Header, head_size: int) -> dict[str, Tensor]:
    architecture = header["general.architecture"]
    in_layers = _IN_LAYERS | _BY_ARCHITECTURE.get(architecture, {})
    renamed = {}
    for name, tensor in header.tensors.items():
        if name in ROPE_TABLES:
            continue
        match = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name)
        layer, part, kind = match.groups() if match else (None, "", "")
        if (module := (in_layers if layer else _OUTSIDE_LAYERS).get(part)) is None:
            raise header.unsupported(f"the tensor {name}")
        if tensor.type not in TYPES:
            raise header.unsupported(f"{name} as {tensor.type}", f"use a file whose types are among {', '.join(TYPES)}")
        changes = {
            "head_size": head_size if architecture in _TURN_NEIGHBOURS and part in ("attn_q", "attn_k") else None,
            "added": float(architecture == "gemma3" and part.endswith("norm")),
        }
        usual = f"model.layers.{layer}.{module}" if layer else module
        renamed[usual if part == "attn_sinks" else f"{usual}.{kind}"] = tensor.model_copy(update=changes)
    return renamed
