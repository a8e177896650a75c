"""With latent attention, a seeded request gets the same bits however it is scheduled."""

import pytest

from tests import cudasim
from tests.support import engines, gpu_checks, tiny
from tests.support.families import FAMILIES
from tests.support.sizes import cases

# The answer crosses the edge of a GPU's segment of keys. With few tokens to choose from, some drafts are accepted.
PROMPT = tiny.random_tokens(224) + list(b"abbaab" * 4)
SETUPS = [
    ("cpu", "q0f32", 1),
    pytest.param("cuda", "q8", 1, marks=[pytest.mark.cudasim, pytest.mark.large]),
    *cases([("cpu", "q8", 1), ("cpu", "q4", 2)]),
    pytest.param("cuda", "q0f16", 2, marks=[pytest.mark.cudasim, pytest.mark.large]),
]


def probe():
    options = {"temperature": 1.0, "top_p": 0.95, "seed": 7, "logit_bias": dict.fromkeys(b"ab", 30)}
    return engines.request(PROMPT, max_tokens=18, top_logprobs=3, **options)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return FAMILIES["deepseek_v3"].write(tmp_path_factory.mktemp("latent"))


@pytest.mark.parametrize(("device", "quantization", "ranks"), SETUPS)
def test_however_it_is_scheduled(model, device, quantization, ranks):
    open_device = cudasim.open_device if device == "cuda" else engines.cpu
    with engines.group(model, 1, ranks, open_device, quantization=quantization, mode="local") as make_engine:
        engine = make_engine(speculative_mode="ngram", spec_draft_length=5)
        (speculated,) = engines.generate(engine, probe())
        assert engine.metrics()["last_finished_request"]["accepted_tokens"] > 0

        engine = make_engine()
        (alone,) = engines.generate(engine, probe())
        assert speculated == alone
        relatives = [engines.request([*PROMPT[:140], n], max_tokens=12) for n in range(3)]
        assert engines.generate(engine, *relatives, probe())[-1] == alone
        assert engine.metrics()["prefill_tokens_sum"] == 248 + 3 * (141 - 128) + 8  # those were cache hits

        # The youngest request is the one preempted.
        engine = make_engine(prefill_chunk_size=37, max_total_sequence_length=304)
        assert engines.generate(engine, engines.request([1] * 20, max_tokens=40), probe())[1] == alone
        assert engine.metrics()["preemptions"] > 0
    if device == "cuda":
        gpu_checks.assert_agrees_with_the_cpu(PROMPT, alone[0], model, quantization)
