import numpy as np
import pytest

from engine_worker.errors import RequestError
from engine_worker.generation_config import GenerationConfig
from engine_worker.sampling.logits_processor import LogitsProcessor
from tests.support import engines, tiny


@pytest.fixture(scope="module")
def engine(tiny_model):
    return engines.create(tiny_model, max_total_sequence_length=2048)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"repetition_penalty": 2}, [2, -8, 2, 2, 4]),
        ({"presence_penalty": 1}, [4, -4, 3, 3, 4]),
        ({"frequency_penalty": 1}, [4, -4, 1, 3, 4]),
        ({"logit_bias": {4: -1, 1: 2}}, [4, -2, 4, 4, 3]),
    ],
)
def test_only_the_repetition_penalty_counts_the_prompt(options, expected):
    logits_processor, logits = (
        LogitsProcessor(GenerationConfig(**options), [0, 1, 0], None),
        np.float32([4, -4, 4, 4, 4]),
    )
    for token in (2, 2, 3, 2):
        logits_processor.follow(token)
    logits_processor(logits)
    assert logits.tolist() == expected


def test_logprobs_are_those_before_the_logits_processor(engine):
    (free,) = engines.generate_one(engine, [1, 2], max_tokens=1, top_logprobs=5).logprobs
    token, logprob = free["top_logprobs"][4]
    (biased,) = engines.generate_one(engine, [1, 2], max_tokens=1, top_logprobs=5, logit_bias={token: 100}).logprobs
    assert biased == free | {"token_id": token, "logprob": logprob}


def test_a_grammar_ends_its_answer_without_a_stop_token(engine):
    (choices,) = engines.generate(engine, engines.request([1], grammar='start: "é" /[0-9]{3}/', n=4, temperature=2.0))
    for choice in choices:
        assert bytes(choice.tokens).decode().removeprefix("é").isdigit() and len(choice.tokens) == 5
        assert choice.finish_reason == "stop"


def test_a_stop_token_waits_for_the_grammar(engine):
    options = {"ignore_eos": False, "stop_token_ids": (ord("."),), "logit_bias": {ord("."): 100}}
    choice = engines.generate_one(engine, [1], grammar='start: "a.b" "c"*', **options)
    assert (bytes(choice.tokens), choice.finish_reason) == (b"a.b.", "stop")


@pytest.mark.parametrize("grammar", ["start: nothing", "start: start", 'start: ""'])
def test_a_bad_grammar_is_refused_and_leaves_nothing(engine, grammar):
    with pytest.raises(RequestError, match="cannot be enforced"):
        engine.add_request(engines.request([1], grammar=grammar))
    assert engine.empty()


def test_prompt_logprobs_are_those_of_generating_it_even_when_it_is_cached(engine):
    prompt = tiny.random_tokens(300)  # more than one step's rows of logits
    generated = engines.generate_one(engine, prompt, temperature=1.0, max_tokens=20, top_logprobs=2)
    scored = engines.generate_one(engine, prompt + generated.tokens, prompt_logprobs=True, top_logprobs=2, max_tokens=0)
    assert [each["token_id"] for each in scored.prompt_logprobs] == prompt[1:] + generated.tokens
    assert (scored.prompt_logprobs[-20:], scored.tokens, scored.finish_reason) == (generated.logprobs, [], "length")


def test_a_stop_string_ends_one_choice_while_its_siblings_go_on(engine):
    options = {"grammar": "start: /[ab]+/", "n": 8, "temperature": 5.0, "seed": 1, "max_tokens": 40}
    (free,) = engines.generate(engine, engines.request([1], **options))
    (stopped,) = engines.generate(engine, engines.request([1], stop_strs=["aab"], **options))
    expected = [b"".join(bytes(choice.tokens).partition(b"aab")[:2]) for choice in free]
    assert [bytes(choice.tokens) for choice in stopped] == expected and len(set(map(len, expected))) > 2
