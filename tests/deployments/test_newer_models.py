"""Experts, recurrent layers and latent attention, through `shardserve serve`."""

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
