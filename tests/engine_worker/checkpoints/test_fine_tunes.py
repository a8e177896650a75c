"""A fine-tuned folder gives what Transformers and PEFT give from it, or a message that names the cause."""

import shutil

import numpy as np
import pytest

from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.compiler.compiled_folder import write_compiled_folder
from engine_worker.config import EngineConfig
from engine_worker.devices.cpu import CpuDevice
from engine_worker.errors import LoadError
from engine_worker.quantization.quantize import as_floats
from engine_worker.text.tokenizer import Tokenizer
from tests.support import engines, mlc, reference, tiny, tiny_vision
from tests.support.adapters import EMBEDDING, HEAD, write_adapter
from tests.support.buckets import S3, serving_store
from tests.support.families import FAMILIES
from tests.support.fine_tunes import FINE_TUNES, PROMPT, TIED
from tests.support.hub import COMMIT, serving_hub

EXACT = {"quantization": "q0f32"}


def find(model, **settings):
    config = EngineConfig(model=str(model), **settings)
    return find_checkpoint(config).as_stored(config.cache_root)


def assert_answers_as(name, engine):
    engines.assert_matches_reference(engine, reference.fine_tune_case(name) | {"prompt": PROMPT})


@pytest.mark.parametrize("name", FINE_TUNES)
def test_logprobs_are_those_of_transformers_and_peft(tmp_path, caplog, name):
    # Transformers gives so short a prompt LongRoPE's short factors, as a short context does here.
    assert_answers_as(name, engines.create(FINE_TUNES[name](tmp_path), max_single_sequence_length=256, **EXACT))
    assert "not used" not in caplog.text


@pytest.mark.parametrize("name", ["trained head", "adapted embeddings"])
@pytest.mark.large
def test_on_two_by_two_shards(tmp_path, name):
    with engines.group(FINE_TUNES[name](tmp_path), stages=2, ranks=2, **EXACT) as make_engine:
        assert_answers_as(name, make_engine())


@pytest.mark.parametrize("name", ["trained head", "resized"])
def test_a_compiled_folder_keeps_the_fine_tune(tmp_path, name):
    config = EngineConfig(model=str(FINE_TUNES[name](tmp_path / "source")), **EXACT)
    write_compiled_folder(config, CpuDevice(1).targets[:1], tmp_path / "compiled")
    shutil.rmtree(tmp_path / "source")
    assert_answers_as(name, engines.create(tmp_path / "compiled"))


def test_a_head_stays_tied_until_one_weight_differs(tmp_path):
    def copy(weights, change=0):
        weights[HEAD] = weights[EMBEDDING].copy()
        weights[HEAD][-1, -1] += change

    for change, is_tied in ((0, True), (1e-3, False)):
        tiny.write_checkpoint(tmp_path, lambda weights, by=change: copy(weights, by), vocab_size=2500, **TIED)
        assert [find(tmp_path).model.tie_word_embeddings for _ in range(2)] == [is_tied] * 2


def test_a_changed_adapter_is_not_served_from_the_cache(tiny_model, tmp_path):
    def answer(**options):
        return engines.generate_one(engines.create(write_adapter(tmp_path, tiny_model, **options)), PROMPT)

    first = answer()
    assert answer(lora_alpha=16) != first != answer(seed=1) and answer() == first


def test_an_adapter_on_a_four_bit_base_is_added_to_its_exact_values(tiny_model, tmp_path):
    base = find(mlc.write_folder(tmp_path / "base", "q4f16_1"))
    merged = find(write_adapter(tmp_path / "lora", tiny_model, base_model_name_or_path=str(base.folder)))
    name, whole = "model.layers.1.mlp.up_proj.weight", ((160, 96), range(160), range(96))
    factors = merged.adapter.low_rank(name)
    expected = as_floats(base.reader().read(name, *whole)) + 2 * factors.b @ factors.a
    assert np.allclose(merged.reader().read(name, *whole), expected, atol=1e-6)
    assert (base.quantization, merged.quantization) == ("q4", None)


