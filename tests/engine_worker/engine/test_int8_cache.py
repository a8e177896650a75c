"""`kv_cache_dtype=int8`, against Transformers and against the same promises as the default cache."""

import numpy as np
import pytest

from engine_worker.compiler.compiled_folder import write_compiled_folder
from engine_worker.compiler.targets import target_named
from engine_worker.config import EngineConfig
from engine_worker.devices.cpu import CpuDevice
from engine_worker.errors import FixableError, LoadError
from tests.support import engines, reference, tiny
from tests.support.families import FAMILIES, latent

INT8 = {"kv_cache_dtype": "int8", "quantization": "q8", "mode": "local"}
PROMPT = tiny.random_tokens(300) + list(b"abbaab" * 4)
OPTIONS = {"temperature": 1.0, "seed": 7, "logit_bias": dict.fromkeys(b"ab", 30), "max_tokens": 20, "top_logprobs": 3}


def error(engine, case):
    """In the logprobs of the reference's two likeliest tokens, with the reference's own tokens as context."""
    prompts = [case["prompt"] + case["tokens"][:known] for known in range(len(case["tokens"]))]
    answers = engines.generate(engine, *(engines.request(each, max_tokens=1, top_logprobs=20) for each in prompts))
    pairs = zip((dict(each.logprobs[0]["top_logprobs"]) for (each,) in answers), case["top_logprobs"], strict=True)
    return np.mean([abs(ours[token] - value) for ours, expected in pairs for token, value in expected[:2]])


def assert_rounds_about_as_much_as_the_weights(model, case):
    plain, narrow = engines.create(model, quantization="q8", mode="local"), engines.create(model, **INT8)
    print(error(narrow, case), error(plain, case))
    assert error(narrow, case) < 2 * error(plain, case)
    assert narrow.shard_fingerprint != plain.shard_fingerprint


def test_it_stays_near_transformers(tiny_model):
    assert_rounds_about_as_much_as_the_weights(tiny_model, reference.TINY_CASES["plain"])


@pytest.mark.large
@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in latent.FAMILIES])
def test_so_do_the_other_families(name, tmp_path):
    assert_rounds_about_as_much_as_the_weights(FAMILIES[name].write(tmp_path), reference.family_case(name))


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
    with pytest.raises(LoadError, match=r"has no .* kv_cache_dtype auto"):
        engines.create(folder)


def test_it_is_refused_where_there_is_none(tiny_model, tmp_path):
    with pytest.raises(LoadError, match=r"not for the quantization q0f16.*leave kv_cache_dtype out"):
        engines.create(tiny_model, **INT8 | {"quantization": "q0f16"})
    with pytest.raises(LoadError, match="latent attention has no cache of int8"):
        engines.create(next(iter(latent.FAMILIES.values())).write(tmp_path), **INT8)
    with pytest.raises(FixableError, match="not for a GPU"):
        target_named("sm_90").formats("q8", "int8")
