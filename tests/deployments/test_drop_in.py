"""Real servers, started as vLLM's and Ray Serve LLM's are. Each test starts a Ray, which is too slow for CI."""

import pytest
import yaml

from deployments.launch.private_ray import free_port, isolating_settings
from tests.support.servers import BIN, START_TIMEOUT_S, running, wait_until

pytestmark = [pytest.mark.ray, pytest.mark.large]


def contexts(server):
    assert server.get("/v1/models").status_code == 401
    server.headers = {"Authorization": "Bearer secret"}
    return {model["id"]: model["max_model_len"] for model in server.get("/v1/models").json()["data"]}


def answering(server, name):
    return server.post("/v1/completions", {"model": name, "prompt": [1], "max_tokens": 1}).json().get("model")


def test_a_launch_line(tiny_model):
    port = free_port()
    flags = f"--port {port} -tp 2 --dtype float --max-model-len 0.1k --served-model-name a b --trust-remote-code"
    command = [BIN / "shardserve", "serve", tiny_model, *flags.split(), "--device", "cpu"]
    with running(command, port, lambda folder: {"VLLM_API_KEY": "secret"}) as server:
        server.wait_for_output("Press Ctrl-C")
        assert "note: --trust-remote-code: not needed" in server.output
        assert contexts(server) == {"a": 100, "b": 100}
        assert answering(server, "b") == "a" and len(server.get("/debug/workers").json()) == 2


def test_a_serve_config(tiny_model, tmp_path):
    def config(name, **engine_kwargs):
        source = {"model_id": name, "model_source": str(tiny_model)}
        scaling = {"autoscaling_config": {"min_replicas": 1, "max_replicas": 2, "upscale_delay_s": 60}}
        return {"model_loading_config": source, "engine_kwargs": engine_kwargs, "deployment_config": scaling}

    (second := tmp_path / "second.yaml").write_text(yaml.safe_dump(config("b", max_model_len=64)))
    args = {"llm_configs": [config("a", max_model_len=128, trust_remote_code=True), str(second)]}
    application = {"import_path": "deployments.app:build", "runtime_env": {"env_vars": {"VLLM_API_KEY": "secret"}}}
    application["args"] = args | {"device": "cpu"}
    port = free_port()
    whole = {"http_options": {"host": "127.0.0.1", "port": port}, "applications": [application]}
    (path := tmp_path / "serve.yaml").write_text(yaml.safe_dump(whole))
    with running([BIN / "serve", "run", path], port, isolating_settings) as server:
        wait_until(server.is_healthy, START_TIMEOUT_S)
        assert contexts(server) == {"a": 128, "b": 64}
        assert [answering(server, name) for name in "abc"] == ["a", "b", None]
        assert "engine_kwargs.trust_remote_code: not needed" in server.output
