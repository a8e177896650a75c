"""A tiny model on two simulated GPUs, through `serve run`."""

import psutil
import pytest

from tests import cudasim
from tests.support.servers import START_TIMEOUT_S, events, metric, serve_run, wait_until
from tests.support.traces import Trace

pytestmark = [pytest.mark.ray, pytest.mark.cudasim, pytest.mark.large]

BODY = {"prompt": [1, 2, 3], "max_tokens": 200, "temperature": 1, "seed": 3, "ignore_eos": True}
BODY |= {"stream": True, "logprobs": 0}


@pytest.fixture(scope="module")
def server(tiny_model):
    settings = {"tensor_parallel_shards": 2, "mode": "local", "engine_wait_s": START_TIMEOUT_S, "enable_debug": True}
    with serve_run(cudasim.environment(devices=2), device="cuda", model=tiny_model, **settings) as server:
        server.wait_for_output("is ready at")
        yield server


def test_two_actors_stream_and_the_trace_shows_both(server):
    streamed = events(server.post("/v1/completions", BODY | {"max_tokens": 8}))
    assert sum(len(event["choices"][0]["logprobs"]["tokens"]) for event in streamed) == 8

    workers = server.get("/debug/workers").json()
    assert {worker["device"] for worker in workers} == {"cuda:0", "cuda:1"}
    assert len({worker["pid"] for worker in workers}) == 2

    def has_steps_of_both():
        trace = Trace(server.get(f"/debug/trace?request_id={streamed[0]['id']}").json())
        shards = "stage 0 rank 0", "stage 0 rank 1"
        return all(trace.find(shard, streamed[0]["id"], name) for shard in shards for name in ("prefill", "decode"))

    wait_until(has_steps_of_both)  # a follower learns its times only when its GPU has finished


@pytest.mark.parametrize("victim", [1, pytest.param(0, marks=pytest.mark.large)], ids=["follower", "leader"])
def test_a_stream_survives_a_killed_shard_unchanged_and_so_does_the_other_shard(server, victim):
    def run(response):
        return [(event["choices"], event["system_fingerprint"]) for event in events(response)]

    expected = run(server.post("/v1/completions", BODY))
    shards = [psutil.Process(worker["pid"]) for worker in server.get("/debug/workers").json()]
    (interrupted,) = metric(server.get("/metrics"), "interrupted_requests")
    steps_before = server.metrics()["decode_tokens_sum"]
    response = server.post("/v1/completions", BODY, stream=True)
    wait_until(lambda: server.metrics()["decode_tokens_sum"] > steps_before + 5)
    shards[victim].kill()  # the other is left waiting in a collective
    assert run(response) == expected
    assert metric(server.get("/metrics"), "interrupted_requests") == [interrupted + 1]
    assert server.get("/health").ok
    workers = server.get("/debug/workers").json()
    assert workers[1 - victim]["pid"] == shards[1 - victim].pid and workers[victim]["pid"] != shards[victim].pid
    assert {worker["device"] for worker in workers} == {"cuda:0", "cuda:1"}
