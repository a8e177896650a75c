"""Spans from an engine in this process. Those of real shards are in traces/test_served.py."""

import asyncio
import os
import time
from contextlib import closing, contextmanager
from unittest.mock import patch

import pytest

from deployments.cluster.directory import ShardName
from deployments.embedded.runtime import EmbeddedRuntime
from deployments.launch.private_ray import free_port
from deployments.observability.otlp import exporter, spans
from deployments.observability.otlp.environment import otlp_variables
from deployments.observability.traces.recording import Process, Recording
from deployments.settings.api import ApiSettings
from engine_worker.config import EngineConfig
from tests.support import local_api, tiny
from tests.support.collector import CALLERS_SPAN, collecting, traceparent
from tests.support.servers import wait_until

TRACE = "0af7651916cd43dd8448eb211c80319c"
BODY = {"prompt": "swordfish", "max_tokens": 3, "ignore_eos": True, "logit_bias": {tiny.POISON_TOKEN: -100}}
OVER_HTTP = {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf"}


@pytest.fixture(scope="module")
def runtime(poisoned_model):
    with closing(EmbeddedRuntime(EngineConfig(model=str(poisoned_model)), "cpu", True)) as runtime:
        yield runtime


@pytest.fixture
def collector():
    with collecting() as collector:
        yield collector


def reading(recorder):
    """Stands in for the calls to shards: here the ingress and the one shard share a recorder."""

    async def collect(query):
        snapshot = recorder.snapshot(query)
        ingress, shard = (Process.read(name, snapshot, []) for name in ("ingress", ShardName("tiny", "r", 0, 0)))
        ingress.steps, ingress.spans = {}, [span for span in ingress.spans if span.name != "queue"]
        shard.spans = [span for span in shard.spans if span.name == "queue"]
        return Recording("", snapshot.wall_clock_offset, [ingress, shard], reply_ids=query.ids)

    return collect


@contextmanager
def exporting(runtime, endpoint=None, collect=reading, **variables):
    async def start(app, registry):
        own = exporter.RequestExporter(otlp_variables(settings), collect(runtime.frontend.dispatcher.recorder))
        own.attach(app, [served.log for served in registry])

    def extend(app, registry):
        runtime.submit(start(app, registry)).result()

    settings = ApiSettings(otlp_traces_endpoint=endpoint)
    with (
        patch.dict(os.environ, {"OTEL_BSP_SCHEDULE_DELAY": "20"} | variables),
        patch.object(exporter, "PERIOD_S", 0.02),
        local_api.listening(runtime, settings, [runtime.frontend], extend) as api,
    ):
        yield api


def send(api, headers=None, status=200, **fields):
    response = api.post("/v1/completions", BODY | fields, headers=headers)
    assert response.status_code == status
    return response.headers["X-Reply-Id"]


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_a_requests_parts_go_out_under_its_callers_span(runtime, collector, protocol):
    variables = {"OTEL_EXPORTER_OTLP_HEADERS": "x-team=blue", "OTEL_EXPORTER_OTLP_ENDPOINT": collector.http_url}
    chosen = {"endpoint": collector.grpc_url} if protocol == "grpc" else OVER_HTTP  # the setting beats the variable
    with exporting(runtime, **chosen | variables) as api:
        headers = traceparent(TRACE) | {"tracestate": "a=1", "X-Request-Id": "mine"}
        request, children = collector.wait_for(send(api, headers, max_tokens=200, stream=protocol == "grpc"))
    assert collector.headers["x-team"] == "blue" and collector.paths == (
        {"/v1/traces"} if chosen is OVER_HTTP else set()
    )
    assert (request.parent, request.state, request.error) == (CALLERS_SPAN, "a=1", None)
    assert request.resource["service.name"] == "shardserve" and {span.trace for span in collector.spans} == {TRACE}
    expected = {"gen_ai.usage.output_tokens": 200, "shardserve.client_id": "mine", "shardserve.state": "finished"}
    assert expected.items() <= request.attributes.items() and "swordfish" not in str(collector.spans)

    *parts, shard = children
    assert [part.name for part in parts if part.name != "between steps"] == [
        *("reading the request", "tokenization", "reaching the engine", "queue", "prefill", "decode", "delivery")
    ]
    times = [request.start, *(at for part in parts for at in (part.start, part.end)), request.end]
    assert times == sorted(times) and abs(request.end - time.time_ns()) < 3600e9
    for name in ("shardserve.ms.decode", "shardserve.ms.sampling", "shardserve.ms.between_steps"):
        assert sum(part.attributes.get(name, 0) for part in parts) == pytest.approx(request.attributes[name], abs=0.01)
    assert (shard.name, shard.attributes["shardserve.steps"]) == ("stage 0 rank 0", 200)


def test_each_way_to_end_and_each_kind_of_caller(runtime, collector, caplog):
    with exporting(runtime, collector.grpc_url, OTEL_SERVICE_NAME="chat") as api:
        unsampled = send(api, traceparent(TRACE, is_sampled=False))
        alone = [send(api), send(api, {"traceparent": "00-nonsense"})]
        refused = send(api, traceparent(TRACE) | {"tracestate": "<forged>"}, 400, prompt=[])
        failed = send(api, traceparent(TRACE), 500, prompt=[tiny.POISON_TOKEN])
        with (
            local_api.stepping_while(lambda engine: False),
            api.post("/v1/completions", BODY | {"stream": True}, headers=traceparent(TRACE), stream=True) as stream,
        ):
            cancelled = stream.headers["X-Reply-Id"]
            stream.close()
            collector.wait_for(cancelled)
    sent = collector.requests()
    assert set(sent) == {*alone, refused, failed, cancelled} and unsampled not in sent
    assert [sent[id_].parent for id_ in alone] == ["", ""] and sent[alone[0]].trace != sent[alone[1]].trace
    ends = [(sent[id_].trace, sent[id_].attributes["shardserve.state"]) for id_ in (refused, failed, cancelled)]
    assert ends == [(TRACE, "refused"), (TRACE, "failed"), (TRACE, "cancelled")]
    assert [id_ for id_ in sent if sent[id_].error] == [failed] and "not finite" in sent[failed].error
    assert sent[failed].resource["service.name"] == "chat" and "forged" not in caplog.text


def test_a_request_has_a_bounded_number_of_spans_that_still_hold_all_its_time(runtime, collector):
    with patch.object(spans, "MAX_STRETCHES", 3), exporting(runtime, collector.grpc_url) as api:
        request, children = collector.wait_for(send(api))
    assert [child.name for child in children] == ["reading the request", "tokenization", "the rest", "stage 0 rank 0"]
    assert children[2].attributes["shardserve.ms.decode"] == request.attributes["shardserve.ms.decode"]


def test_what_cannot_be_explained_goes_out_without_children(runtime, collector):
    async def never_answers(query):
        await asyncio.Event().wait()

    async def fails(query):
        raise RuntimeError

    with (
        patch.object(exporter, "MAX_WAITING", 2),
        patch.object(exporter, "CLOSING_S", 0.2),
        exporting(runtime, collector.grpc_url, lambda recorder: never_answers) as api,
    ):
        ids = [send(api) for _ in range(20)]
        collector.wait_for(ids[-1])
        assert list(collector.requests()) == ids[2:]
    collector.wait_for(ids[1])  # at shutdown
    for collect in (fails, None):  # None is with tracing off
        with exporting(runtime, collector.grpc_url, lambda recorder, collect=collect: collect) as api:
            for _ in range(2):
                collector.wait_for(send(api))
    assert len(collector.spans) == len(collector.requests()) == 24


def test_a_collector_that_stalls_holds_up_no_request_and_costs_only_the_oldest_spans(runtime, collector):
    limits = {
        "OTEL_BSP_MAX_QUEUE_SIZE": "8",
        "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "8",
        "OTEL_EXPORTER_OTLP_TIMEOUT": "600",
    }
    collector.may_answer.clear()
    with exporting(runtime, collector.grpc_url, lambda recorder: None, **limits) as api:
        first = send(api)
        wait_until(lambda: collector.headers)
        ids = [send(api) for _ in range(30)]
        assert not collector.spans
        collector.may_answer.set()
        collector.wait_for(ids[-1])
    assert list(collector.requests()) == [first, *ids[-8:]]


@pytest.mark.parametrize("variables", [{}, OVER_HTTP], ids=["grpc", "http"])
def test_with_no_collector_requests_are_served_and_the_server_stops(runtime, variables, caplog):
    nobody = f"http://127.0.0.1:{free_port()}"
    with (
        patch.object(exporter, "CLOSING_S", 0.2),
        exporting(runtime, nobody, **variables, OTEL_EXPORTER_OTLP_TIMEOUT="0.5") as api,
    ):
        send(api)
        wait_until(lambda: "Failed to export" in caplog.text)
        send(api)


@pytest.mark.parametrize(
    ("endpoint", "protocol", "complaint"),
    [("http://127.0.0.1:1", "http/json", "not 'http/json'"), ("127.0.0.1:1", "http/protobuf", "must begin with http")],
)
def test_settings_that_cannot_work_are_refused_but_only_with_an_endpoint(monkeypatch, endpoint, protocol, complaint):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", protocol)
    assert otlp_variables(ApiSettings()) == {}
    with pytest.raises(ValueError, match=complaint):
        otlp_variables(ApiSettings(otlp_traces_endpoint=endpoint))
