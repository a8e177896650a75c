"""Tiny MLC-LLM folders, in the container that TVM's own writer makes."""

import contextlib
import io

import ml_dtypes
import numpy as np
from tvm.contrib import tvmjs

from tests.support import tiny

DTYPES = {"q0f16": np.float16, "q0bf16": ml_dtypes.bfloat16, "q0f32": np.float32}
DTYPES |= {"q4f16_1": np.float16, "q4f32_1": np.float32}
SHARED = """vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim
    rms_norm_eps tie_word_embeddings"""
CONVERSATION = {"roles": {"user": "user", "assistant": "assistant"}, "seps": ["\n"], "stop_token_ids": [257]}


def fuse(weights, attention):
    fused = dict(weights)
    for name in weights:
        for parts, whole in ((("q_proj", "k_proj", "v_proj"), attention), (("gate_proj", "up_proj"), "gate_up_proj")):
            if parts[0] in name:
                pieces = [fused.pop(name.replace(parts[0], part)) for part in parts]
                fused[name.replace(parts[0], whole)] = np.concatenate(pieces)
    return fused


def four_bits(matrix):
    """Codes [outputs, groups, 32] and scales."""
    groups = matrix.reshape(len(matrix), -1, 32)
    scales = np.abs(groups).max(axis=-1) / 7
    return np.clip(np.rint(groups / scales[..., None] + 7), 0, 14).astype(np.uint32), scales


def as_read_back(weights, quantization):
    """The float32 values that a folder of these weights stands for."""

    def on_disk(values):
        return values.astype(ml_dtypes.bfloat16 if values.dtype == np.float32 else values.dtype).astype(np.float32)

    def restored(values):
        if values.ndim == 1 or quantization.startswith("q0"):
            return on_disk(values)
        codes, scales = four_bits(values)
        return ((codes.astype(np.float32) - 7) * on_disk(scales)[..., None]).reshape(values.shape)

    return {name: restored(values.astype(DTYPES[quantization])) for name, values in weights.items()}


def write_folder(folder, quantization, weights=None, model_type="llama", dimensions=None, **top_level):
    tensors = {}
    attention = "c_attn" if model_type.startswith("qwen") else "qkv_proj"
    for name, values in fuse(weights or tiny.random_weights(tiny.CONFIG), attention).items():
        values = values.astype(DTYPES[quantization])
        if values.ndim == 1 or quantization.startswith("q0"):
            tensors[name] = values
        else:
            codes, tensors[name.replace(".weight", ".q_scale")] = four_bits(values)
            shifted = codes.reshape(len(values), -1, 8) << np.arange(0, 32, 4, dtype=np.uint32)
            tensors[name.replace(".weight", ".q_weight")] = shifted.sum(axis=-1, dtype=np.uint32)
    with contextlib.redirect_stdout(io.StringIO()):
        tvmjs.dump_tensor_cache(tensors, str(folder), "f32-to-bf16", shard_cap_mb=0.1, show_progress=False)

    limits = {"context_window_size": 2048, "prefill_chunk_size": 2048, "tensor_parallel_shards": 1}
    theta = {"rope_theta" if model_type.startswith("qwen") else "position_embedding_base": 10000}
    model = {name: tiny.CONFIG[name] for name in SHARED.split()} | limits | theta | {"rope_scaling": None}
    config = {"version": "0.1.0", "model_type": model_type, "quantization": quantization, "vocab_size": 300}
    config |= {"model_config": model | (dimensions or {}), "conv_template": CONVERSATION}
    config |= {"sliding_window_size": -1, "attention_sink_size": -1}
    tiny.write_json(folder / "mlc-chat-config.json", config | limits | top_level)
    tiny.write_json(folder / "tokenizer.json", tiny.byte_tokenizer())
    return folder
