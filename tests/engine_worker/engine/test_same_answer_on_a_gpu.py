"""On the simulator, a seeded request gets the same bits in every shape of every kernel."""

from dataclasses import replace

import pytest

from engine_worker.quantization.formats import WEIGHT_TYPES
from tests import cudasim
from tests.support import engines, gpu_checks, tiny
from tests.support.sizes import cases

pytestmark = pytest.mark.cudasim

# The answer crosses the edge of the second segment of keys. With few tokens to choose from, some drafts are accepted.
PROMPT = tiny.random_tokens(476) + list(b"abbaab" * 4)
SETUPS = cases([*((quantization, 1) for quantization in WEIGHT_TYPES), ("q0bf16", 3)], ("q4", 1))


def small_gpu(config):
    """Two thread blocks fill it, so a tiny model reaches every tile."""
    device = cudasim.open_device(config)
    device.targets = [replace(device.targets[0], name="sm_90-small", blocks_to_fill=2)]
    return device


def probe():
    options = {"temperature": 1.0, "top_p": 0.95, "seed": 7, "logit_bias": dict.fromkeys(b"ab", 30)}
    return engines.request(PROMPT, max_tokens=18, top_logprobs=3, **options)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("two layers"), num_hidden_layers=2)


@pytest.mark.parametrize(("quantization", "ranks"), SETUPS)
def test_whatever_the_batch(model, quantization, ranks):
    with engines.group(model, 1, ranks, small_gpu, quantization=quantization, mode="local") as make_engine:
        engine = make_engine(speculative_mode="ngram", spec_draft_length=5)
        (speculated,) = engines.generate(engine, probe())
        assert engine.metrics()["last_finished_request"]["accepted_tokens"] > 0

        with cudasim.record() as calls:
            engine = make_engine()
            (alone,) = engines.generate(engine, probe())
            assert speculated == alone
            assert engines.generate(engine, probe()) == [alone]
            assert engine.metrics()["prefill_tokens_sum"] == 500 + 4  # that was a cache hit
            for chunk in (13, 61, 101):
                others = [engines.request(tiny.random_tokens(n, seed=n), max_tokens=30) for n in (3, 70)]
                assert engines.generate(make_engine(prefill_chunk_size=chunk), *others, probe())[2] == alone, chunk
    if ranks == 1:
        tiles = {(call.threads, call.shared_bytes) for call in calls if (call.kernel or "").startswith("matmul")}
        assert len(tiles) >= 4
    gpu_checks.assert_agrees_with_the_cpu(PROMPT, alone[0], model, quantization)
