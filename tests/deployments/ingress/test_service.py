"""A service's methods over an engine in this process, against the routes of the same engine."""

import asyncio
import os
import pickle
from contextlib import aclosing, closing
from unittest.mock import patch

import pytest
from openai.types.chat import ChatCompletionMessage

from deployments.app import ServiceError, build_service
from deployments.embedded.runtime import EmbeddedRuntime
from deployments.ingress.base import BaseIngress
from deployments.ingress.service import Service
from deployments.observability.otlp.environment import otlp_variables
from deployments.observability.otlp.exporter import RequestExporter
from deployments.settings.api import ApiSettings
from engine_worker.config import EngineConfig
from engine_worker.engine import Engine
from engine_worker.scheduling.owner import Owner
from tests.support import local_api
from tests.support.collector import collecting
from tests.support.local_api import HI, no_steps
from tests.support.servers import events, wait_until

KEYS = '[search]\nkey = "a"\nweight = 3\n[trial]\nkey = "b"\nmax_running_requests = 1\n'
SHORT = {"prompt": [1], "max_tokens": 1}
LONG = {"prompt": [1], "max_tokens": 2000, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def runtime(tiny_model):
    with closing(EmbeddedRuntime(EngineConfig(model=str(tiny_model), max_num_sequence=2), "cpu", False)) as runtime:
        yield runtime


@pytest.fixture
def settings():
    return ApiSettings(max_queued_requests=0)


@pytest.fixture
def api(runtime, settings):
    with local_api.listening(runtime, settings, [runtime.frontend]) as api:
        yield api


def start_service(runtime, api, settings):
    async def without_ray(self, settings, otlp):
        self._registry, self._exporter = api.registry, otlp and RequestExporter(otlp, None)

    with patch.object(BaseIngress, "__init__", without_ray):
        runtime.submit((service := Service.__new__(Service)).__init__(settings, otlp=otlp_variables(settings))).result()
    return service


@pytest.fixture
def service(runtime, api, settings):
    return start_service(runtime, api, settings)


@pytest.fixture
def start(runtime):
    async def read(chunks):
        return [chunk async for chunk in chunks]

    return lambda chunks: runtime.submit(read(chunks))


def refusal(call):
    """As a caller in another process gets it."""
    assert isinstance(call.exception(), ServiceError)
    return pickle.loads(pickle.dumps(call.exception()))


def logged(api):
    return api.registry.first.log.totals.counts


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("method", "path", "prompt"),
    [("chat", "/v1/chat/completions", {"messages": HI}), ("completions", "/v1/completions", {"prompt": "Hi"})],
)
def test_it_yields_what_the_route_sends(api, service, start, method, path, prompt, stream):
    body = prompt | {"max_tokens": 9, "seed": 1, "temperature": 1, "stream": stream}
    response = api.post(path, body)
    expected = events(response) if stream else [response.json()]
    given = start(getattr(service, method)(body)).result()
    varying = dict.fromkeys(["id", "created", "usage"])
    assert [each | varying for each in given] == [each | varying for each in expected]
    assert stream or given[0]["usage"]["completion_tokens"] == 9
    assert logged(api)["finished"] == 2


def test_a_body_may_hold_a_clients_objects_and_half_an_emoji(service, start):
    def answer(message):
        body = {"messages": [*HI, message, *HI], "max_tokens": 5, "temperature": 0, "logprobs": True}
        return start(service.chat(body)).result()[0]["choices"]

    plain = answer({"role": "assistant", "content": "é\ufffd"})
    assert answer(ChatCompletionMessage(role="assistant", content="é\ufffd")) == plain
    assert answer({"role": "assistant", "content": "é\ud83d"}) == plain


@pytest.mark.parametrize(
    ("body", "options", "status", "message"),
    [
        (SHORT | {"max_tokens": -5}, {}, 400, "max_tokens"),
        (SHORT | {"temperature": float("nan")}, {}, 400, "cannot be written as JSON"),
        (SHORT | {"stop": {"a"}}, {}, 400, "of type set"),
        ("Hi", {}, 400, "JSON object"),
        ({"prompt": "x" * 2**23}, {}, 413, "larger than the limit"),
        (SHORT, {"tenant": "a/b"}, 400, "tenant's name"),
        (SHORT, {"tenant": ""}, 400, "tenant's name"),
    ],
)
def test_bad_input_is_refused_with_its_cause(api, service, start, body, options, status, message):
    error = refusal(start(service.completions(body, **options)))
    assert error.status_code == status and message in error.body["error"]["message"] and message in str(error)
    assert error.headers["X-Reply-Id"].startswith("cmpl-")
    assert api.registry.first.admission.held == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_its_holder_only_and_cancelling_frees_it(api, service, start, stream):
    with no_steps():
        held = [start(service.completions(LONG | {"stream": stream}, tenant="heavy")) for _ in range(2)]
        wait_until(lambda: api.metrics()["waiting_sequences"] == 2)
        error = refusal(start(service.completions(SHORT, tenant="heavy")))
        assert (error.status_code, error.headers["Retry-After"]) == (429, "1")
        light = start(service.completions(SHORT, tenant="light"))
        for call in held:
            call.cancel()
    assert light.result()[0]["usage"]["completion_tokens"] == 1
    wait_until(lambda: logged(api)["cancelled"] == 2 and api.metrics()["kv_pages_in_use"] == 0)
    assert logged(api)["queue_full"] == 1 and api.registry.first.admission.held == 0


def test_with_a_keys_file_a_tenant_has_its_weight_and_limits_and_no_other_name_passes(runtime, api, start, tmp_path):
    (path := tmp_path / "keys.toml").write_text(KEYS)
    service = start_service(runtime, api, ApiSettings(keys_file=path))
    with patch.object(Engine, "prepare", autospec=True, side_effect=Engine.prepare) as prepare:
        (reply,) = start(service.completions(SHORT, tenant="search")).result()
    assert prepare.call_args.args[1].owner == Owner("search", 3, reply["id"])
    assert refusal(start(service.completions(SHORT, tenant="serch"))).status_code == 403
    with no_steps():
        first = start(service.completions(SHORT, tenant="trial"))
        wait_until(lambda: api.registry.first.admission.held)
        assert "limit of 1 running" in str(refusal(start(service.completions(SHORT, tenant="trial"))))
    assert first.result()


def test_a_failure_in_the_middle_of_a_stream_is_raised(runtime, api, service):
    async def read():
        async with aclosing(service.completions(LONG | {"stream": True})) as chunks:
            await anext(chunks)
            draining = asyncio.create_task(api.registry.first.admission.drain(0))
            try:
                return [chunk async for chunk in chunks]
            finally:
                await draining

    error = refusal(runtime.submit(read()))
    assert error.status_code == 503 and "shut down" in str(error) and logged(api)["failed"] == 1


def test_a_span_continues_the_callers_trace(runtime, api, start):
    with collecting() as collector, patch.dict(os.environ):  # the exporter sets its variables
        service = start_service(runtime, api, ApiSettings(otlp_traces_endpoint=collector.grpc_url))
        (reply,) = start(service.completions(SHORT, traceparent=f"00-{'ab' * 16}-{'cd' * 8}-01")).result()
        runtime.submit(service.__del__()).result()
        span, _ = collector.wait_for(reply["id"])
    assert (span.trace, span.parent) == ("ab" * 16, "cd" * 8)


def test_a_service_refuses_keys_since_nothing_would_check_them(tiny_model):
    with pytest.raises(ValueError, match="api_key: a service has no routes"):
        build_service({"model": str(tiny_model), "api_key": "k"})
