"""`build` with the arguments of Ray Serve LLM's `build_openai_app`."""

import json
from typing import Any

import pytest
import yaml
from pydantic import BaseModel
from ray.serve.config import AutoscalingConfig

from deployments import app
from deployments.settings.llm_configs import own_settings
from deployments.settings.serve import ServeSettings

QWEN = {
    "model_loading_config": {"model_id": "qwen-0.5b", "model_source": "Qwen/Qwen2.5-0.5B-Instruct"},
    "accelerator_type": "A10",
    "deployment_config": {
        "autoscaling_config": {"min_replicas": 0, "max_replicas": 2, "target_ongoing_requests": 32},
        "max_ongoing_requests": 64,
    },
    "engine_kwargs": {"tensor_parallel_size": 2, "max_model_len": 8192, "trust_remote_code": True},
    "runtime_env": {"env_vars": {"VLLM_USE_V1": "1"}},
}
QWEN_SETTINGS = {
    "model": "Qwen/Qwen2.5-0.5B-Instruct",
    "served_model_name": "qwen-0.5b",
    "accelerator_type": "A10G",
    "replicas": "0-2",
    "target_ongoing_requests": 32,
    "tensor_parallel_shards": 2,
    "max_single_sequence_length": 8192,
}


class LLMConfig(BaseModel):
    """Ray's own cannot be imported without vLLM."""

    model_loading_config: Any
    accelerator_type: str | None = None
    deployment_config: dict[str, Any] = {}
    engine_kwargs: dict[str, Any] = {}
    runtime_env: dict[str, Any] | None = None
    callback_config: dict[str, Any] = {"callback_class": "CallbackBase"}


def models(args):
    return [each.model_dump(exclude_defaults=True) for each in ServeSettings(**own_settings(args)).each_model()]


def one(**config):
    return {"llm_configs": [{"model_loading_config": {"model_id": "m"}} | config]}


def test_a_config_is_a_dict_an_object_or_a_file(tmp_path, caplog):
    (path := tmp_path / "qwen.yaml").write_text(yaml.safe_dump(QWEN))
    for configs in ([QWEN], [LLMConfig(**QWEN)], [path], [str(path)], str(path), json.dumps([QWEN])):
        caplog.clear()
        assert models({"llm_configs": configs}) == [QWEN_SETTINGS]
    assert {message.split(": ")[1] for message in caplog.messages} == {
        "llm_configs[0].engine_kwargs.trust_remote_code",
        "llm_configs[0].deployment_config.max_ongoing_requests",
        "llm_configs[0].runtime_env",
    }


def test_models_share_only_the_settings_beside_them():
    second = {"model_loading_config": {"model_id": "a/b"}, "deployment_config": {"graceful_shutdown_timeout_s": 5}}
    args = {"llm_configs": [QWEN, second], "max_model_len": "1K", "ingress_deployment_config": {"num_replicas": 2}}
    wide = {"grace_period_s": 5, "ingress_replicas": 2}
    plain = {"model": "a/b", "served_model_name": "a/b", "max_single_sequence_length": 1024}
    assert models(args) == [QWEN_SETTINGS | wide, plain | wide]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"deployment_config": {"num_replicas": 3}}, {"replicas": "3"}),
        ({"deployment_config": {"num_replicas": "auto"}}, {"replicas": "1-100"}),
        (
            {"deployment_config": {"autoscaling_config": AutoscalingConfig(max_replicas=4, downscale_delay_s=5)}},
            {"replicas": "1-4", "autoscaling_config": {"downscale_delay_s": 5}},
        ),
        ({"accelerator_config": {"kind": "cpu"}, "lora_config": None}, {"device": "cpu"}),
        (
            {"placement_group_config": {"bundles": [{"CPU": 2, "GPU": 1}] * 2, "strategy": "PACK"}},
            {"device": "cuda", "cpus_per_shard": 2},
        ),
        ({"engine_kwargs": {"enable_prefix_caching": False}}, {"prefix_cache_mode": "disable"}),
        ({"engine_kwargs": {"disable_log_requests": True, "enable_sleep_mode": False, "quantization": None}}, {}),
        ({"engine_kwargs": {"mode": "local"}}, {"mode": "local"}),
        (
            {"model_loading_config": {"model_id": "m", "model_source": {"bucket_uri": "s3://b/m"}}},
            {"model": "s3://b/m"},
        ),
    ],
)
def test_each_part_of_a_config(config, expected):
    assert models(one(**config)) == [{"model": "m", "served_model_name": "m"} | expected]


def test_a_model_may_turn_down_the_cache_of_int8_that_it_would_inherit():
    plain = {"model_loading_config": {"model_id": "a/b"}, "engine_kwargs": {"kv_cache_dtype": "float16"}}
    settings = ServeSettings(**own_settings({"llm_configs": [QWEN, plain], "kv_cache_dtype": "int8"}))
    assert [each.kv_cache_dtype for each in settings.each_model()] == ["int8", "auto"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (one(engine_kwargs={"kv_cache_dtype": "fp8"}), r"\[0\].engine_kwargs.kv_cache_dtype: .* lower max_model_len"),
        (one(engine_kwargs={"max_model_length": 1}), "did you mean max_model_len"),
        (one(engine_kwargs={"api_key": "secret"}), "set SHARDSERVE_API_KEY"),
        (one(engine_kwargs=["a"]), r"\[0\]: must be a mapping"),
        (one(runtime_env={"env_vars": {"VLLM_API_KEY": "secret"}}), "move VLLM_API_KEY"),
        (one(runtime_env={"env_vars": {"HF_TOKEN": "secret"}}), "move HF_TOKEN to the application's runtime_env"),
        (one(lora_config={"dynamic_loading_path": "s3://a"}), "lora_config.dynamic_loading_path: "),
        (one(placement_group_config={"bundle_per_worker": {"GPU": 0.5}}), "one whole GPU"),
        (one(deployment_config={"num_replica": 2}), "deployment_config.num_replica: not supported"),
        (one(deployment_config={"num_replicas": 2, "autoscaling_config": {}}), "both set replicas"),
        (one(deployment_config={"autoscaling_config": {"upscale_dealy_s": 1}}), "no option upscale_dealy_s"),
        (one(model_loading_config={"model_id": "m", "tokenizer_source": "t"}), "tokenizer_source is not supported"),
        (one() | {"model": "other"}, "leave out model"),
        (one() | {"ingress_cls_config": {"ingress_cls": "a:B"}}, "build_service"),
        ({"llm_configs": [{}]}, "model_loading_config: needs a model_id"),
        ({"llm_configs": ["absent.yaml"]}, "cannot read absent.yaml"),
        ({"llm_configs": "[a.yaml]"}, "llm_configs must be a list"),
        ({"llm_configs": []}, "one or more"),
    ],
)
def test_refusals_say_where_and_repeat_no_secret(args, message):
    with pytest.raises(ValueError, match=message) as raised:
        app.build(args)
    assert "secret" not in str(raised.value)
