"""A model with `replicas` 0-1, under both commands. Serve takes half a minute to see that the load has gone."""

import json
import re
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.support import tiny, victims
from tests.support.browser import needs_chromium
from tests.support.console import console, enter
from tests.support.servers import START_TIMEOUT_S, events, metric, serve_run, shardserve_serve, wait_until

pytestmark = [pytest.mark.ray, pytest.mark.large]

BODY = {"prompt": [1, 2, 3], "max_tokens": 20, "temperature": 1, "seed": 3, "ignore_eos": True, "logprobs": 0}
SCALING = json.dumps({"downscale_delay_s": 2, "look_back_period_s": 11})
SETTINGS = {"replicas": "0-1", "engine_wait_s": 1, "max_queued_requests": 0, "served_model_name": "tiny"}


@contextmanager
def started(command, model):
    settings = SETTINGS | {"autoscaling_config": SCALING}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    is_ours = command == "shardserve serve"
    with shardserve_serve(model, *flags) if is_ours else serve_run(model=model, **settings) as server:
        server.wait_for_output("Press Ctrl-C" if is_ours else "is ready at")
        yield server


def probe(server):
    """Asks all that a load balancer, Prometheus, a model picker and the console do. Gives the model's sleep."""
    for path in ("/health", "/", "/debug/shards", "/debug/workers", "/debug/trace"):
        assert server.get(path).ok, path
    assert server.get("/v1/models").json()["data"][0]["max_model_len"] == tiny.CONFIG["max_position_embeddings"]
    assert server.post("/tokenize", {"prompt": "Hi"}).ok
    assert metric(server.get("/metrics"), "shardserve_ready_replicas") in ([0], [1])
    return server.get("/debug/status").json()["models"]["tiny"]["sleep"]


@pytest.mark.parametrize("command", ["shardserve serve", "serve run"])
def test_requests_wake_it_and_probes_neither_wake_it_nor_keep_it_awake(tiny_model, command):
    with started(command, tiny_model) as server:
        assert server.post("/v1/completions", BODY | {"prompt": [1] * 3000}).status_code == 400
        assert {probe(server) for _ in range(30)} == {"asleep"} and not victims.find(server, "group")

        stream = server.post("/v1/completions", BODY | {"stream": True}, stream=True, timeout=START_TIMEOUT_S)
        wait_until(lambda: probe(server) == "waking")
        chunks = events(stream)
        assert len(chunks) == 20 and chunks[0]["system_fingerprint"].startswith("fp_")

        wait_until(lambda: probe(server) == "asleep" and not victims.find(server, "shard"), START_TIMEOUT_S)
        (again,) = server.post("/v1/completions", BODY, timeout=START_TIMEOUT_S).json()["choices"]
        assert again["logprobs"]["token_logprobs"] == [
            each["choices"][0]["logprobs"]["token_logprobs"][0] for each in chunks
        ]
        wait_until(lambda: probe(server) == "asleep" and not victims.find(server, "group"), START_TIMEOUT_S)
        assert "has no engine" not in server.output and "Traceback" not in server.output, server.output
        assert server.press_ctrl_c() == 0


def test_a_model_that_cannot_wake_fails_its_requests_and_wakes_later_once_it_can(tmp_path):
    model = tiny.write_checkpoint(tmp_path, lambda weights: weights.pop("model.norm.weight"))
    with started("shardserve serve", model) as server:
        assert server.post("/v1/completions", BODY, timeout=START_TIMEOUT_S).status_code == 503
        assert server.get("/health").status_code == 503
        wait_until(lambda: re.search("EngineGroup fails to start: .*model.norm.weight", server.output))
        tiny.write_checkpoint(tmp_path)
        wait_until(server.is_healthy, START_TIMEOUT_S)
        assert server.post("/v1/completions", BODY, timeout=START_TIMEOUT_S).ok


@needs_chromium
def test_the_console_shows_it_asleep_and_wakes_it_only_with_a_message(tiny_model):
    with started("shardserve serve", tiny_model) as server, console(server.url) as page:
        expect(page.get_by_role("status")).to_have_text("Asleep")
        expect(page.locator("#replicas")).to_contain_text("The next request starts a replica.")
        expect(page.locator("#alerts")).to_have_text("")
        enter(page, "Message", "Hi")
        expect(page.get_by_role("status")).to_have_text("Starting")
        expect(page.get_by_role("status")).to_have_text("1 replica ready", timeout=START_TIMEOUT_S * 1000)
        expect(page.get_by_role("status")).to_have_text("Asleep", timeout=START_TIMEOUT_S * 1000)
