"""Vision encoders, on tiny random checkpoints."""

import json
import re
from itertools import pairwise

import numpy as np
import pytest

from deployments.cli.validate import validate
from deployments.settings.serve import ServeSettings
from engine_worker.checkpoints.model_config import read_model_config
from engine_worker.config import EngineConfig
from engine_worker.coord import ShardCoord
from engine_worker.errors import FixableError
from engine_worker.executor.model_runner import ModelRunner
from tests.support import engines, reference, tiny, tiny_vision
from tests.support.sizes import cases


def edit_json(path, edit):
    edit(content := json.loads(path.read_text()))
    tiny.write_json(path, content)


# Two ranks split the first one's heads. Those of the last cannot be split between groups, so each rank has them all.
@pytest.mark.parametrize(
    ("name", "stages", "ranks"), cases([("idefics3", 2, 2), ("llava", 1, 1), ("llava-siglip", 1, 2)], ("llava", 1, 1))
)
def test_agrees_with_transformers(name, stages, ranks, tmp_path):
    with engines.group(
        tiny_vision.write_checkpoint(tmp_path, name), stages, ranks, quantization="q0f32"
    ) as make_engine:
        engines.assert_matches_reference(make_engine(), reference.tiny_vision_case(name))


@pytest.mark.parametrize("tower", ["vision_tower.", "model.vision_tower.", "model.vision_tower.vision_model."])
def test_llava_as_later_versions_of_transformers_save_it(tower, tmp_path):
    def rename(weights):
        for name in list(weights):
            new = name.replace("vision_tower.vision_model.", tower)
            if tower.startswith("model."):
                new = new.replace("language_model.model", "model.language_model").replace("multi_", "model.multi_")
                new = new.replace("language_model.lm_head", "lm_head")
            weights[new] = weights.pop(name)

    own = tiny_vision.write_checkpoint(tmp_path, "llava", rename) / "preprocessor_config.json"
    tiny.write_json(tmp_path / "processor_config.json", {"image_processor": json.loads(own.read_text())})
    own.unlink()
    engine = engines.create(tmp_path, quantization="q0f32")
    engines.assert_matches_reference(engine, reference.tiny_vision_case("llava"))


def test_a_crop_has_the_same_bits_however_its_parts_are_sliced(tmp_path):
    config = EngineConfig(model=str(tiny_vision.write_checkpoint(tmp_path, "llava")), quantization="q0f32")
    runner = ModelRunner(config, ShardCoord(), engines.cpu(config))
    runner.load()
    runner.encoder.allocate(slots=3)
    pixels, parts = tiny_vision.random_crop("llava"), runner.model.config.vision.parts
    for slot, boundaries in enumerate([(0, parts), range(parts + 1), (0, 3, parts)]):
        runner.encoder.run(slot, tiny_vision.random_crop("llava", seed=1), range(2), None)  # which is then given up
        for start, stop in pairwise(boundaries):
            runner.encoder.run(slot, None if start else pixels, range(start, stop), None)
    whole, *sliced = np.split(runner.encoder.table.numpy(), 3)
    assert whole.std() > 0.1 and all(np.array_equal(each, whole) for each in sliced)


def test_validate_runs_the_encoder(tmp_path):
    def failure(edit_weights):
        folder = tiny_vision.write_checkpoint(tmp_path, "llava", edit_weights)
        return validate(ServeSettings(model=str(folder), quantization="q0f32")).failure

    assert failure(None) is None
    assert failure(lambda weights: weights["multi_modal_projector.linear_1.bias"].fill(np.nan)).stage == "inference"
    lost = failure(lambda weights: weights.pop("multi_modal_projector.linear_2.weight"))
    assert lost.stage == "weights" and "no tensor multi_modal_projector.linear_2.weight" in lost.cause


def test_a_config_that_leaves_out_its_defaults_as_llava_1_5_does(tmp_path):
    tower = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
    config = {
        "model_type": "llava",
        "torch_dtype": "float16",
        "text_config": {"model_type": "llama", "vocab_size": 32064, "max_position_embeddings": 4096},
        "vision_config": {"model_type": "clip_vision_model", "image_size": 336, "patch_size": 14, **tower},
    }
    tiny.write_json(tmp_path / "config.json", config)
    with pytest.raises(FixableError, match=re.escape("no preprocessor_config.json")):
        read_model_config(tmp_path)
    tiny.write_json(tmp_path / "preprocessor_config.json", {})
    model = read_model_config(tmp_path)
    assert (model.hidden_size, model.num_hidden_layers, model.dtype) == (4096, 32, "float16")
    assert (model.vision.embed_size, model.vision.layers, model.vision.image_token_id) == (576, 23, 32000)


@pytest.mark.parametrize(
    ("text", "window"),
    [
        ({"model_type": "mistral"}, 4096),
        ({"model_type": "mistral", "sliding_window": None}, None),
        ({"model_type": "qwen2", "sliding_window": None}, None),
        ({"model_type": "phi3"}, None),
    ],
)
def test_a_nested_window_that_is_left_out_differs_from_a_null_one(text, window, tmp_path):
    edit_json(tiny_vision.write_checkpoint(tmp_path, "llava") / "config.json", lambda c: c.update(text_config=text))
    assert {block.heads.window for block in engines.shards(read_model_config(tmp_path))[0].caches} == {window}


@pytest.mark.parametrize(
    ("name", "edit", "cause"),
    [
        ("llava", lambda config: config["vision_config"].update(model_type="pixtral"), "pixtral"),
        ("llava", lambda config: config["text_config"].update(model_type="gpt2"), "text_config.model_type is 'gpt2'"),
        ("llava", lambda config: config.update(projector_hidden_act="relu"), "projector_hidden_act"),
        ("llava", lambda config: config.update(vision_feature_layer=-5), "from -4 to 3"),
        ("llava", lambda config: config.update(image_token_index=300), "outside the vocabulary"),
        ("llava", lambda config: config.update(vision_config=[]), "vision_config must be an object"),
        ("idefics3", lambda config: config.update(scale_factor=3), "scale_factor must divide the 8 patches"),
        ("idefics3", lambda config: config["vision_config"].update(num_attention_heads=7), "num_attention_heads"),
    ],
)
def test_what_is_not_supported_is_refused(name, edit, cause, tmp_path):
    edit_json(tiny_vision.write_checkpoint(tmp_path, name) / "config.json", edit)
    with pytest.raises((ValueError, FixableError), match=cause):
        read_model_config(tmp_path)
