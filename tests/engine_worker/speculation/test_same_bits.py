"""Speculation changes nothing but the number of steps."""

import json
from collections import Counter

import numpy as np
import pytest

from engine_worker.errors import LoadError
from engine_worker.trace import EventTraceRecorder
from tests.support import engines, tiny

# With few tokens to choose from, a random model often repeats itself, so that n-gram drafts are accepted too.
NARROW = {"logit_bias": dict.fromkeys(b"ab1,", 30)}
PROMPT = list(b"ab1,ba,11,ab1,ab,") * 8
PENALTIES = {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": 0.2}
OPTIONS = {
    "greedy": NARROW,
    "sampled": {"temperature": 0.8, "top_p": 0.9, "n": 3, "top_logprobs": 3, **NARROW},
    "penalties": {"temperature": 0.5, "prompt_logprobs": True, **PENALTIES, **NARROW},
    "schema": {"temperature": 2, "grammar": 'start: %json {"type": "array", "items": {"type": "integer"}}', **NARROW},
    "stop string": {"temperature": 1, "n": 4, "stop_strs": ["b1,"], **NARROW},
    "token rules": {"temperature": 1, "ignore_eos": False, "stop_token_ids": [ord(",")], "min_tokens": 30}
    | {"allowed_token_ids": [*b"ab1,"], "bad_words_token_ids": [[*b"ba1"], [*b"11"]]},
    "stop token": {"temperature": 1, "n": 4, "ignore_eos": False, "stop_token_ids": [ord(",")], **NARROW},
}


def blur(weights):
    noise = np.random.RandomState(1).normal(1, 0.3, weights["lm_head.weight"].shape)
    weights["lm_head.weight"] *= noise.astype(np.float32)


@pytest.fixture(scope="module")
def blurred_model(tmp_path_factory):
    """Often agrees with the tiny model."""
    return tiny.write_checkpoint(tmp_path_factory.mktemp("blurred"), blur)


@pytest.fixture(scope="module", params=[(1, 1), (2, 2)], ids=["one shard", "2x2"])
def make_engine(request, tiny_model):
    with engines.group(tiny_model, *request.param, quantization="q8") as make:
        yield make


@pytest.fixture(params=["ngram", "small_draft"])
def speculation(request, blurred_model):
    drafts = (str(blurred_model),) if request.param == "small_draft" else ()
    return {"speculative_mode": request.param, "additional_models": drafts}


def requests():
    return [engines.request(PROMPT, seed=5, max_tokens=40, **options) for options in OPTIONS.values()]


@pytest.fixture(scope="module")
def plain(make_engine):
    return engines.generate(make_engine(), *requests())


def test_each_kind_of_request_alone(make_engine, speculation, plain):
    engine = make_engine(**speculation, spec_draft_length=4)
    for name, request, expected in zip(OPTIONS, requests(), plain, strict=True):
        assert engines.generate(engine, request) == [expected], name
        counts = engines.metrics(engine)["last_finished_request"]
        assert 0 < counts["accepted_tokens"] < counts["draft_tokens"], name


@pytest.mark.parametrize("length", [0, 15])
def test_in_a_crowd_with_preemption(make_engine, speculation, plain, length):
    engine = make_engine(**speculation, spec_draft_length=length, max_total_sequence_length=400)
    assert engines.generate(engine, *requests()) == plain
    metrics = engines.metrics(engine)
    assert metrics["preemptions"] > 0 and metrics["kv_pages_in_use"] == 0


def test_a_model_that_drafts_for_itself_is_always_right_even_when_sampling(tiny_model):
    itself = {"speculative_mode": "small_draft", "additional_models": [str(tiny_model)], "spec_draft_length": 3}
    engine = engines.create(tiny_model, quantization="q8", max_single_sequence_length=400, **itself)
    for prompt in (tiny.random_tokens(300), tiny.random_tokens(310)):  # the second finds the first's pages
        choice = engines.generate_one(engine, prompt, temperature=1, max_tokens=1000, **PENALTIES)
        assert (len(prompt + choice.tokens), choice.finish_reason) == (400, "length")
    metrics = engines.metrics(engine)
    assert metrics["accepted_tokens_sum"] == metrics["draft_tokens_sum"] > 130
    assert metrics["spec_decode"]["accept_len"]["accept_len{step=3}"] == 4
    assert metrics["decode_tokens_sum"] == metrics["completion_tokens_sum"] - 2


def test_the_trace_shows_drafting_and_verifying(tiny_model):
    itself = {"speculative_mode": "small_draft", "additional_models": [str(tiny_model)], "spec_draft_length": 3}
    engine = engines.create(tiny_model, recorder := EventTraceRecorder(), quantization="q8", **itself)
    engines.generate_one(engine, PROMPT[:20], max_tokens=9)
    events = [event for event in json.loads(recorder.dump_json()) if event["tid"] != "warm-up"]
    spans = Counter(event["name"].partition(" (")[0] for event in events if event["ph"] == "B")
    assert (spans["proposal decode"], spans["verify"], spans["decode"]) == (6, 2, 0)


@pytest.mark.parametrize("quantization", ["q0f32", "q8"])
def test_a_wrong_draft_token_that_gives_nans_fails_nothing(poisoned_model, quantization, tmp_path):
    """In a cache of floats, the NaNs reach the step's earlier rows too, and the request stops drafting."""

    def tempt(weights):
        weights["lm_head.weight"][tiny.POISON_TOKEN] *= 10

    draft = tiny.write_checkpoint(tmp_path, tempt)
    healthy = {"speculative_mode": "small_draft", "additional_models": [str(draft)], "spec_draft_length": 3}
    plain, speculating = (engines.create(poisoned_model, quantization=quantization, **each) for each in ({}, healthy))
    expected = engines.generate_one(plain, PROMPT, max_tokens=100)
    assert expected.finish_reason == "length"
    assert engines.generate_one(speculating, PROMPT, max_tokens=100) == expected
    drafted = engines.metrics(speculating)["draft_tokens_sum"]
    assert drafted > 0 and (drafted < 60) == (quantization == "q0f32")


def test_a_draft_with_another_vocabulary_is_refused(tiny_model, tmp_path):
    other, tokenizer = tiny.write_checkpoint(tmp_path), tiny.byte_tokenizer()
    tokenizer["model"]["vocab"] |= {"a": ord("b"), "b": ord("a")}
    tiny.write_json(other / "tokenizer.json", tokenizer)
    with pytest.raises(LoadError, match=r"another vocabulary .* 2 token ids differ"):
        engines.create(tiny_model, speculative_mode="small_draft", additional_models=[str(other)])