def test_an_adapters_own_tokenizer_and_defaults_come_before_the_bases(tmp_path):
    base = tiny.write_checkpoint(tmp_path / "base")
    (base / "chat_template.jinja").write_text("the base's")
    folder = write_adapter(tmp_path / "lora", base)
    assert find(folder).folder == base
    tiny.write_json(folder / "tokenizer_config.json", {"eos_token": "<|end|>", "chat_template": "its own"})
    tiny.write_json(folder / "generation_config.json", {"eos_token_id": 258})
    tiny.write_json(folder / "config.json", tiny.CONFIG | {"quantization_config": {"quant_method": "bitsandbytes"}})
    checkpoint = find(folder)
    assert Tokenizer(checkpoint.folder).encode("<|end|>", add_special_tokens=False) == [258]
    assert checkpoint.default_generation.stop_token_ids == (258,)
    assert not (checkpoint.folder / "chat_template.jinja").exists()


def test_an_adapter_on_the_hub_is_pinned_with_its_base(tiny_model, tmp_path, monkeypatch):
    folder = write_adapter(tmp_path / "lora", tiny_model, base_model_name_or_path="owner/tiny")
    tiny.write_checkpoint(folder, lambda weights: weights[HEAD].fill(0))  # as Transformers does, these are ignored
    with serving_hub(tiny_model, tmp_path, monkeypatch) as hub:
        hub.others["owner/lora"] = folder
        pinned = find("owner/lora").pinned
        assert pinned == {"model": "HF://owner/lora", "revision": f"{COMMIT}:{COMMIT}"}
        hub.commit = "d" * 40
        assert find(**pinned).pinned == pinned
        assert_answers_as("adapter", engines.create(**pinned, **EXACT))
        (folder / "model.safetensors").unlink()
        assert find(folder).pinned == {"model": str(folder), "revision": f":{hub.commit}"}
        assert find(folder, revision=f":{COMMIT}").base.snapshot.version == COMMIT


def test_an_adapter_and_its_base_in_a_bucket(tiny_model, tmp_path, monkeypatch):
    with serving_store(S3, tmp_path, monkeypatch) as store:
        store.upload(tiny_model)
        store.upload(write_adapter(tmp_path / "lora", tiny_model, base_model_name_or_path=store.address), "lora")
        assert_answers_as("adapter", engines.create(**find(f"s3://{store.bucket}/lora").pinned, **EXACT))


def rename_a_layer(weights):
    for name in [name for name in weights if ".layers.2." in name]:
        weights[name.replace(".layers.2.", ".layers.3.")] = weights.pop(name)


def widen(weights):
    weights["base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"] = np.ones((4, 128), np.float32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"base_model_name_or_path": "/trainer/base"}, "base was not found: '/trainer/base'.*base_model_name_or_path"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"edit_weights": rename_a_layer}, r"does not have: 'model.layers.3.mlp.down_proj.weight'.* and 3 more"),
        ({"edit_weights": widen}, r"adapter's .*q_proj.weight has the shape \[192, 128\]"),
        ({"use_dora": True}, "DoRA"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(tiny_model, tmp_path, options, message):
    with pytest.raises(LoadError, match=message):
        engines.create(write_adapter(tmp_path, tiny_model, **options))


def test_an_adapter_of_an_adapter_is_refused(tiny_model, tmp_path):
    first = write_adapter(tmp_path / "first", tiny_model)
    with pytest.raises(LoadError, match="holds an adapter too"):
        find(write_adapter(tmp_path / "second", tiny_model, base_model_name_or_path=str(first)))


def test_unused_tensors_are_reported_at_every_start_unless_harmless(tmp_path, caplog):
    extra = ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.0.mlp.up_proj.bias", "v_head.weight"]
    tiny.write_checkpoint(tmp_path, lambda weights: weights.update(dict.fromkeys(extra, np.ones(3, np.float32))))
    for _ in range(2):
        engines.create(tmp_path)
    assert caplog.text.count(f"are not used: {extra[1]!r}, {extra[2]!r}\n") == 2


@pytest.mark.parametrize("name", [*FAMILIES, *tiny_vision.CONFIGS])
def test_nothing_is_reported_of_a_familys_usual_checkpoint(tmp_path, caplog, name):
    checkpoint = find(
        FAMILIES[name].write(tmp_path) if name in FAMILIES else tiny_vision.write_checkpoint(tmp_path, name)
    )
    checkpoint.report_weights(checkpoint.reader())
    assert "not used" not in caplog.text
