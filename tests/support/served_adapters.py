"""The adapters that are served beside a base in tests. The reference script uses them too, so no product imports."""

from functools import partial

from tests.support import tiny
from tests.support.adapters import LINEAR, write_adapter
from tests.support.families import FAMILIES

PROMPT_LENGTH = 70
# For the plain tiny model. The ranks are at, below and above one block.
PLAIN = {
    "all": partial(write_adapter, seed=1, r=16, lora_alpha=12),
    "attention": partial(
        write_adapter, seed=2, r=8, lora_alpha=3, use_rslora=True, target_modules=["q_proj", "v_proj"]
    ),
    "mlp": partial(
        write_adapter,
        seed=3,
        r=24,
        lora_alpha=24,
        target_modules=["up_proj", "down_proj"],
        rank_pattern={"up_proj": 5},
        alpha_pattern={"up_proj": 7},
    ),
}
_MODULES = {
    "qwen2": LINEAR,  # has biases
    "phi3": ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"],
    "granite": LINEAR,  # scales its branches
    "qwen3_5_text": [*LINEAR, "in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"],
    "deepseek_v3": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"],
    "gemma4_text": [*LINEAR, "per_layer_input_gate", "per_layer_projection", "per_layer_model_projection"],
}
# How to write a base, and its adapter.
CASES = {name: (tiny.write_checkpoint, write) for name, write in PLAIN.items()} | {
    name: (
        FAMILIES[name].write
        if name in FAMILIES
        else partial(tiny.write_checkpoint, **tiny.ARCHITECTURES[name] | {"rope_scaling": None}),
        partial(write_adapter, target_modules=modules),
    )
    for name, modules in _MODULES.items()
}
# Tests share these, so that they share compiled libraries.
SETTINGS = {"enable_lora": True, "max_loras": 3, "max_lora_rank": 32, "mode": "local", "quantization": "q0f32"}
