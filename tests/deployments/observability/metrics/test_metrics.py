"""Metrics, log lines, ids and keys, over an engine in this process."""

import asyncio
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing, contextmanager
from unittest.mock import patch

import pytest

from deployments.client.engine_client import GenerationError
from deployments.client.resumable import Dispatcher
from deployments.embedded.runtime import EmbeddedRuntime
from deployments.frontend.frontend import Frontend
from deployments.ingress.admission import Admission
from deployments.ingress.registry import ModelRegistry, ServedModel
from deployments.observability.metrics import monitor
from deployments.observability.metrics import request_log as request_log
from deployments.observability.metrics.request_states import refined
from deployments.observability.metrics.totals import BOUNDS, Histogram
from deployments.protocols.openai.requests import CompletionRequest
from deployments.settings.api import METRICS_KEY_VARIABLE, ApiSettings
from engine_worker.config import EngineConfig
from engine_worker.data.occupancy import Occupancy
from engine_worker.executor.executor import Executor
from engine_worker.trace import EventTraceRecorder
from engine_worker.trace.snapshot import TraceQuery, decode_event
from tests.support import local_api, tiny
from tests.support.local_api import stepping_while
from tests.support.monitoring import Scrape, assert_ten_requests_are_counted, grafana_queries, scrape
from tests.support.servers import events, wait_until

