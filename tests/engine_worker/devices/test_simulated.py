"""The GPU path under the real engine, on the CUDA simulator."""

from functools import partial
from itertools import product

import pytest

from engine_worker.errors import LoadError
from engine_worker.quantization.formats import WEIGHT_TYPES
from tests import cudasim
from tests.cudasim import ptx
from tests.support import engines, gpu_checks, tiny
from tests.support.sizes import cases

pytestmark = pytest.mark.cudasim

# Every format on one rank and on two, and between them every architecture's kernels.
ARCHITECTURE_FOR = {
    ("q0f32", 2): "gemma3",
    ("q0f16", 1): "phi3",
    ("q0f16", 2): "qwen2",
    ("q0bf16", 2): "mistral",
    ("q0f32", 1): "smollm3",
    ("q0bf16", 1): "granite",
}


# engine/test_same_answer_on_a_gpu.py compares formats with the CPU too.
@pytest.mark.parametrize(("quantization", "ranks"), cases([*product(WEIGHT_TYPES, [1, 2])], ("q8", 1)))
def test_agrees_with_the_cpu_and_with_itself(quantization, ranks, tmp_path):
    fields = tiny.ARCHITECTURES.get(ARCHITECTURE_FOR.get((quantization, ranks)), {}) | {"tie_word_embeddings": False}
    if fields.get("model_type") == "gemma3_text":
        fields["head_dim"] = 256  # more dimensions than a block has threads
    gpu_checks.check_engine(
        tiny.write_checkpoint(tmp_path, tiny.poison, **fields), cudasim.open_device, quantization, ranks
    )


def test_a_vision_encoder_agrees_with_transformers(tmp_path):
    gpu_checks.check_encoder(tmp_path, cudasim.open_device, "llava")


def test_a_gpu_without_tensor_cores_agrees_too(poisoned_model):
    gpu_checks.check_engine(poisoned_model, partial(cudasim.open_device, capability=75), "q4", ranks=1)


def test_a_wrong_instruction_stops_start_up(tiny_model, monkeypatch):
    opcode = "mma.sync.aligned.m16n8k16.row.col.f32.{0}.{0}.f32"
    monkeypatch.setitem(ptx.INSTRUCTIONS, opcode.format("bf16"), ptx.INSTRUCTIONS[opcode.format("f16")])
    group = engines.group(tiny_model, open_device=cudasim.open_device, quantization="q0bf16", mode="local")
    with pytest.raises(LoadError, match="turn tensor_cores off"), group:
        pass
