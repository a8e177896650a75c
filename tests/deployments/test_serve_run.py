"""A tiny model on 2 x 2 shards, through `serve run` and Serve's default proxy."""

from collections import Counter

import psutil
import pytest

from tests.support import reference, tiny
from tests.support.servers import (
    START_TIMEOUT_S,
    assert_hanging_up_aborts,
    drive,
    events,
    is_running,
    metric,
    serve_run,
    wait_until,
)

pytestmark = pytest.mark.ray

CASE = reference.TINY_CASES["plain"]
LONG = {"prompt": [1], "max_tokens": 30_000, "temperature": 0, "ignore_eos": True, "stream": True, "logprobs": 0}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = tiny.write_checkpoint(tmp_path_factory.mktemp("model"), tiny.poison, max_position_embeddings=32768)
    layout = {"tensor_parallel_shards": 2, "pipeline_parallel_stages": 2, "engine_wait_s": START_TIMEOUT_S}
    with serve_run(model=model, quantization="q0f32", served_model_name="tiny", enable_debug=True, **layout) as server:
        server.wait_for_output("is ready at")
        yield server


def complete(server, **fields):
    return server.post("/v1/completions", {"prompt": CASE["prompt"], "temperature": 0, "max_tokens": 1} | fields)


def test_the_answer_is_the_reference(server):
    reply = complete(server, logprobs=0).json()
    assert reply["model"] == "tiny"
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx([CASE["top_logprobs"][0][0][1]], abs=0.01)


def test_each_shard_is_its_own_process(server):
    workers = server.get("/debug/workers").json()
    assert [(worker["stage"], worker["rank"]) for worker in workers] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert len({worker["pid"] for worker in workers}) == 4
    assert all(set(worker) == {"replica", "stage", "rank", "node", "device", "pid"} for worker in workers)


def test_the_trace_has_every_process_on_one_clock(server):
    request_id = complete(server).json()["id"]
    trace = server.post("/debug/dump_event_trace", {"model": "tiny"}).json()
    names = {event["pid"]: event["args"]["name"][-14:] for event in trace if event["ph"] == "M"}
    at = {(names[e["pid"]], e["name"], e["ph"]): e["ts"] for e in trace if e["tid"] == request_id}
    assert len(names) == len(set(names.values())) == 5
    for rank in range(2):
        times = [at[f"stage {stage} rank {rank}", "prefill (0)", phase] for stage in range(2) for phase in "BE"]
        times = [at["ingress", "receive request (0)", "i"], *times]
        assert times == sorted(times)
    assert at["stage 1 rank 0", "sampling (0)", "E"] <= at["ingress", "generate (0)", "E"]


def test_logits_that_are_not_finite_fail_one_request(server):
    response = complete(server, prompt=[tiny.POISON_TOKEN])
    assert response.status_code == 500 and "not finite" in response.json()["error"]["message"]
    (event,) = events(complete(server, prompt=[tiny.POISON_TOKEN], stream=True))
    assert "not finite" in event["error"]["message"]
    assert complete(server).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_aborts_the_request(server, stream):
    assert_hanging_up_aborts(server, stream, max_tokens=30_000)


def test_streams_that_are_closed_after_their_first_token_count_as_cancelled(server):
    def outcomes():
        counts = server.get("/debug/status").json()["models"]["tiny"]["totals"]["counts"]
        return Counter({name: counts.get(name, 0) for name in ("cancelled", "failed")})

    before = outcomes()
    for _ in range(40):
        with server.post("/v1/completions", LONG, stream=True) as response:
            next(response.iter_lines())
    wait_until(lambda: (outcomes() - before).total() == 40)
    assert outcomes() - before == Counter(cancelled=40)
    wait_until(lambda: server.metrics()["running_sequences"] == 0)


def test_reset_ends_running_streams(server):
    response = server.post("/v1/completions", LONG, stream=True)
    wait_until(lambda: server.metrics()["running_sequences"] == 1)
    assert server.post("/debug/reset_engine").json() is None
    assert "aborted" in events(response)[-1]["error"]["message"]
    assert server.metrics()["finished_requests"] == 0


def test_a_debug_call_reaches_every_shard(server):
    code = """
group = ray.serve.get_deployment_handle("EngineGroup", "default")
print(group.debug_call_func_on_all_workers.remote("shardserve.process_id").result())
"""
    assert drive(server, code) == [worker["pid"] for worker in server.get("/debug/workers").json()]


def test_deploying_again_with_another_queue_keeps_the_shards(server):
    def ingress():
        return {each.pid for each in server.descendants() if is_running(each) and "Ingress" in each.cmdline()[0]}

    settings = dict(each.split("=") for each in server.process.args[3:]) | {"max_queued_requests": 0}
    before, old = server.get("/debug/workers").json(), ingress()
    drive(server, f"from deployments.app import build\nray.serve.run(build({settings!r}))\nprint(0)")
    wait_until(lambda: not ingress() & old)
    assert old and complete(server).ok and server.get("/debug/workers").json() == before


def test_the_cuda_profiler_is_refused_on_cpus(server):
    assert server.post("/debug/cuda_profiler_start").status_code == 400


@pytest.mark.parametrize("victims", [[0], [1, 2]], ids=["a follower", "the leader and a follower"])
def test_only_lost_shards_are_replaced_and_their_streams_go_on(server, victims):
    def run(response):
        answer = [(event["choices"], event["system_fingerprint"]) for event in events(response)]
        return sorted(answer, key=lambda event: event[0][0]["index"])

    def shards():
        return [psutil.Process(worker["pid"]) for worker in server.get("/debug/workers").json()]

    body = LONG | {"prompt": [[1], [2]], "max_tokens": 500, "temperature": 1, "seed": 3}
    body |= {"logit_bias": {tiny.POISON_TOKEN: -100}}
    expected = run(server.post("/v1/completions", body))
    old, earlier, before = shards(), server.output, server.get("/metrics")
    response = server.post("/v1/completions", body, stream=True)
    wait_until(lambda: server.metrics()["running_sequences"] == 2)
    for victim in victims:
        old[victim].kill()
    assert run(response) == expected
    after = server.get("/metrics")
    assert metric(after, "interrupted_requests")[0] - metric(before, "interrupted_requests")[0] == 2
    assert metric(after, "kv_pages") == metric(before, "kv_pages") != []
    assert server.get("/health").ok
    assert [number for number, shard in enumerate(shards()) if shard != old[number]] == victims
    wait_until(lambda: "serves again" in server.output.removeprefix(earlier))
    wait_until(lambda: server.output.removeprefix(earlier).count("Loaded stage") == len(victims))