LONG = {"prompt": [1], "max_tokens": 200, "temperature": 0, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def runtime(poisoned_model):
    config = EngineConfig(model=str(poisoned_model), max_num_sequence=4, max_total_sequence_length=256)
    with closing(EmbeddedRuntime(config, "cpu", False)) as runtime:
        yield runtime


@pytest.fixture
def api(runtime):
    with local_api.listening(runtime, ApiSettings(max_queued_requests=0), [runtime.frontend]) as api:
        yield api


@pytest.fixture
def lines():
    """The lines that requests have logged."""
    logged = []
    with patch.object(request_log.logger, "info", lambda text, *values: logged.append(text % values)):
        yield logged


@contextmanager
def growth(api):
    """Returns a function that says how much a metric has grown since now."""
    before = scrape(api)
    yield lambda name, **labels: scrape(api).total(name, **labels) - before.total(name, **labels)


def test_ten_requests_on_one_shard(tiny_model):
    with local_api.serving(tiny_model) as api:
        assert_ten_requests_are_counted(api)
        now = scrape(api)
        engine = api.metrics()
    assert now.total("completion_tokens_total") == engine["completion_tokens_sum"]
    assert now.total("prefix_hit_ratio") == now.total("cached_tokens_total") / engine["prompt_tokens_sum"]


def test_speculation_is_counted_as_the_engine_counts_it(tiny_model):
    with local_api.serving(tiny_model, speculative_mode="ngram") as api:
        api.complete(prompt=[7] * 20, max_tokens=30, logit_bias={7: 100})
        text = api.get("/metrics").text
        engine = api.metrics()
    now = Scrape(text)
    assert now.total("draft_tokens_total") == engine["draft_tokens_sum"] > 0
    assert now.total("accepted_tokens_total") == engine["accepted_tokens_sum"] > 0
    assert now.total("time_between_tokens_seconds_count") == 29
    assert 'spec_decode_accept_prob_accept_prob{step="0"} 1.0' in text


def test_a_bound_belongs_to_its_bucket_and_tokens_that_come_together_share_their_time():
    histogram = Histogram()
    histogram.add(0.01)
    histogram.add(0.5, parts=4)
    histogram.add(1e6)
    filled = {bound: count for bound, count in zip([*BOUNDS, "more"], histogram.counts, strict=True) if count}
    assert (filled, histogram.sum) == ({0.01: 1, 0.15: 4, "more": 1}, 1_000_000.51)


def test_a_wait_for_the_engine_is_queue_time_and_a_slow_prefill_is_not(api):
    def slow_collect(executor):
        time.sleep(0.3)
        return collect(executor)

    collect = Executor.collect
    with growth(api) as grown, ThreadPoolExecutor(1) as pool, patch.object(Executor, "collect", slow_collect):
        with stepping_while(lambda engine: False):
            reply = pool.submit(api.post, "/v1/completions", LONG | {"max_tokens": 2})
            wait_until(lambda: grown("waiting_sequences") == grown("waiting_requests") == 1)
            time.sleep(0.2)
        reply.result()
        queue, first_token = grown("queue_time_seconds_sum"), grown("time_to_first_token_seconds_sum")
        assert 0.2 <= queue <= first_token - 0.3
        assert first_token + grown("time_between_tokens_seconds_sum") <= grown("request_duration_seconds_sum")


def test_each_way_to_end_is_counted_once(api, lines):
    with growth(api) as grown:
        assert api.post("/v1/completions", {"prompt": []}).status_code == 400
        assert api.post("/v1/completions", {"prompt": [tiny.POISON_TOKEN]}).status_code == 500
        assert "error" in events(api.post("/v1/completions", LONG | {"prompt": [tiny.POISON_TOKEN]}))[-1]
        with (
            patch.object(Admission, "max_slots", 1),
            stepping_while(lambda engine: False),
            api.post("/v1/completions", LONG, stream=True),
        ):
            assert api.post("/v1/completions", LONG).status_code == 429
        wait_until(lambda: grown("requests_total", outcome="cancelled") == 1)
        assert (grown("requests_total"), grown("requests_total", outcome="failed")) == (3, 2)
        assert (grown("refusals_total", cause="invalid"), grown("refusals_total", cause="queue_full")) == (1, 1)
    states = [re.search(r"state=(\w+)", line)[1] for line in lines]
    assert states == ["refused", "failed", "failed", "refused", "cancelled"]


def test_preemptions_count_though_the_client_hangs_up(api):
    before = api.metrics()["preemptions"]
    with growth(api) as grown, stepping_while(lambda engine: engine.metrics()["preemptions"] == before):
        with api.post("/v1/completions", LONG | {"n": 3, "logit_bias": {tiny.POISON_TOKEN: -100}}, stream=True):
            wait_until(lambda: api.metrics()["preemptions"] > before)
            wait_until(lambda: grown("running_requests") == 1 and grown("completion_tokens_total") > 200)
            assert grown("pool_usage_ratio", pool="kv_pages") == grown("kv_usage_ratio") > 0.5
        wait_until(lambda: grown("preemptions_total") == api.metrics()["preemptions"] - before)


def test_why_a_request_failed_is_traced_without_what_a_library_says_of_it():
    log = request_log.RequestLog("tiny", recorder := EventTraceRecorder())
    log.open("failed", None).end("failed", GenerationError("The grammar cannot be enforced: a secret"))
    log.open("crashed", None).end("failed", KeyError("a secret"))
    log.open("finished", None).on_finish()
    events = map(decode_event, recorder.snapshot(TraceQuery()).events)
    assert {event.request_id: event.details["reason"] for event in events} == {
        "failed": "The grammar cannot be enforced.",
        "crashed": "The server failed; its log has the cause.",
    }


def test_the_engines_say_which_open_requests_run():
    seen = {"new": "waiting", "long": "waiting", "again": "interrupted", "lost": "interrupted"}
    seen |= {"decoding": "running", "evicted": "running"}
    engines = [Occupancy({}, {"long.1", "again~1"}, {"long", "evicted"}), Occupancy({}, {"decoding"}, set())]
    stats = monitor.ModelStats(states=refined(seen, engines))
    assert stats.states == seen | {"long": "prefilling", "again": "prefilling", "evicted": "preempted"}
    assert stats.levels_of(seen) == {"running": 3, "waiting": 3}


def test_a_request_logs_one_line_with_both_ids_and_no_text(api, lines):
    client_id = 'a" state=failed \xe9' + "x" * 200
    body = {"prompt": "a secret", "max_tokens": 3, "ignore_eos": True, "temperature": 0}
    response = api.post("/v1/completions", body, headers={"X-Request-Id": client_id})
    (line,) = lines
    reply = response.json()
    assert f" request id={reply['id']} " + 'client_id="a\\" state=failed \\u00e9' + "x" * 111 + '" ' in line
    assert re.search(r"state=finished queue_s=[\d.]+ first_token_s=[\d.]+ duration_s=[\d.]+ ", line)
    assert f"prompt_tokens={reply['usage']['prompt_tokens']} cached_tokens=0 completion_tokens=3 resumes=0" in line
    assert "secret" not in line + api.get("/debug/status").text


def test_a_clients_id_may_be_utf_8(api):
    api.post("/v1/completions", {"prompt": "a", "max_tokens": 1}, headers={"X-Request-Id": "zé".encode()})
    (model,) = api.get("/debug/status").json()["models"].values()
    assert model["requests"][0]["client_id"] == "zé"


def test_tokens_are_timed_as_they_come_and_not_as_they_are_read(runtime):
    async def read_late():
        body = LONG | {"max_tokens": 5, "logit_bias": {ord("a"): 100}}  # so that each token gives a delta with text
        stream = (await CompletionRequest.accept(json.dumps(body).encode(), runtime.frontend, "late")).stream
        stream.observer = log.open("late", None)
        async with aclosing(stream.deltas()) as steps:
            await anext(steps)
            while stream.unread.qsize() < 4:
                await asyncio.sleep(0.01)

    log = request_log.RequestLog("tiny")
    runtime.submit(read_late()).result(60)
    assert sum(log.totals.between_tokens.counts) == 4


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_has_its_id_in_a_header(api, lines, stream):
    body = {"messages": local_api.HI, "max_tokens": 1, "stream": stream}
    response = api.post("/v1/chat/completions", body, headers={"Origin": "http://a.test"})
    assert response.headers["X-Reply-Id"] == (events(response)[0] if stream else response.json())["id"]
    assert "X-Reply-Id" in response.headers["Access-Control-Expose-Headers"]
    refusal = api.post("/v1/chat/completions", body | {"messages": []})
    assert f"id={refusal.headers['X-Reply-Id']} " in lines[-1] and "cause=invalid" in lines[-1]


@pytest.mark.parametrize(
    ("api_key", "given", "open_paths"),
    [
        ("a", None, {"/"}),
        ("a", "m", {"/", "/metrics", "/metrics%0A"}),
        ("a", "a", {"/", "/metrics", "/metrics%0A", "/debug/status"}),
        (None, None, {"/", "/debug/status"}),
    ],
)
def test_the_metrics_key_opens_only_metrics(runtime, monkeypatch, api_key, given, open_paths):
    monkeypatch.setenv(METRICS_KEY_VARIABLE, "m")
    with local_api.listening(runtime, ApiSettings(api_key=api_key), [runtime.frontend]) as api:
        headers, paths = (
            {"Authorization": given and f"Bearer {given}"},
            ("/", "/metrics", "/metrics%0A", "/debug/status"),
        )
        assert {path for path in paths if api.get(path, headers=headers).status_code != 401} == open_paths


def test_grafana_reads_only_metrics_and_labels_that_exist(api):
    labels = {each.name: set(each.labels) for each in scrape(api).samples}
    for names, needed in grafana_queries():
        assert names and all(needed <= labels[name] for name in names)


def test_sums_do_not_fall_when_an_ingress_is_late_or_gone(runtime):
    class Peer(monitor.Monitor):
        def __init__(self, finished):
            frontend = Frontend("tiny", runtime.frontend.inputs, Dispatcher(runtime.engine, 0, None))
            served = ServedModel(frontend, Admission(ApiSettings(), lambda: 1))
            served.log.totals.counts["finished"] = finished
            served.log.open(f"waits {finished}", None)
            super().__init__({"tiny": runtime.engine}, ModelRegistry([served]).stats)

        async def exchange_with_others(self, ingresses):
            return [peer.exchange(ingresses) for peer in peers]

    def seen_by(peer):
        stats = asyncio.run(peer.stats())["tiny"]
        return stats.totals.counts["finished"], stats.levels["waiting"], len(stats.requests)

    first, second = peers = [Peer(1), Peer(10)]
    assert seen_by(first) == (11, 2, 2)
    peers = [second, third := Peer(100)]
    assert seen_by(third) == seen_by(second) == (111, 3, 3)
    with patch.object(time, "time", return_value=time.time() + monitor.SILENCE_S + 1):
        assert seen_by(third) == (111, 2, 2)
