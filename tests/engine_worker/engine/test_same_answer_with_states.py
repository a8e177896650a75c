"""A model with recurrent layers gives the same bits however it is scheduled."""

from dataclasses import replace

import pytest

from engine_worker.scheduling.sequence import common_length
from tests import cudasim
from tests.support import engines, tiny
from tests.support.families.qwen3_5 import FAMILIES, edit_weights

FAMILY = FAMILIES["qwen3_5_moe"]
# With few tokens to choose from, some drafts are accepted.
PROMPT = tiny.random_tokens(86) + list(b"abbaab" * 4)
OPTIONS = {"temperature": 1.0, "seed": 7, "logit_bias": dict.fromkeys(b"ab", 30), "max_tokens": 40, "top_logprobs": 3}
# The first two use the libraries of test_families.py.
SETUPS = {
    "one shard": ("qwen3_5_moe", "q0f32", 1, 1, engines.cpu),
    "cudasim": ("qwen3_5_text", "q0f32", 1, 1, cudasim.open_device),
    "two stages": ("qwen3_5_moe", "q8", 2, 1, engines.cpu),
    "three ranks": ("qwen3_5", "q4", 1, 3, engines.cpu),
    "cudasim 2x2": ("qwen3_5_moe", "q0bf16", 2, 2, cudasim.open_device),
}
MARKS = {
    "cudasim": [pytest.mark.cudasim],
    "two stages": [pytest.mark.large],
    "three ranks": [pytest.mark.large],
    "cudasim 2x2": [pytest.mark.cudasim, pytest.mark.large],
}


def probe(**options):
    return engines.request(PROMPT, **OPTIONS | options)


def other(length, max_tokens=30):
    return engines.request(tiny.random_tokens(length, seed=length), max_tokens=max_tokens)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return FAMILY.write(tmp_path_factory.mktemp("recurrent"))


@pytest.fixture(scope="module", params=[pytest.param(name, marks=MARKS.get(name, [])) for name in SETUPS])
def make_engine(request, tmp_path_factory):
    name, quantization, *layout = SETUPS[request.param]
    model = FAMILIES[name].write(tmp_path_factory.mktemp(name))
    with engines.group(model, *layout, quantization=quantization, mode="local") as make:
        yield make


@pytest.fixture(scope="module")
def alone(make_engine):
    (answer,) = engines.generate(make_engine(prefix_cache_mode="disable"), probe())
    assert len({each["logprob"] for each in answer[0].logprobs}) > 30
    return answer


@pytest.mark.parametrize("chunk", [2, 37])  # shorter than the convolution, and longer than a page
def test_in_a_crowd_with_another_chunk_size(make_engine, alone, chunk):
    assert engines.generate(make_engine(prefill_chunk_size=chunk), other(3), probe(), other(21))[1] == alone


def test_choices_share_one_prefill(make_engine, alone):
    engine = make_engine()
    ((first, second, _),) = engines.generate(engine, probe(n=3))
    assert [first] == alone != [second]
    assert engine.metrics()["prefill_tokens_sum"] == 110 + 2 * (110 - 96)
    assert engines.generate(make_engine(prefix_cache_mode="disable"), probe(n=2)) == [[first, second]]


@pytest.mark.parametrize(("produced", "cached"), [(9, 96), (37, 144)])
def test_resumed_from_a_snapshot_or_from_nothing(make_engine, alone, produced, cached):
    def resume(engine):
        request = replace(probe(), produced=[alone[0].tokens[:produced]])
        ((rest,),) = engines.generate(engine, request)
        assert (rest.tokens, rest.logprobs) == (alone[0].tokens[produced:], alone[0].logprobs[produced:])

    resume(engine := make_engine())
    before = engine.metrics()["prefill_tokens_sum"]
    resume(engine)
    assert engine.metrics()["prefill_tokens_sum"] - before == len(PROMPT) + produced - cached


@pytest.mark.parametrize("prefix_cache_mode", ["radix", "disable"])
def test_after_preemption(make_engine, alone, prefix_cache_mode):
    engine = make_engine(max_total_sequence_length=176, prefix_cache_mode=prefix_cache_mode)
    assert engines.generate(engine, other(20, max_tokens=45), probe())[1] == alone
    assert engine.metrics()["preemptions"] > 0


def test_when_wrong_draft_tokens_are_undone(make_engine, alone):
    engine = make_engine(speculative_mode="ngram", spec_draft_length=5)
    assert engines.generate(engine, other(3), probe())[1] == alone
    counts = engine.metrics()
    assert 0 < counts["accepted_tokens_sum"] < counts["draft_tokens_sum"] and counts["states_in_use"] == 0


def drafting_with(model):
    return {"speculative_mode": "small_draft", "additional_models": [str(model)], "spec_draft_length": 3}


def test_a_draft_model_that_is_the_target_is_always_right(model):
    plain, engine = (engines.create(model, quantization="q0f32", **each) for each in ({}, drafting_with(model)))
    prompts = [tiny.random_tokens(length) for length in (300, 20)]
    answers = [
        engines.generate(each, *(engines.request(p, max_tokens=30) for p in prompts)) for each in (plain, engine)
    ]
    assert answers[0] == answers[1]
    assert engine.metrics()["accepted_tokens_sum"] == engine.metrics()["draft_tokens_sum"] > 30


def test_a_draft_model_goes_back_after_a_wrong_token(model, tmp_path):
    def blur(weights):
        edit_weights(weights)
        weights["lm_head.weight"][:40] *= 1.5

    draft = replace(FAMILY, edit_weights=blur).write(tmp_path)
    expected = engines.generate_one(engines.create(model, quantization="q0f32"), PROMPT, max_tokens=60)
    engine = engines.create(model, quantization="q0f32", **drafting_with(draft))
    assert engines.generate_one(engine, PROMPT, max_tokens=60) == expected

    # What the draft model would say after each true prefix, when it is computed from the start.
    drafter = engines.create(draft, quantization="q0f32")
    guesses = [engines.generate_one(drafter, PROMPT + expected.tokens[:n], max_tokens=1).tokens[0] for n in range(60)]
    done, accepted = 1, 0
    while done < 59:
        right = common_length(guesses[done : min(done + 3, 59)], expected.tokens[done:])
        done, accepted = done + right + 1, accepted + right
    assert 0 < engine.metrics()["accepted_tokens_sum"] == accepted < engine.metrics()["draft_tokens_sum"]
