"""Model folders as people have them, sound and broken."""

import json
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from engine_worker.checkpoints.safetensors_files import SafetensorsReader
from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.compiler.weights import converted_weights
from engine_worker.config import EngineConfig
from engine_worker.errors import LoadError
from tests.support import engines, tiny


@pytest.fixture
def folder(tmp_path):
    return tiny.write_checkpoint(tmp_path / "my model")


def find(model):
    return find_checkpoint(EngineConfig(model=str(model)))


def answer(model):
    return engines.generate_one(engines.create(model), [1, 2, 3])


def edit_config(folder, **changes):
    tiny.write_json(folder / "config.json", tiny.CONFIG | changes)


def split_in_three(folder):
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    weight_map = {name: f"model-{number % 3}.safetensors" for number, name in enumerate(weights)}
    for file in set(weight_map.values()):
        save_file({name: weights[name] for name in weights if weight_map[name] == file}, folder / file)
    tiny.write_json(folder / "model.safetensors.index.json", {"weight_map": weight_map})
    save_file({name: -weight for name, weight in weights.items()}, folder / "consolidated.safetensors")


def test_several_weight_files_and_a_stray_one(folder):
    expected = answer(folder)
    split_in_three(folder)
    assert answer(folder) == expected


def test_an_index_left_over_from_an_earlier_save(folder):
    expected = answer(folder)
    tiny.write_json(folder / "model.safetensors.index.json", {"weight_map": {"lm_head.weight": "gone.safetensors"}})
    assert answer(folder) == expected


def test_files_with_a_byte_order_mark_crlf_and_nulls(folder):
    expected = answer(folder)
    edit_config(folder, rope_scaling=None, hidden_act=None, quantization_config=None)
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert answer(folder / "config.json") == expected


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_reading_a_rectangle_that_reaches_past_the_end(tmp_path, dtype):
    save_file({"w": np.arange(12).reshape(3, 4).astype(dtype)}, tmp_path / "w.safetensors")
    part = SafetensorsReader([tmp_path / "w.safetensors"]).read("w", (3, 4), range(1, 4), range(2, 4))
    assert (part.dtype, part.tolist()) == (np.float32, [[6, 7], [10, 11], [0, 0]])


def test_every_spelling_of_rope_scaling_reads_alike(folder):
    spellings = [
        {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **tiny.LLAMA3_ROPE}},
        {"rope_theta": 5e5, "rope_scaling": {"type": "llama3", **tiny.LLAMA3_ROPE}},
        {"rope_theta": None, "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **tiny.LLAMA3_ROPE}},
    ]
    for spelling in spellings:
        edit_config(folder, **spelling)
        assert find(folder).model.rope_parameters.model_dump(exclude_unset=True) == {
            "rope_type": "llama3",
            "rope_theta": 5e5,
            **tiny.LLAMA3_ROPE,
        }


def test_generation_defaults(folder):
    tiny.write_json(folder / "generation_config.json", {"eos_token_id": [257, 46], "temperature": 0.6, "top_p": None})
    defaults = find(folder).default_generation
    assert (defaults.stop_token_ids, defaults.temperature, defaults.top_p) == ((257, 46), 0.6, 1.0)


def test_an_answer_ends_at_whichever_of_several_end_tokens_comes_first(folder):
    tokens = answer(folder).tokens
    tiny.write_json(folder / "generation_config.json", {"eos_token_id": [257, tokens[5], tokens[3]]})
    stopped = engines.generate_one(engines.create(folder), [1, 2, 3], ignore_eos=False)
    end = min(map(tokens.index, (tokens[5], tokens[3])))
    assert (stopped.tokens, stopped.finish_reason) == (tokens[: end + 1], "stop")


def test_converting_holds_only_a_part_of_a_matrix(tmp_path):
    checkpoint = find(tiny.write_checkpoint(tmp_path, vocab_size=100_000, tie_word_embeddings=True))
    (model,) = engines.shards(checkpoint.model, quantization="q4")
    tracemalloc.start()
    converted_weights(model.parameters, checkpoint.reader(), tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "model.safetensors").stat().st_size / 2


def lose_a_file(folder):
    split_in_three(folder)
    (folder / "model-1.safetensors").unlink()


def store_as_integers(weights):
    weights["lm_head.weight"] = weights["lm_head.weight"].astype(np.int8)


def truncate_weights(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-100])


@pytest.mark.parametrize(
    ("damage", "stage", "cause"),
    [
        (lambda f: (f / "config.json").unlink(), "model discovery", "config.json"),
        (lambda f: (f / "config.json").write_text("{,}"), "model discovery", "config.json is not valid JSON"),
        (lambda f: (f / "config.json").write_text(json.dumps([])), "model discovery", "JSON object"),
        (lambda f: edit_config(f, model_type="gpt2"), "model discovery", "model_type.*'gpt2'"),
        (lambda f: edit_config(f, rope_scaling={"type": "dynamic"}), "model discovery", "'dynamic'"),
        (lambda f: edit_config(f, transformers_weights="ema.safetensors"), "model discovery", "'ema.safetensors'"),
        (lambda f: edit_config(f, mlp_bias=True), "model discovery", "mlp_bias"),
        (lambda f: edit_config(f, quantization_config={"bits": 4}), "model discovery", "already quantized"),
        (lambda f: edit_config(f, vocab_size=301), "weights", "embed_tokens.weight has the shape"),
        (lambda f: tiny.write_checkpoint(f, lambda w: w.pop("lm_head.weight")), "weights", "no tensor lm_head"),
        (lambda f: edit_config(f, vocab_size=10**11), "weights", "GB is free"),
        (lambda f: tiny.write_checkpoint(f, store_as_integers), "weights", "type I8, which is not supported"),
        (lose_a_file, "weights", "model-1.safetensors"),
        (truncate_weights, "weights", "model.safetensors is damaged"),
        (lambda f: (f / "tokenizer.json").write_text("{}"), "tokenizer", "tokenizer.json"),
    ],
)
def test_a_broken_folder_names_the_stage_and_the_cause(folder, damage, stage, cause):
    damage(folder)
    with pytest.raises(LoadError, match=cause) as raised:
        engines.create(folder)
    assert raised.value.stage == stage


def test_a_missing_folder_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(LoadError, match="neither a folder"):
        find(tmp_path / "absent")


def test_a_missing_gguf_file_is_named(tmp_path):
    with pytest.raises(LoadError, match=r"has no GGUF file for model-Q4_K_M\.gguf"):
        find(tmp_path / "model-Q4_K_M.gguf")
