import json
from pathlib import Path

import pytest
import typer
from pydantic import ValidationError
from ray.serve.scripts import convert_args_to_dict
from typer.testing import CliRunner

from deployments import app
from deployments.cli import flags
from deployments.settings.serve import ServeSettings
from engine_worker.config import EngineConfig
from tests.support import quantized


class WithLists(ServeSettings):
    hosts: list[str] = ["*"]  # noqa: RUF012
    paths: tuple[str, ...] | None = None


@pytest.fixture
def from_flags(monkeypatch):
    monkeypatch.setattr(flags, "ServeSettings", WithLists)
    app = typer.Typer()
    parsed = []

    @app.command()
    @flags.takes_settings(*WithLists.model_fields)
    def command(**settings):
        parsed.append(WithLists(**settings))

    def parse(*arguments):
        result = CliRunner().invoke(app, ["m", *arguments], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return parsed.pop()

    return parse


def from_serve_run(*arguments):
    return WithLists.model_validate(convert_args_to_dict(("model=m", *arguments)))


def test_flags_that_are_not_given_stay_unset(from_flags):
    settings = from_flags("--no-enable-tracing")
    assert settings == WithLists(model="m", enable_tracing=False)
    assert settings.model_fields_set == {"model", "enable_tracing"}


def test_lists_are_repeated_or_json(from_flags):
    assert from_flags("--hosts", "a", "--hosts", '["b", "c"]').hosts == ["a", "b", "c"]
    assert from_flags("--hosts", "[]", "--paths", "a").model_dump(include={"hosts", "paths"}) == {
        "hosts": [],
        "paths": ("a",),
    }
    settings = from_serve_run('hosts=["a", "b"]', "paths=c")
    assert (settings.hosts, settings.paths) == (["a", "b"], ("c",))
    with pytest.raises(ValidationError, match=r"hosts: \[a,b\] is not a JSON list"):
        from_serve_run("hosts=[a,b]")


def test_overrides_set_engine_settings_and_survive_a_dump(from_flags):
    text = "max_total_seq_length=512; context_window_size=256;prefix_cache_mode=disable;opt=None;spec_tree_width=1;"
    expected = EngineConfig(
        model="m", max_total_sequence_length=512, max_single_sequence_length=256, prefix_cache_mode="disable"
    )
    for settings in (from_flags("--overrides", text), from_serve_run(f"overrides={text}")):
        assert settings.engine_config().model_dump() == expected.model_dump()
        assert WithLists(**settings.model_dump()).model_dump() == settings.model_dump()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--overrides", "max_num_seq=4"], "'max_num_seq=4' is not an engine setting"),
        (["--overrides", "max_num_sequence"], "key=value"),
        (["--overrides", "max_num_sequence=many"], "max_num_sequence"),
        (["--overrides", "max_num_sequence=4", "--max-num-sequence", "8"], "max_num_sequence is given twice"),
        (["--overrides", "prefill_mode=chunked"], "prefill_mode: 'chunked' is not supported"),
        (["--spec-tree-width", "2"], "spec_tree_width: 2 is not supported"),
        (["--additional-models", "draft,draft.so"], "additional_models is only for small_draft"),
        (["--speculative-mode", "small_draft"], "needs a draft model"),
        (["--embedding-model-lib", "bert"], "embedding_model_lib"),
        (["--replicas", "0"], "replicas"),
        (["--replicas", "0-0"], "replicas"),
        (["--replicas", "3-2"], "a range such as 1-4"),
        (["--other-models", '{"model": "b", "api_key": "k"}'], "api_key is for the whole application"),
    ],
)
def test_refusals_name_the_setting(from_flags, arguments, message):
    with pytest.raises(ValidationError, match=message):
        from_flags(*arguments)


def test_replicas_are_a_number_or_a_range(from_flags):
    assert from_flags("--replicas", "2-5").replica_range == (2, 5)
    assert from_flags("--replicas", "0-2").replica_range == (0, 2)
    assert ServeSettings(model="m", replicas=3).replica_range == (3, 3)


def test_other_models_take_the_first_ones_settings_but_not_its_name_or_key(from_flags):
    third = '{"model": "c", "quantization": "q8", "replicas": "1-4"}'
    options = ["--quantization", "q4", "--replicas", "2", "--served-model-name", "first", "--api-key", "secret"]
    models = from_flags(*options, "--other-models", "b", "--other-models", third).each_model()
    assert [(each.model, each.served_model_name, each.quantization, each.replicas) for each in models] == [
        ("m", "first", "q4", "2"),
        ("b", None, "q4", "2"),
        ("c", None, "q8", "1-4"),
    ]
    assert {(each.most_groups, each.api_key) for each in models} == {(8, None)}


