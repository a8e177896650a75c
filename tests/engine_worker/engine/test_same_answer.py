"""A seeded request gets the same bits however it is scheduled."""

import pytest

from tests.support import engines, reference, tiny

PROMPT = tiny.random_tokens(150)  # past the first block of keys
REAL = pytest.mark.real_model
SETUPS = {
    "tiny-q8": (None, 1, 1, {"quantization": "q8"}),
    "tiny-q0f32": (None, 1, 1, {"quantization": "q0f32"}),
    "tiny-q4": (None, 1, 1, {"quantization": "q4"}),
    "tiny-q0bf16": (None, 1, 1, {"quantization": "q0bf16"}),
    "tiny-q8-2x2": (None, 2, 2, {"quantization": "q8"}),
    "smollm2-q8": (reference.MODEL, 1, 1, {"quantization": "q8", "revision": reference.REVISION}),
}


def probe():
    return engines.request(PROMPT, temperature=1.0, top_p=0.95, seed=8, max_tokens=40, top_logprobs=3)


def others(count, length):
    prompts = [tiny.random_tokens(length + 7 * n, seed=n + 1) for n in range(count)]
    return [engines.request(prompt, temperature=1.0, seed=1, max_tokens=60 - 5 * n) for n, prompt in enumerate(prompts)]


@pytest.fixture(scope="module", params=[pytest.param(name, marks=REAL if SETUPS[name][0] else ()) for name in SETUPS])
def make_engine(request, tiny_model):
    model, stages, ranks, settings = SETUPS[request.param]
    with engines.group(model or tiny_model, stages, ranks, **settings) as make:
        yield make


@pytest.fixture(scope="module")
def alone(make_engine):
    (answer,) = engines.generate(make_engine(), probe())
    assert len(set(answer[0].tokens)) > 5
    return answer


def test_in_a_crowd(make_engine, alone):
    crowd = others(10, 5)
    assert engines.generate(make_engine(), *crowd[:3], probe(), *crowd[3:])[3] == alone


@pytest.mark.parametrize("chunk", [1, 7, 16, 101])
def test_with_another_chunk_size(make_engine, alone, chunk):
    assert engines.generate(make_engine(prefill_chunk_size=chunk), probe()) == [alone]


def test_on_a_cache_hit(make_engine, alone):
    engine = make_engine()
    engines.generate_one(engine, [*PROMPT[:100], 1, 2, 3])
    assert engines.generate(engine, probe()) == [alone]
    assert engines.metrics(engine)["prefill_tokens_sum"] == 103 + 150 - 96


def test_sharing_pages_with_a_request_in_the_same_step(make_engine, alone):
    engine = make_engine()
    assert engines.generate(engine, probe(), probe()) == [alone, alone]
    assert engines.metrics(engine)["prefill_tokens_sum"] == 2 * 150 - 144


def test_reading_a_shared_prefix_together_with_others(make_engine, alone):
    relatives = [engines.request(PROMPT[:130] + [n] * (1 + 20 * n), max_tokens=30) for n in range(6)]
    assert engines.generate(make_engine(), *relatives[:2], probe(), *relatives[2:])[2] == alone


@pytest.mark.parametrize("prefix_cache_mode", ["radix", "disable"])
def test_after_preemption(make_engine, alone, prefix_cache_mode):
    engine = make_engine(max_total_sequence_length=256, prefix_cache_mode=prefix_cache_mode)
    # The youngest request is the one preempted.
    assert engines.generate(engine, *others(1, 60), probe())[1] == alone
    assert engines.metrics(engine)["preemptions"] > 0


def test_with_penalties_a_grammar_and_prompt_logprobs(make_engine):
    def processed():
        penalties = {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": 0.2}
        options = {"top_k": 30, "min_p": 0.01, "grammar": "start: /[a-z ]+/", "prompt_logprobs": True, **penalties}
        return engines.request(PROMPT[:40], temperature=1.0, seed=7, max_tokens=30, **options)

    engine = make_engine(max_total_sequence_length=112, prefill_chunk_size=17)
    assert engines.generate(engine, *others(1, 20), processed())[1:] == engines.generate(make_engine(), processed())
    assert engines.metrics(engine)["preemptions"] > 0
