import re
import shutil
import subprocess
from pathlib import Path

import pytest

from benchmarks.decode_bandwidth import measure
from engine_worker.compiler.graph import export_model
from engine_worker.compiler.passes import compile_module
from engine_worker.compiler.targets import target_named
from engine_worker.config import EngineConfig
from engine_worker.devices.selection import open_device
from engine_worker.errors import LoadError
from engine_worker.models.architectures.gemma3 import Gemma3Text
from engine_worker.models.architectures.llama import Llama
from engine_worker.models.vision.config import VisionConfig
from engine_worker.quantization.formats import WEIGHT_TYPES
from tests.support import engines, gpu_checks, reference, tiny_vision

GPUS = len(list(Path("/dev").glob("nvidia[0-9]*")))
# Every layer calls the same kernels, so two are as good as 32.
LLAMA_3_8B = Llama(
    model_type="llama",
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=2,
    num_attention_heads=32,
    num_key_value_heads=8,
)

GEMMA_3_27B = Gemma3Text(
    model_type="gemma3_text",
    hidden_size=5376,
    intermediate_size=21504,
    num_hidden_layers=2,
    num_attention_heads=32,
    num_key_value_heads=16,
    head_dim=128,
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


def cuda_source(quantization, folder):
    model = GEMMA_3_27B if quantization == "q0bf16" else LLAMA_3_8B
    if quantization == "q0f16":
        model = model.model_copy(update={"vision": LLAVA_WITH_SIGLIP_400M})
    target = target_named("sm_80")
    module = export_model(target, engines.shards(model, 1, 2, quantization, "sm_80")[0])
    executable = compile_module(module, target)
    executable.export_library(str(folder / "library.so"))
    return executable.mod.imports[0].imports[0].inspect_source("cuda")


@pytest.mark.nvcc
@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
@pytest.mark.parametrize("quantization", WEIGHT_TYPES)
def test_every_kernel_compiles_for_ampere_and_hopper(quantization, tmp_path):
    (tmp_path / "kernels.cu").write_text(cuda_source(quantization, tmp_path))
    targets = [f"--generate-code=arch=compute_{arch},code=sm_{arch}" for arch in (80, 90)]
    command = ["nvcc", "--fatbin", "--keep", "--threads=2", "--resource-usage", *targets, "kernels.cu"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert max(map(int, re.findall(r"(\d+) bytes smem", result.stderr))) <= 48 * 1024
    assert set(re.findall(r"(\d+) bytes spill", result.stderr)) == {"0"}
    for arch in (80, 90):
        entries = (tmp_path / f"kernels.compute_{arch}.ptx").read_text().split(".entry ")[1:]
        uses_tensor_cores = {"mma.sync" in entry for entry in entries if entry.startswith("matmul")}
        assert uses_tensor_cores == {quantization != "q0f32"}


def cuda(config):
    return open_device("cuda", config, threads=1)


@pytest.mark.skipif(GPUS > 0, reason="this machine has a GPU")
def test_without_cuda_there_is_a_plain_message_and_no_fallback():
    with pytest.raises(LoadError, match=r"(CUDA support is missing|no NVIDIA driver).*set the device to cpu"):
        cuda(EngineConfig(model="unused"))


@pytest.mark.gpu
@pytest.mark.skipif(GPUS == 0, reason="this machine has no NVIDIA GPU")
class TestOnAGpu:
    @pytest.mark.parametrize("quantization", WEIGHT_TYPES)
    def test_agrees_with_the_cpu_and_with_itself(self, poisoned_model, quantization):
        gpu_checks.check_engine(poisoned_model, cuda, quantization, ranks=1)

    @pytest.mark.parametrize("name", tiny_vision.CONFIGS)
    def test_a_vision_encoder_agrees_with_transformers(self, name, tmp_path):
        gpu_checks.check_encoder(tmp_path, cuda, name)

    def test_gives_the_reference_text(self):
        settings = {"revision": reference.REVISION, "quantization": "q0f32", "mode": "local"}
        with engines.group(reference.MODEL, open_device=cuda, **settings) as make_engine:
            engine = make_engine()
            for case in reference.CASES:
                engines.assert_matches_reference(engine, case)

    def test_reports_decode_speed_beside_the_memory_bandwidth(self, capsys):
        decoding, copying = measure("HuggingFaceTB/SmolLM2-1.7B-Instruct", "cuda")
        with capsys.disabled():
            print(f"\ndecoding reads {decoding / 1e9:.0f} GB/s; a copy moves {copying / 1e9:.0f} GB/s")
        # Speed is for the reader to judge. Beating the memory would mean that the timing missed the work.
        assert decoding < 2 * copying