def test_pinning_several_models_twice_changes_nothing(tiny_model):
    other = {"model": str(tiny_model), "served_model_name": "small", "quantization": "q4"}
    pinned = ServeSettings(model=str(tiny_model), other_models=[other], api_key="secret").pinned()
    assert ServeSettings(**pinned.model_dump()).pinned().model_dump() == pinned.model_dump()
    assert [each.quantization for each in pinned.each_model()] == [None, "q4"] and pinned.api_key == "secret"
    with pytest.raises(ValueError, match="same name"):
        ServeSettings(model=str(tiny_model), other_models=[str(tiny_model)]).pinned()


@pytest.mark.parametrize("name", ["api_key", "metrics_key"])
def test_serve_takes_a_key_only_from_the_environment(name, tiny_model, monkeypatch):
    with pytest.raises(ValueError, match=f"set SHARDSERVE_{name.upper()}") as raised:
        app.build({"model": str(tiny_model), name: "secret"})
    assert "secret" not in str(raised.value)
    monkeypatch.setenv(f"SHARDSERVE_{name.upper()}", "secret")
    settings = ServeSettings(model=str(tiny_model)).with_keys().pinned()
    assert (getattr(settings, name), getattr(settings.each_model()[0], name)) == ("secret", None)


def test_the_json_of_a_default_mlc_engine_config_is_accepted():
    unset = """model_lib mode tensor_parallel_shards pipeline_parallel_stages opt gpu_memory_utilization
        max_num_sequence max_total_sequence_length max_single_sequence_length prefill_chunk_size sliding_window_size
        attention_sink_size max_history_size kv_state_kind prefix_cache_max_num_recycling_seqs"""
    fixed = {"additional_models": [], "kv_cache_page_size": 16, "speculative_mode": "disable", "spec_draft_length": 0}
    fixed |= {"spec_tree_width": 1, "prefix_cache_mode": "radix", "prefill_mode": "hybrid", "verbose": True}
    text = json.dumps({"model": "m"} | dict.fromkeys(unset.split()) | fixed)
    assert EngineConfig.model_validate_json(text).model_dump() == EngineConfig(model="m").model_dump()


def test_vllms_key_variable_guards_the_server_too(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    assert ServeSettings(model="m").with_keys().api_key == "theirs"
    assert ServeSettings(model="m", api_key="flag").with_keys().api_key == "flag"
    monkeypatch.setenv("VLLM_API_KEY", "")
    with pytest.raises(ValueError, match="VLLM_API_KEY is empty"):
        ServeSettings(model="m").with_keys()
    monkeypatch.setenv("SHARDSERVE_API_KEY", "ours")
    assert ServeSettings(model="m").with_keys().api_key == "ours"


def test_an_alias_belongs_to_one_model(tiny_model):
    other = {"model": str(tiny_model), "served_model_name": "b"}
    settings = ServeSettings(model=str(tiny_model), model_aliases=["a"], other_models=[other])
    assert [each.model_aliases for each in settings.pinned().each_model()] == [["a"], []]
    with pytest.raises(ValueError, match="same name"):
        settings.model_copy(update={"model_aliases": ["b"]}).pinned()


def test_serves_further_autoscaling_options(from_flags):
    settings = from_flags("--replicas", "0-2", "--autoscaling-config", '{"downscale_delay_s": 5}')
    assert settings.autoscaling_config == {"downscale_delay_s": 5}
    for name, value in (("downscale_dealy_s", 5), ("max_replicas", 3), ("initial_replicas", 3)):
        with pytest.raises(ValidationError, match=name):
            from_flags("--replicas", "0-2", "--autoscaling-config", json.dumps({name: value}))


def test_dtype_is_the_format_unless_the_model_or_a_setting_has_one(tiny_model, tmp_path):
    assert ServeSettings(model=str(tiny_model), dtype="bfloat16").pinned().quantization == "q0bf16"
    assert ServeSettings(model=str(tiny_model), dtype="bfloat16", quantization="q4").pinned().quantization == "q4"
    packed = quantized.write_checkpoint(tmp_path, "awq", quantized.cases()["awq"]["quantization_config"])
    assert ServeSettings(model=str(packed), dtype="float16").pinned().quantization is None
    compiled = Path(__file__).parents[2] / "reference" / "compiled-format-1"
    assert ServeSettings(model=str(compiled), dtype="float16").pinned().quantization is None
