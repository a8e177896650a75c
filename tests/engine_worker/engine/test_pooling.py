"""Embedding models and rerankers, against sentence-transformers and against themselves in other batches."""

from contextlib import contextmanager

import numpy as np
import pytest

from engine_worker.compiler.compiled_folder import write_compiled_folder
from engine_worker.config import EngineConfig
from engine_worker.data import Request, TokenData
from engine_worker.errors import LoadError, RequestError
from engine_worker.kernels.cpu.processors import usable_processors
from tests import cudasim
from tests.support import engines, pooling, reference, tiny, tiny_pooling

large = pytest.mark.large
TINY = tiny_pooling.EMBEDDERS | tiny_pooling.RERANKERS
REAL = [name for name in reference.POOLING_CASES if name not in TINY]
# Lengths on both sides of every edge of a vector of queries, a band of them and a block of keys.
INPUTS = [tiny.random_tokens(length, seed=length) for length in (1, 2, 15, 16, 17, 33, 47, 48, 49, 64, 65, 97, 200)]


@contextmanager
def engine_for(name, folder, *layout, **settings):
    model = TINY[name](folder) if name in TINY else name
    with engines.group(model, *layout, revision=reference.POOLING_CASES[name].get("revision"), **settings) as make:
        yield make()


def ours_and_theirs(engine, name):
    case = reference.POOLING_CASES[name]
    texts, pairs = (tiny_pooling.TEXTS, tiny_pooling.PAIRS)
    if name in REAL:
        texts, pairs = tiny_pooling.REAL_TEXTS, tiny_pooling.REAL_PAIRS
    inputs, expected = (texts, case["vectors"]) if "vectors" in case else (pairs, case["scores"])
    return pooling.answers(engine, inputs), np.array(expected)


def assert_same_bits_in_any_batch(engine, inputs):
    alone = np.concatenate([pooling.rows(engine, pooling.request([each]))[0] for each in inputs])
    assert len({row.tobytes() for row in alone}) == len(inputs)
    forwards, backwards = pooling.rows(engine, pooling.request(inputs), pooling.request(inputs[::-1]))
    assert np.array_equal(forwards, alone)
    assert np.array_equal(backwards[::-1], alone)


@pytest.fixture(scope="module")
def make_engine(tmp_path_factory):
    with engines.group(tiny_pooling.bert(tmp_path_factory.mktemp("bert")), quantization="q0f32") as make:
        yield make


IN_CI = ("bert", "qwen3", "bert_reranker")


@pytest.mark.parametrize("name", [pytest.param(name, marks=() if name in IN_CI else large) for name in [*TINY, *REAL]])
def test_agrees_with_sentence_transformers(name, tmp_path):
    with engine_for(name, tmp_path, quantization="q0f32") as engine:
        ours, theirs = ours_and_theirs(engine, name)
        print(f"largest difference: {abs(ours - theirs).max():.2g}")
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=0.001)
        assert_same_bits_in_any_batch(engine, INPUTS[:-1])


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == reference.EMBEDDER else large) for name in REAL]
)
def test_eight_bits_stay_close(name, tmp_path):
    with engine_for(name, tmp_path) as engine:
        assert engine.config.quantization == "q8"
        ours, theirs = map(np.atleast_2d, ours_and_theirs(engine, name))
        print(f"least cosine: {pooling.cosines(ours, theirs).min():.5f}, difference: {abs(ours - theirs).max():.2g}")
        assert pooling.cosines(ours, theirs).min() >= 0.999
        assert_same_bits_in_any_batch(engine, INPUTS[:-1])


@large
@pytest.mark.parametrize(("name", "stages", "ranks"), [("bert_reranker", 2, 2), ("every_mode", 1, 3), ("qwen3", 2, 2)])
def test_any_split(name, stages, ranks, tmp_path):
    with engine_for(name, tmp_path, stages, ranks, quantization="q0f32", prefill_chunk_size=64) as engine:
        np.testing.assert_allclose(*ours_and_theirs(engine, name), rtol=0, atol=0.001)
        assert_same_bits_in_any_batch(engine, INPUTS[:-1])


@pytest.mark.cudasim
@pytest.mark.parametrize(
    ("name", "quantization", "layout", "tolerance"),
    [
        ("xlm_roberta", "q0f16", (1, 1), 0.001),
        pytest.param("every_mode", "q0f32", (1, 1), 0.001, marks=large),
        pytest.param("qwen3", "q0f16", (1, 1), 0.001, marks=large),
        pytest.param("bert_reranker", "q0f32", (2, 2), 0.001, marks=large),
        pytest.param("bert", "q8", (1, 1), 0.01, marks=large),
    ],
)
def test_on_a_gpu(name, quantization, layout, tolerance, tmp_path):
    with engine_for(name, tmp_path, *layout, cudasim.open_device, quantization=quantization) as engine:
        np.testing.assert_allclose(*ours_and_theirs(engine, name), rtol=0, atol=tolerance)
        assert_same_bits_in_any_batch(engine, [INPUTS[0], INPUTS[5], INPUTS[10]])


@large
def test_a_compiled_folder_gives_the_same_bits(tmp_path):
    config = EngineConfig(model=str(tiny_pooling.every_mode(tmp_path / "model")))
    write_compiled_folder(config, usable_processors()[:1], tmp_path / "compiled")
    with engines.group(config.model) as original, engines.group(tmp_path / "compiled") as compiled:
        assert np.array_equal(*(pooling.answers(make(), tiny_pooling.TEXTS) for make in (original, compiled)))


def test_steps_have_no_padding(make_engine):
    engine = make_engine(prefill_chunk_size=100)
    (output,) = pooling.run(engine, pooling.request(INPUTS)).values()
    assert output.usage.prompt_tokens == engine.metrics()["prefill_tokens_sum"] == sum(map(len, INPUTS))
    assert "kv_pages" not in engine.metrics()


def test_a_full_step(make_engine):
    engine = make_engine(prefill_chunk_size=2048)
    (rows,) = pooling.rows(engine, pooling.request([[5] * 8] * 600))
    assert len({row.tobytes() for row in rows}) == 1


def test_an_aborted_request_harms_no_other(make_engine):
    engine = make_engine(prefill_chunk_size=64)
    (alone,) = pooling.rows(engine, pooling.request(INPUTS))
    engine.add_request(doomed := pooling.request(INPUTS))
    engine.step()
    outputs = []
    engine.on_outputs = outputs.extend
    engine.abort_request(doomed.id)
    assert [(each.choices[0].finish_reason, each.is_last) for each in outputs] == [("abort", True)]
    assert engine.empty() and engine.metrics()["waiting_sequences"] == 0
    assert np.array_equal(pooling.rows(engine, pooling.request(INPUTS))[0], alone)


@pytest.mark.parametrize(
    ("sent", "message"),
    [
        (pooling.request([]), "no input"),
        (pooling.request([[1], []]), "has 0 tokens"),
        (pooling.request([[1] * 201]), "has 201 tokens, and this model takes 1 to 200"),
        (pooling.request([[300]]), "outside the vocabulary"),
        (Request("text", [TokenData([1])]), "must be a PoolingInput"),
    ],
)
def test_bad_requests_change_nothing(make_engine, sent, message):
    engine = make_engine()
    with pytest.raises(RequestError, match=message):
        engine.add_request(sent)
    assert engine.empty()


def test_the_length_may_be_raised_to_the_models_positions(make_engine):
    assert make_engine(max_single_sequence_length=202).config.max_single_sequence_length == 202
    with pytest.raises(LoadError, match="may have 202 tokens"):
        make_engine(max_single_sequence_length=203)
