"""The settings that name LoRA adapters."""

import json

import pytest

from deployments.launch.versions import group_version
from deployments.settings.llm_configs import own_settings
from deployments.settings.serve import ServeSettings
from tests.support.adapters import write_adapter


@pytest.fixture(scope="module")
def adapter(tiny_model, tmp_path_factory):
    return write_adapter(tmp_path_factory.mktemp("a=b"), tiny_model, r=24)


def pinned(model, **settings):
    return ServeSettings(model=str(model), served_model_name="base", **settings).pinned()


def test_every_spelling_gives_the_same_and_makes_room(tiny_model, adapter, monkeypatch):
    monkeypatch.chdir(adapter.parent)
    entry = {"name": "sql", "path": str(adapter), "base_model_name": "any"}
    forms = [f"sql={adapter}", [f"sql={adapter.name}/"], [json.dumps(entry)], json.dumps([entry]), [entry]]
    first, *others = (pinned(tiny_model, lora_modules=each) for each in forms)
    assert (first.enable_lora, first.max_lora_rank, first.lora_modules[0].address) == (True, 24, str(adapter))
    assert all(each.lora_modules == first.lora_modules for each in [*others, first.pinned()])


def test_adapters_belong_to_one_model_and_adding_one_restarts_no_shard(tiny_model, adapter):
    other = {"model": str(tiny_model), "lora_modules": [f"b={adapter}"]}
    plain = {"model": str(tiny_model), "served_model_name": "plain"}
    models = pinned(tiny_model, lora_modules=f"a={adapter}", other_models=[other, plain]).each_model()
    assert [[module.adapter.name for module in each.lora_modules] for each in models] == [["a"], ["b"], []]
    assert [each.enable_lora for each in models] == [True, True, False]
    one, two = (pinned(tiny_model, lora_modules=[f"{name}={adapter}" for name in names]) for names in ("a", "ab"))
    assert group_version(one) == group_version(two)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"lora_modules": ["{}"]}, "NAME=PATH"),
        ({"lora_modules": ["={}"]}, "an adapter's name"),
        ({"lora_modules": ["a={}", "a={}"]}, "the name 'a' is taken"),
        ({"lora_modules": ["base={}"]}, "the name 'base' is taken"),
        ({"lora_modules": ["a={}/.."]}, "the adapter 'a' cannot be served: .* has no adapter_config.json"),
        ({"lora_modules": ["a={}"], "enable_lora": False}, "enable_lora is off"),
        ({"lora_modules": ["a={}"], "max_lora_rank": 16}, "its rank is 24, and max_lora_rank is 16"),
        ({"lora_modules": [], "lora_folder": "/no/such/folder"}, "lora_folder cannot be served: .*No such file"),
    ],
)
def test_refusals(tiny_model, adapter, settings, cause):
    modules = [each.format(adapter if "=" in each else "folder") for each in settings["lora_modules"]]
    with pytest.raises(ValueError, match=cause):
        pinned(tiny_model, **settings | {"lora_modules": modules})


def test_ray_serve_llms_config():
    lora = {"dynamic_lora_loading_path": "s3://a/b", "max_num_adapters_per_replica": 16}
    options = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 32}
    config = {"model_loading_config": {"model_id": "m"}, "lora_config": lora, "engine_kwargs": options}
    settings = ServeSettings(**own_settings({"llm_configs": [config]}))
    assert (settings.lora_folder, settings.max_loras, settings.max_lora_rank) == ("s3://a/b", 2, 32)
