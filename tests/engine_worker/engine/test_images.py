"""A seeded request with images gets the same bits however it is scheduled."""

from dataclasses import replace
from unittest.mock import patch

import pytest

from engine_worker.data import ImageData, TokenData
from engine_worker.errors import RequestError
from engine_worker.executor import encoder_runner
from engine_worker.executor.executor import Executor
from tests.support import engines, tiny, tiny_vision

A, B, C, D = (ImageData(tiny_vision.random_crop("idefics3", seed), 16) for seed in range(4))
# No crop begins where a page does, two are neighbours, one comes twice, and one ends the prompt.
INPUTS = [TokenData(tiny.random_tokens(21)), A, B, TokenData([1, 2]), C, A, TokenData(tiny.random_tokens(45)), D]


def probe(inputs=INPUTS, **options):
    sampled = {"temperature": 1.0, "seed": 7, "max_tokens": 24, "top_logprobs": 3, "repetition_penalty": 1.2}
    return replace(engines.request([], **sampled | options), inputs=inputs)


def talker(length=5):
    return engines.request(tiny.random_tokens(length, seed=1), max_tokens=60)


@pytest.fixture(
    scope="module", params=[(1, "q8"), pytest.param((2, "q0f32"), marks=pytest.mark.large)], ids=["1x1", "2x2"]
)
def make_engine(request, tmp_path_factory):
    folder = tiny_vision.write_checkpoint(tmp_path_factory.mktemp("idefics3"), "idefics3")
    shards, quantization = request.param  # as in other tests, whose libraries these share
    with engines.group(folder, shards, shards, quantization=quantization) as make:
        yield make


@pytest.fixture(scope="module")
def alone(make_engine):
    (answer,) = engines.generate(make_engine(), probe())
    assert len(set(answer[0].tokens)) > 5
    return answer


@pytest.fixture
def encodings():
    """Gives the crops begun so far."""
    with patch.object(Executor, "submit", autospec=True, side_effect=Executor.submit) as submit:
        yield lambda: sum(bool((work := call.args[1].encoder_work) and work.start == 0) for call in submit.mock_calls)


@pytest.mark.parametrize("chunk", [1, 7, 16, 101])
def test_with_another_chunk_size(make_engine, alone, chunk):
    assert engines.generate(make_engine(prefill_chunk_size=chunk), probe()) == [alone]


def test_among_text_and_other_images(make_engine, alone):
    makers = [talker, lambda: probe([D, C, B]), probe, lambda: probe([B], n=2)]
    apart = [engines.generate(make_engine(), make())[0] for make in makers]
    assert engines.generate(make_engine(), *(make() for make in makers)) == apart and apart[2] == alone


def test_pages_are_shared_up_to_the_first_crop_that_differs(make_engine, alone):
    engine = make_engine()
    (other,) = engines.generate(engine, probe([D if data is C else data for data in INPUTS]))
    assert engines.generate(engine, probe()) == [alone] != [other]
    assert engines.metrics(engine)["prefill_tokens_sum"] == 2 * 148 - 48


def test_a_crop_is_encoded_once_wherever_it_stands(make_engine, alone, encodings):
    engine = make_engine()
    engines.generate(engine, probe([D, C, B, A, D], n=3))
    assert (engines.generate(engine, probe()), encodings()) == ([alone], 4)


def test_with_fewer_slots_than_crops(make_engine, alone, encodings):
    with patch.object(encoder_runner, "CROP_TABLE_BYTES", 0):
        assert (engines.generate(make_engine(), probe()), encodings()) == ([alone], 5)


def test_after_an_abort_in_the_middle_of_a_crop(make_engine, alone, encodings):
    engine = make_engine(prefill_chunk_size=8)
    engine.add_request(aborted := probe([D]))
    engine.step()
    engine.abort_request(aborted.id)
    assert (engines.generate(engine, probe()), encodings()) == ([alone], 5)


@pytest.mark.parametrize("prefix_cache_mode", ["radix", "disable"])
def test_after_preemption(make_engine, alone, prefix_cache_mode):
    engine = make_engine(max_total_sequence_length=240, prefix_cache_mode=prefix_cache_mode)
    assert engines.generate(engine, talker(60), probe())[1] == alone
    assert engines.metrics(engine)["preemptions"] > 0


def test_resumed_on_another_engine(make_engine, alone):
    ((rest,),) = engines.generate(make_engine(), replace(probe(), produced=[alone[0].tokens[:9]]))
    assert (rest.tokens, rest.logprobs) == (alone[0].tokens[9:], alone[0].logprobs[9:])


def test_with_speculation(make_engine, alone):
    assert engines.generate(make_engine(speculative_mode="ngram"), probe()) == [alone]


def test_a_crop_of_another_size_is_refused(make_engine):
    for image in (ImageData(A.pixels, 15), ImageData(A.pixels[:, 1:], 16)):
        with pytest.raises(RequestError, match="32 x 32 pixels with an embed size of 16"):
            make_engine().add_request(probe([image]))
