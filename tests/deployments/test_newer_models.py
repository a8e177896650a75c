"""Experts, recurrent layers, latent attention and a model's own tool calls, through `shardserve serve`."""

import json

import psutil
import pytest

from tests.support import reference
from tests.support.families import FAMILIES
from tests.support.servers import START_TIMEOUT_S, events, metric, shardserve_serve, wait_until

pytestmark = [pytest.mark.ray, pytest.mark.large]

BODY = {"prompt": [1, 2, 3], "max_tokens": 1500, "temperature": 1, "seed": 3, "ignore_eos": True}
BODY |= {"stream": True, "logprobs": 0}


@pytest.mark.parametrize("name", ["qwen3_5_moe", "deepseek_v3"])  # both have experts
def test_a_stream_survives_a_killed_shard_unchanged(name, tmp_path):
    def choices(response):
        return [event["choices"] for event in events(response)]

    settings = "--tensor-parallel-shards", "2", "--mode", "local", "--engine-wait-s", START_TIMEOUT_S, "--enable-debug"
    with shardserve_serve(FAMILIES[name].write(tmp_path), *settings) as server:
        server.wait_for_output("Press Ctrl-C")
        expected = choices(server.post("/v1/completions", BODY))
        shard = psutil.Process(server.get("/debug/workers").json()[1]["pid"])
        before = server.metrics()["decode_tokens_sum"]
        response = server.post("/v1/completions", BODY, stream=True)
        wait_until(lambda: server.metrics()["decode_tokens_sum"] > before + 40)
        shard.kill()
        assert choices(response) == expected
        assert metric(server.get("/metrics"), "interrupted_requests") == [1]


@pytest.mark.real_model
@pytest.mark.timeout(900)
@pytest.mark.parametrize("shards", [1, 2])
def test_granite_gives_the_greedy_text_of_transformers(shards):
    header, *cases = reference.read("granite-moe.jsonl")
    settings = "--revision", header["revision"], "--quantization", "q0f32", "--mode", "local"
    with shardserve_serve(header["model"], *settings, "--tensor-parallel-shards", shards) as server:
        server.wait_for_output("Press Ctrl-C")
        for case in cases:
            body = {"prompt": case["prompt"], "max_tokens": len(case["tokens"]), "temperature": 0, "ignore_eos": True}
            assert server.post("/v1/completions", body).json()["choices"][0]["text"] == case["text"]


@pytest.mark.real_model
@pytest.mark.timeout(1800)
def test_smollm3_thinks_and_completes_a_tool_loop():
    header = reference.read("smollm3.jsonl")[0]
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_temperature", "description": "The temperature in a city now.", "parameters": parameters}
    # Its template shows the date, so greedy text can differ from day to day.
    body = {"tools": [{"type": "function", "function": function}], "temperature": 0, "max_tokens": 1000}
    messages = [{"role": "user", "content": "What is the temperature in Oslo now?"}]
    settings = "--revision", header["revision"], "--quantization", "q8", "--mode", "local"
    with shardserve_serve(header["model"], *settings) as server:
        server.wait_for_output("Press Ctrl-C")
        server.wait_for_output("Tool calls: Hermes. Thoughts: <think>.")

        def answer():
            return server.post("/v1/chat/completions", body | {"messages": messages}, timeout=600).json()["choices"][0]

        first = answer()
        (call,) = first["message"]["tool_calls"]
        assert first["finish_reason"] == "tool_calls" and first["message"]["reasoning"]
        assert call["function"]["name"] == "get_temperature"
        assert json.loads(call["function"]["arguments"]) == {"city": "Oslo"}
        messages += [first["message"], {"role": "tool", "tool_call_id": call["id"], "content": '{"celsius": 17}'}]
        # If it may think again, this model often gives its answer inside the thought, and stops.
        body["chat_template_kwargs"] = {"enable_thinking": False}
        last = answer()
        assert last["finish_reason"] == "stop" and "17" in last["message"]["content"]
        assert "think>" not in last["message"]["content"]
