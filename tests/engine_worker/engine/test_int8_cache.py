"""`kv_cache_dtype=int8`, against float32 and against the same promises as the default cache."""

import numpy as np
import pytest

from deployments.settings.serve import ServeSettings
from engine_worker.compiler.compiled_folder import write_compiled_folder
from engine_worker.compiler.targets import target_named
from engine_worker.config import EngineConfig
from engine_worker.devices.cpu import CpuDevice
from engine_worker.errors import FixableError, LoadError
from tests.support import engines, tiny
from tests.support.families import FAMILIES, latent

INT8 = {"kv_cache_dtype": "int8", "quantization": "q8", "mode": "local"}
PROMPT = tiny.random_tokens(300) + list(b"abbaab" * 4)
OPTIONS = {"temperature": 1.0, "seed": 7, "logit_bias": dict.fromkeys(b"ab", 30), "max_tokens": 20, "top_logprobs": 3}


def assert_rounds_about_as_much_as_the_weights(model):
    """By the median error over many positions, since a token that goes to another expert changes by far more."""
    formats = {"quantization": "q0f32"}, {"quantization": "q8"}, INT8
    three = [engines.create(model, **{"mode": "local"} | each) for each in formats]
    choices = (engines.generate_one(engine, PROMPT[:150], max_tokens=1, prompt_logprobs=True) for engine in three)
    exact, plain, narrow = (np.array([each["logprob"] for each in choice.prompt_logprobs]) for choice in choices)
    assert len(exact) == 149 and np.median(abs(narrow - exact)) < 2 * np.median(abs(plain - exact))
    assert len({engine.shard_fingerprint for engine in three}) == 3


def test_it_stays_near_float32(tiny_model):
    assert_rounds_about_as_much_as_the_weights(tiny_model)


@pytest.mark.large
@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in latent.FAMILIES])
def test_so_do_the_other_families(name, tmp_path):
    assert_rounds_about_as_much_as_the_weights(FAMILIES[name].write(tmp_path))


def test_the_answer_depends_on_no_batch_chunk_cache_hit_or_draft(tiny_model):
    alone = engines.generate_one(engines.create(tiny_model, **INT8), PROMPT, **OPTIONS)
    engine = engines.create(tiny_model, **INT8, prefill_chunk_size=37, speculative_mode="ngram", spec_draft_length=5)
    other = engines.request(tiny.random_tokens(200, seed=1), max_tokens=20)
    assert engines.generate(engine, other, engines.request(PROMPT, **OPTIONS))[1] == [alone]
    assert engines.generate_one(engine, PROMPT, **OPTIONS) == alone
    metrics = engine.metrics()
    assert 0 < metrics["accepted_tokens_sum"] < metrics["draft_tokens_sum"]
    assert metrics["prefill_tokens_sum"] < 200 + 2 * len(PROMPT)


def test_a_folder_that_is_compiled_for_it_needs_no_compiler(tiny_model, tmp_path, monkeypatch):
    expected, folder = engines.generate_one(engines.create(tiny_model, **INT8), PROMPT), tmp_path / "compiled"
    write_compiled_folder(EngineConfig(model=str(tiny_model), **INT8), CpuDevice(1).targets[:1], folder)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty cache"))
    assert engines.generate_one(engines.create(folder, **INT8), PROMPT) == expected
    assert ServeSettings(model=str(folder)).pinned().kv_cache_dtype == "int8"
    with pytest.raises(LoadError, match="and kv_cache_dtype int8, and has no"):
        engines.create(folder, kv_cache_dtype="auto")


def test_it_is_refused_where_there_is_none(tiny_model, tmp_path):
    with pytest.raises(LoadError, match=r"not for the quantization q0f16.*set kv_cache_dtype to auto"):
        engines.create(tiny_model, **INT8 | {"quantization": "q0f16"})
    with pytest.raises(LoadError, match="latent attention has no cache of int8"):
        engines.create(next(iter(latent.FAMILIES.values())).write(tmp_path), **INT8)
    with pytest.raises(FixableError, match="not for a GPU"):
        target_named("sm_90").formats("q8", "int8")
