"""Tiny GGUF files. Those that llama.cpp's converter wrote are kept in tests/reference/gguf."""

from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np

from tests.support import tiny
from tests.support.family import TOKENS, Family, attention_shapes, decoder_shapes, mlp_shapes, norm_shapes

KEPT = Path(__file__).parents[1] / "reference" / "gguf"
HIDDEN, WIDTH, EXPERTS = 64, 32, 2
_BASE = TOKENS | {
    "vocab_size": 260,
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 50000.0,
    "tie_word_embeddings": True,
}


def _source(class_name, model_type, shapes, **fields):
    config = _BASE | {"architectures": [f"{class_name}ForCausalLM"], "model_type": model_type} | fields
    attention = {
        name: shape for name, shape in attention_shapes(config).items() if model_type != "phi3" or "o_" in name
    }
    return Family(config, decoder_shapes(config, lambda _: norm_shapes(config) | attention | shapes))


def _experts(name, **options):
    each = (mlp_shapes(f"{name}.experts.{n}", HIDDEN, WIDTH, **options) for n in range(EXPERTS))
    return {f"{name}.gate.weight": (EXPERTS, HIDDEN)} | {name: shape for one in each for name, shape in one.items()}


_MLP = mlp_shapes("mlp", HIDDEN, WIDTH)
_HEAD_NORMS = {"self_attn.q_norm.weight": (32,), "self_attn.k_norm.weight": (32,)}
_BIASES = {"self_attn.q_proj.bias": (64,), "self_attn.k_proj.bias": (32,), "self_attn.v_proj.bias": (32,)}
_ALL_BIASES = _BIASES | {"self_attn.o_proj.bias": (HIDDEN,)}
_ROUTING = {"num_local_experts": EXPERTS, "num_experts_per_tok": 2}
_GRANITE = {"embedding_multiplier": 12, "attention_multiplier": 0.125, "residual_multiplier": 0.22, "logits_scaling": 8}
_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 128}
_LONG_ROPE = {"type": "longrope", "short_factor": [1 + n / 16 for n in range(16)], "long_factor": [*range(1, 17)]}
# The Transformers checkpoints that the kept files were converted from.
SOURCES = {
    "llama": _source(
        *("Llama", "llama", _MLP | _ALL_BIASES),
        attention_bias=True,
        tie_word_embeddings=False,
        rope_scaling={"rope_type": "llama3", **tiny.LLAMA3_ROPE},
    ),
    "mixtral": _source("Mixtral", "mixtral", _experts("block_sparse_moe", parts=("w1", "w3", "w2")), **_ROUTING),
    "qwen2": _source("Qwen2", "qwen2", _MLP | _BIASES, rope_scaling=_YARN),
    "qwen3": _source("Qwen3", "qwen3", _MLP | _HEAD_NORMS, head_dim=32),
    "qwen3moe": _source(
        *("Qwen3Moe", "qwen3_moe", _experts("mlp") | _HEAD_NORMS),
        **_ROUTING | {"intermediate_size": 96, "moe_intermediate_size": WIDTH, "norm_topk_prob": True},
    ),
    "phi3": _source(
        "Phi3",
        "phi3",
        {"self_attn.qkv_proj.weight": (128, 64), "mlp.gate_up_proj.weight": (64, 64), "mlp.down_proj.weight": (64, 32)},
        rope_scaling=_LONG_ROPE,
        original_max_position_embeddings=256,
    ),
    "gemma3": _source(
        "Gemma3",
        "gemma3_text",
        _MLP | _HEAD_NORMS | {f"{when}_feedforward_layernorm.weight": (HIDDEN,) for when in ("pre", "post")},
        **{"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 40, "rope_local_base_freq": 1000.0},
        rope_scaling={"rope_type": "linear", "factor": 8.0},
        vocab_size=258,  # the converter drops the rows that have no token
    ),
    "granite": _source("Granite", "granite", _MLP, **_GRANITE),
    "granitemoe": _source(
        "GraniteMoe",
        "granitemoe",
        {
            "block_sparse_moe.router.layer.weight": (EXPERTS, HIDDEN),
            "block_sparse_moe.input_linear.weight": (EXPERTS, 2 * WIDTH, HIDDEN),
            "block_sparse_moe.output_linear.weight": (EXPERTS, HIDDEN, WIDTH),
        },
        **_GRANITE | _ROUTING,
    ),
    "smollm3": _source("SmolLM3", "smollm3", _MLP),
    "gpt-oss": _source(
        "GptOss",
        "gpt_oss",
        _ALL_BIASES
        | {
            "self_attn.sinks": (2,),
            "mlp.router.weight": (EXPERTS, HIDDEN),
            "mlp.router.bias": (EXPERTS,),
            "mlp.experts.gate_up_proj": (EXPERTS, HIDDEN, 2 * WIDTH),
            "mlp.experts.gate_up_proj_bias": (EXPERTS, 2 * WIDTH),
            "mlp.experts.down_proj": (EXPERTS, WIDTH, HIDDEN),
            "mlp.experts.down_proj_bias": (EXPERTS, HIDDEN),
        },
        **_ROUTING | {"head_dim": 32, "sliding_window": 40, "rope_scaling": _YARN | {"truncate": False}},
    ),
}


def write_source(folder, name):
    """Its weights are ones that float16 holds."""

    def round_all(weights):
        weights |= {name: values.astype(np.float16).astype(np.float32) for name, values in weights.items()}

    return replace(SOURCES[name], edit_weights=round_all).write(folder)


def rewrite(source, path, metadata=(), edit_tensors=None, **options):
    """Copies a file with changes. A value of None drops its key, and a tensor is (its bytes or floats, its type)."""
    original = gguf.GGUFReader(source)
    values = {name: field.contents() for name, field in original.fields.items()} | dict(metadata)
    writer = gguf.GGUFWriter(path, values.pop("general.architecture"), **options)
    for name, value in values.items():
        if value is not None and not name.startswith("GGUF."):
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    tensors = {each.name: (np.array(each.data), each.tensor_type) for each in original.tensors}
    if edit_tensors:
        edit_tensors(tensors)
    for name, (content, kind) in tensors.items():
        writer.add_tensor(name, content, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


# Between them, the matrices of this file have every type of code that the kernels read.
_MIXED = {
    **{"token_embd": "Q5_1", "output": "Q8_0", "blk.0.attn_output": "Q4_0", "blk.0.ffn_down": "MXFP4"},
    **{"blk.0.attn_q": "Q4_0", "blk.0.attn_k": "Q5_0", "blk.0.attn_v": "MXFP4"},
    **{"blk.0.ffn_gate": "Q4_1", "blk.0.ffn_up": "Q4_0"},
}


def write_mixed(path, as_floats=False):
    """The kept Llama, with an MLP that two ranks can split, quantized by the gguf package and maybe widened again."""

    def quantize(tensors):
        for module, name in _MIXED.items():
            kind, values = gguf.GGMLQuantizationType[name], tensors[f"{module}.weight"][0].astype(np.float32)
            if "ffn" in module:
                values = np.concatenate([values, values[::-1, ::-1]], axis=int("down" in module))
            blocks = gguf.quantize(values, kind)
            tensors[f"{module}.weight"] = (gguf.dequantize(blocks, kind), None) if as_floats else (blocks, kind)

    return rewrite(KEPT / "llama.gguf", path, {"llama.feed_forward_length": 2 * WIDTH}, quantize)
