"""Compiles the kernels of full-sized models for each generation of GPU, as a server would."""

import re
from itertools import product

import pytest

from engine_worker.compiler import cubins
from engine_worker.compiler.cubins import compile_to_cubin
from engine_worker.compiler.graph import export_model
from engine_worker.compiler.passes import compile_module
from engine_worker.compiler.targets import target_named
from engine_worker.models.architectures.deepseek_v3 import DeepseekV3
from engine_worker.models.architectures.gemma3 import Gemma3Text
from engine_worker.models.architectures.gpt_oss import GptOss
from engine_worker.models.architectures.llama import Llama
from engine_worker.models.vision.config import VisionConfig
from engine_worker.quantization.code_types import E2M1, INT4_OFFSET, INT5, INT5_OFFSET
from engine_worker.quantization.formats import WEIGHT_TYPES
from tests.cudasim.native import CHIPS
from tests.support import engines, real_shapes, tiny_vision
from tests.support.sizes import cases

pytestmark = pytest.mark.nvcc

# Every layer calls the same kernels, so two are as good as all.
LLAMA_3_8B = Llama(
    model_type="llama",
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=2,
    num_attention_heads=32,
    num_key_value_heads=8,
)
GEMMA_3_12B = Gemma3Text(
    model_type="gemma3_text",
    hidden_size=3840,
    intermediate_size=15360,
    num_hidden_layers=2,
    num_attention_heads=16,
    num_key_value_heads=8,
    head_dim=256,
    sliding_window_pattern=2,
)
LLAVA_WITH_SIGLIP_400M = VisionConfig(
    family="llava",
    vision_config={
        "model_type": "siglip_vision_model",
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 1,
        "num_attention_heads": 16,
        "image_size": 384,
        "patch_size": 14,
        "hidden_act": "gelu_pytorch_tanh",
        "layer_norm_eps": 1e-6,
    },
    image_token_id=0,
    rescale_factor=1,
    **tiny_vision.COLOURS,
)

MODELS = {
    "llama": LLAMA_3_8B,
    "llava": LLAMA_3_8B.model_copy(update={"vision": LLAVA_WITH_SIGLIP_400M}),
    "gemma3": GEMMA_3_12B,
    "deepseek": DeepseekV3(**real_shapes.DEEPSEEK_V3 | {"num_hidden_layers": 2, "first_k_dense_replace": 1}),
    "gpt-oss": GptOss(**real_shapes.GPT_OSS_120B | {"num_hidden_layers": 2}),
    "gguf": LLAMA_3_8B.model_copy(
        update={"stored_types": ((".*[qkv]_proj", INT5), (".*o_proj", INT5_OFFSET), (".*", INT4_OFFSET))}
    ),
    "mxfp4": GptOss(**real_shapes.GPT_OSS_120B | {"num_hidden_layers": 2, "stored_types": ((".*experts", E2M1),)}),
}
IN_CI = [(90, "q0bf16", "llama")]
EVERY = dict.fromkeys(
    [
        *IN_CI,
        (75, "q4", "llama"),
        (89, "q8", "gemma3"),
        (100, "q0f16", "llava"),
        *product([90], ["q0bf16", "q4"], ["deepseek", "gpt-oss"]),
        *product([80, 90], ["stored"], ["gguf", "mxfp4"]),
        *product([80, 89, 90, 100, 120], WEIGHT_TYPES, ["llama"]),
    ]
)
# NVRTC 13.5 takes only one option of ptxas in each.
NO_SPILLS = [
    f"--ptxas-options=--{each}" for each in ("warn-on-spills", "warn-on-local-memory-usage", "warning-as-error")
]


@pytest.mark.parametrize(("capability", "quantization", "name"), cases(EVERY, *IN_CI))
def test_every_kernel_fits_in_registers_and_shared_memory(capability, quantization, name, monkeypatch):
    target = target_named(f"sm_{capability}")
    model, _ = engines.shards(MODELS[name], 1, 2, quantization, target.name)
    module = export_model(target, model)
    words = [int(n) for n in re.findall(r"alloc_\w+\(\(T.int64\((\d+)\),\).*shared.dyn", module.script())]
    assert bool(words) == target.has_tensor_cores and 4 * max(words, default=0) <= 1024 * CHIPS[capability][0]

    def compile_strictly(source, arch):
        made.append(compile_to_cubin(source, arch, *NO_SPILLS))
        return made[-1]

    made = []
    monkeypatch.setattr(cubins, "compile_to_cubin", compile_strictly)
    with cubins.cuda_as_cubins():
        compile_module(module, target)
    assert [cubin[:4] for cubin in made] == [b"\x7fELF"]


def test_a_spill_is_noticed():
    source = """extern "C" __global__ void __launch_bounds__(1024, 2) spills(volatile float* x) {
      float kept[99];
      _Pragma("unroll") for (int n = 0; n < 99; n++) kept[n] = x[n];
      _Pragma("unroll") for (int n = 0; n < 99; n++) x[n] = kept[98 - n];
    }"""
    with pytest.raises(RuntimeError, match="Registers are spilled"):
        compile_to_cubin(source, "sm_90", *NO_SPILLS)
