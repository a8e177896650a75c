from pathlib import Path

import pytest

from benchmarks.decode_bandwidth import measure
from engine_worker.config import EngineConfig
from engine_worker.devices.selection import open_device
from engine_worker.errors import LoadError
from engine_worker.quantization.formats import WEIGHT_TYPES
from tests.support import engines, gpu_checks, reference, tiny_vision

GPUS = len(list(Path("/dev").glob("nvidia[0-9]*")))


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
