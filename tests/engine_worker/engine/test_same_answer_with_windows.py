"""Freeing the pages behind a sliding window changes no bits."""

import pytest

from tests import cudasim
from tests.support import engines, tiny

PROMPT = tiny.random_tokens(500) + list(b"abbaab" * 4)
OPTIONS = {"temperature": 1.0, "seed": 7, "logit_bias": dict.fromkeys(b"ab", 30), "max_tokens": 40, "top_logprobs": 3}
FREEING = {"max_num_sequence": 2, "prefill_chunk_size": 61}
LAYOUTS = [
    pytest.param((2, 2, engines.cpu), id="2x2"),  # with the libraries of test_architectures.py
    pytest.param((1, 1, cudasim.open_device), id="cudasim", marks=[pytest.mark.cudasim, pytest.mark.large]),
]


@pytest.fixture(scope="module", params=LAYOUTS)
def make_engine(request, tmp_path_factory):
    model = tiny.write_checkpoint(tmp_path_factory.mktemp("windows"), **tiny.ARCHITECTURES["gemma3"])
    with engines.group(model, *request.param, quantization="q0f32") as make:
        yield make


@pytest.fixture(scope="module")
def with_every_page(make_engine):
    engine = make_engine(mode="local", max_total_sequence_length=600)
    assert "window_pages" not in engine.metrics()
    return engines.generate_one(engine, PROMPT, **OPTIONS)


def test_when_pages_are_reused_and_on_a_cache_hit(make_engine, with_every_page):
    engine = make_engine(**FREEING)
    other = engines.request(tiny.random_tokens(700, seed=1), max_tokens=20)
    assert engines.generate(engine, other, engines.request(PROMPT, **OPTIONS))[1] == [with_every_page]
    assert engines.generate_one(engine, PROMPT, **OPTIONS) == with_every_page
    metrics = engine.metrics()
    assert metrics["prefill_tokens_sum"] == 700 + 524 + 524 - 512
    assert metrics["window_pages"] * 16 < 700 + 524 and metrics["window_pages_in_use"] == 0


def test_with_draft_tokens(make_engine, with_every_page):
    engine = make_engine(**FREEING, speculative_mode="ngram", spec_draft_length=5)
    assert engines.generate_one(engine, PROMPT, **OPTIONS) == with_every_page
    assert 0 < engine.metrics()["accepted_tokens_sum"] < engine.metrics()["draft_tokens_sum"]
