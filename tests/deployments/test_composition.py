"""The example in docs/composition.md under `serve run`, beside a second service that scales from zero."""

import re
from pathlib import Path

import pytest

from tests.support import tiny, victims
from tests.support.servers import START_TIMEOUT_S, drive, serve_run, wait_until

pytestmark = pytest.mark.ray

PAGE = Path(__file__).parents[2] / "docs" / "composition.md"
BOTH = """
from ray import serve

from deployments.app import build_service
from tutor import app as example

def app(args):
    second = build_service({"model": args["model"], "device": "cpu", "replicas": "0-1", "engine_wait_s": 1})
    tutor = example(args)._bound_deployment

    class Both(tutor.func_or_class):
        async def __init__(self, llm, second):
            await super().__init__(llm)

    return tutor.options(func_or_class=Both).bind(*tutor.init_args, second)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    def never_stop(weights):
        weights["lm_head.weight"][256:] = 0

    folder = tmp_path_factory.mktemp("composition")
    model = tiny.write_checkpoint(folder / "model", never_stop, max_position_embeddings=32768)
    (folder / "tutor.py").write_text(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1])
    (folder / "both.py").write_text(BOTH)
    settings = {"model": model, "pipeline_parallel_stages": 2, "engine_wait_s": START_TIMEOUT_S}
    with serve_run({"PYTHONPATH": str(folder)}, builder="both:app", **settings) as server:
        server.wait_for_output("is ready at")
        yield server


def ask(server, **fields):
    return server.get("/ask", params={"question": "Why?", "pupil": "ada"} | fields, stream=True)


def log_line(server, response):
    return wait_until(lambda: re.search(f"request id={response.headers['X-Reply-Id']} .*", server.output))[0]


def test_a_stream_goes_on_after_a_shard_is_killed_and_its_trace_shows_both_attempts(server):
    expected = ask(server, max_tokens=1000).content
    victim = victims.find(server, "shard")[0]
    response = ask(server, max_tokens=1000)
    victim.kill()
    assert response.content == expected and len(expected) >= 1000
    assert {"state=finished", "tenant=ada", "resumes=1"} <= set(log_line(server, response).split())
    trace = server.get(f"/trace/{response.headers['X-Reply-Id']}")
    assert f"{response.headers['X-Reply-Id']}~" in trace.text
    assert len([event for event in trace.json()["traceEvents"] if event["name"] == "process_name"]) == 3


def test_a_refusal_reaches_the_caller_with_its_status_and_no_traceback(server):
    earlier = server.output
    response = ask(server, max_tokens=-5)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "max_tokens")
    assert "state=refused" in log_line(server, response)
    assert "Traceback" not in server.output.removeprefix(earlier)


def test_hanging_up_aborts_the_request_and_the_second_service_wakes_and_has_its_own_trace(server):
    with ask(server, max_tokens=30_000) as response:
        pass
    assert "state=cancelled" in log_line(server, response)
    code = """
second = ray.serve.get_deployment_handle("Service_1", "default")
body = {"prompt": [1, 2], "max_tokens": 3}
replies = list(second.options(stream=True).completions.remote(body, request_id="mine"))
trace = json.loads(second.trace.remote().result())["traceEvents"]
print(json.dumps([
    ray.serve.get_deployment_handle("EngineGroup", "default").metrics.remote().result(),
    replies,
    second.explain.remote("mine").result(),
    [event["args"]["name"] for event in trace if event["name"] == "process_name"],
]))
"""
    first_engine, (reply,), explanation, processes = drive(server, code)
    assert first_engine["running_sequences"] == first_engine["kv_pages_in_use"] == 0
    assert first_engine["completion_tokens_sum"] < 30_000
    assert reply["usage"]["completion_tokens"] == 3 and reply["system_fingerprint"].startswith("fp_")
    assert explanation["id"] == reply["id"]
    assert len(processes) == 2, processes
