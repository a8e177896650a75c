"""The GPU path under the real engine, on the CUDA simulator."""

from functools import partial

import numpy as np
import pytest
from tvm.relax.frontend import nn

from engine_worker.config import EngineConfig
from engine_worker.constants import SAMPLE_FIELDS
from engine_worker.devices.gpu import read_samples
from engine_worker.errors import LoadError
from engine_worker.kernels.gpu import sampling
from engine_worker.quantization.formats import WEIGHT_TYPES
from engine_worker.runtime import tensor_of, to_numpy
from engine_worker.sampling.sampler import SampleRequest, sample
from tests import cudasim
from tests.cudasim import ptx
from tests.support import engines, gpu_checks, tiny
from tests.support.gpu_modules import build_for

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


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("quantization", WEIGHT_TYPES)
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


def test_the_sampling_kernel_agrees_with_the_host():
    class Sampler(nn.Module):
        def run(self, logits, sample_requests):
            return sampling.sample(logits, sample_requests, vocab_size=1000)

    table_spec = nn.spec.Tensor(["draws", SAMPLE_FIELDS], "float32")
    spec = {"logits": [nn.spec.Tensor([4, 512], "float32")] * 2, "sample_requests": table_spec}
    device = cudasim.open_device(EngineConfig(model="unused"))
    run = build_for(device, Sampler().export_tvm({"run": spec})[0])["run"]
    random = np.random.default_rng(0)
    logits = 3 * random.standard_normal((4, 1024), np.float32)
    logits[:, 1000:], logits[1, [7, 900]], logits[2, 5], logits[3, 999] = 99, 20, np.nan, -np.inf
    settings = [(0, 1), (1, 1), (0.7, 0.9), (2, 0.3), (1e-20, 1), (1e300, 1), (1, 0)]
    sample_requests = [
        SampleRequest("id", row, temperature, top_p, random.random(), top, top_k, min_p)
        for row in range(4)
        for temperature, top_p in settings
        for top, top_k, min_p in [(None, 0, 0), (0, 2, 0), (20, 0, 0.05), (1, 40, 0.01), (0, 1000, 0)]
    ]
    table = np.array([draw.fields() for draw in sample_requests], np.float32)
    results = run(
        [tensor_of(part, device.tvm_device) for part in np.hsplit(logits, 2)], tensor_of(table, device.tvm_device)
    )
    for draw, ours in zip(sample_requests, read_samples(to_numpy(results), sample_requests), strict=True):
        expected = sample([logits[draw.row, :1000]], draw)
        if expected is None:
            assert ours is None
        else:
            assert (ours.token_id, ours.logprob) == (expected.token_id, pytest.approx(expected.logprob, abs=1e-4))
            assert dict(ours.top_logprobs) == pytest.approx(dict(expected.top_logprobs), abs=1e-4)
