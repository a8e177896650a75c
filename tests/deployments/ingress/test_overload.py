"""The queue, the limits, the key and the choice of a model, without Ray."""

import asyncio
import http.client
import json
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing, contextmanager
from itertools import islice
from unittest.mock import Mock, patch

import openai
import pytest
import requests
from starlette.exceptions import HTTPException

from deployments.embedded.runtime import EmbeddedRuntime
from deployments.frontend.frontend import Frontend
from deployments.frontend.input_processor import InputProcessor
from deployments.ingress import bodies, event_stream
from deployments.ingress.admission import Admission
from deployments.ingress.tenants import OPERATOR, Tenant
from deployments.settings.api import KEY_VARIABLE, ApiSettings
from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.config import EngineConfig
from engine_worker.engine import Engine
from engine_worker.scheduling.owner import Owner
from tests.support import local_api, surface, tiny
from tests.support.local_api import no_steps
from tests.support.servers import events, metric, wait_until

LONG = {"prompt": [1], "max_tokens": 100, "temperature": 0, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def runtime(tiny_model):
    with closing(EmbeddedRuntime(EngineConfig(model=str(tiny_model), max_num_sequence=2), "cpu", False)) as runtime:
        yield runtime


@pytest.fixture
def api(runtime):
    with local_api.listening(runtime, ApiSettings(max_queued_requests=4), [runtime.frontend]) as api:
        yield api


def held(api):
    return metric(api.get("/metrics"), "held_requests")[0]


def test_the_excess_gets_429_before_any_stream_and_the_admitted_finish(api):
    with ThreadPoolExecutor(20) as pool, no_steps():
        responses = list(pool.map(lambda _: api.post("/v1/completions", LONG, stream=True), range(20)))
        assert (held(api), metric(api.get("/metrics"), "refused_requests")) == (6, [14])
    refused = [response for response in responses if response.status_code == 429]
    assert [(each.headers["Retry-After"], each.json()["error"]["code"]) for each in refused] == [
        ("1", "rate_limit_exceeded")
    ] * 14
    assert [events(each)[-1]["choices"][0]["finish_reason"] for each in responses if each.ok] == ["length"] * 6
    wait_until(lambda: held(api) == 0)


def test_a_batch_holds_one_slot_until_the_client_hangs_up(api):
    with no_steps():
        with api.post("/v1/completions", LONG | {"n": 8}, stream=True):
            assert held(api) == 1
        wait_until(lambda: held(api) == 0)
    assert api.post("/v1/completions", {"prompt": []}).status_code == 400 and held(api) == 0


def test_a_burst_of_batches_is_bounded_and_leaves_room_for_small_requests(api, runtime):
    async def accept_together(*arguments):
        stream = await accept(*arguments)
        await barrier.wait()
        return stream

    accept = runtime.frontend.accept
    barrier = asyncio.Barrier(6)
    with ThreadPoolExecutor(6) as pool, no_steps():
        with patch.object(runtime.frontend, "accept", accept_together):
            responses = list(pool.map(lambda _: api.post("/v1/completions", LONG | {"n": 32}, stream=True), range(6)))
        wait_until(lambda: held(api) == 1)
        responses += [api.post("/v1/completions", LONG | {"n": n}, stream=True) for n in (1, 5)]
        assert sorted(response.status_code for response in responses) == [200] * 3 + [429] * 5
    for response in responses:
        response.close()


def test_a_request_is_refused_for_the_images_of_others_and_never_for_its_own():
    def stream(image_bytes):
        request = Mock(image_bytes=image_bytes, owner=Owner())
        return Mock(choices=1, processors={"id": Mock(request=request, echoed_logprobs=0)})

    admission = Admission(ApiSettings(max_held_image_bytes=100, max_queued_requests=2), lambda: 8)
    body = b'{"url": "data:image/png;base64,%b"}' % (b"A" * 100)
    with admission.slot(OPERATOR, body), admission.running(OPERATOR, stream(1000)):
        for another in (admission.slot(OPERATOR, body), admission.running(OPERATOR, stream(11))):
            with pytest.raises(HTTPException, match="no room for more image"), another:
                pass
        with admission.slot(OPERATOR, b"text"), admission.running(OPERATOR, stream(10)):
            assert admission.held == 2
        with admission.slot(Tenant("other"), body), admission.running(Tenant("other"), stream(1000)):
            assert admission.held == 2


def test_flex_requests_get_only_the_first_half_of_the_queue(api):
    with no_steps(), ExitStack() as streams:
        statuses = [
            streams.enter_context(api.post("/v1/completions", LONG | {"service_tier": tier}, stream=True)).status_code
            for tier in ["flex"] * 4 + ["auto"]
        ]
    assert statuses == [200, 200, 200, 429, 200]


def test_the_queues_limit_changes_in_a_running_ingress(tiny_model):
    async def slots():
        with surface.without_ray():
            ingress = await surface.start_ingress(tiny_model, max_num_sequence=2)
        (served,) = vars(ingress)["_registry"]
        for config in ({"max_queued_requests": 5}, {}):
            await ingress.reconfigure(config)
            yield served.admission.max_slots
        for wrong, cause in (({"quantization": "q4"}, "cannot set quantization"), ({"max_queued_requests": -1}, "0")):
            with pytest.raises(ValueError, match=cause):
                await ingress.reconfigure(wrong)

    async def listed():
        return [each async for each in slots()]

    assert asyncio.run(listed()) == [7, 258]


def test_a_fault_in_preparing_a_request_is_not_mistaken_for_a_lost_engine(api):
    with patch.object(Engine, "prepare", side_effect=MemoryError):
        response = api.post("/v1/completions", {"prompt": [1]})
    assert response.status_code == 500 and "MemoryError" in response.json()["error"]["message"]


def test_draining_turns_new_requests_away_and_ends_late_ones_with_an_error(api, runtime):
    (served,) = api.registry
    with no_steps():
        stream = api.post("/v1/completions", LONG, stream=True)
        runtime.submit(served.admission.drain(0.1)).result()
        assert api.post("/v1/completions", LONG).status_code == 503
    assert "shut down" in events(stream)[-1]["error"]["message"]


def test_a_silent_stream_gets_comments(api, monkeypatch):
    monkeypatch.setattr(event_stream, "KEEP_ALIVE_S", 0.02)
    with no_steps():
        lines = api.post("/v1/completions", LONG, stream=True).iter_lines(None)
        assert list(islice(filter(None, lines), 2)) == [b": keep-alive"] * 2
    assert list(filter(None, lines))[-1] == b"data: [DONE]"


def test_a_reader_who_stops_is_dropped_and_delays_nobody(api, monkeypatch):
    monkeypatch.setattr(event_stream, "KEEP_ALIVE_S", 0.2)
    monkeypatch.setattr(event_stream, "STALLED_READER_S", 0.2)
    # Its echo is more than the sockets' buffers hold.
    body = json.dumps(LONG | {"prompt": [1] * 1000, "echo": True, "logprobs": 20, "n": 24, "max_tokens": 20})
    with closing(http.client.HTTPConnection(api.url.removeprefix("http://"))) as connection:
        connection.request("POST", "/v1/completions", body)
        response = connection.getresponse()
        wait_until(lambda: held(api) == 0)
        assert api.complete(max_tokens=1).usage.completion_tokens == 1
        with pytest.raises(http.client.IncompleteRead):
            response.read()


def test_eight_streams_share_a_cache_of_512_tokens(tiny_model):
    def stream(seed):
        body = LONG | {"prompt": tiny.random_tokens(60, seed), "max_tokens": 140, "temperature": 1, "seed": seed}
        *chunks, last = events(api.post("/v1/completions", body | {"stream_options": {"include_usage": True}}))
        return [chunk["choices"] for chunk in chunks], last["usage"]["total_tokens"]

    with local_api.serving(tiny_model, max_total_sequence_length=512) as api, ThreadPoolExecutor(8) as pool:
        with pytest.raises(openai.BadRequestError, match="512 tokens"):
            api.complete(prompt=[1] * 600)
        reply = api.complete(prompt=[1] * 500, max_tokens=100, extra_body={"ignore_eos": True})
        assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", 512)
        with no_steps():
            crowd = pool.map(stream, range(8))
            wait_until(lambda: api.metrics()["waiting_sequences"] == 8)
        crowd = list(crowd)
        assert api.metrics()["preemptions"] > 0 and api.metrics()["kv_pages_in_use"] == 0
        assert crowd == list(map(stream, range(8))) and {total for _, total in crowd} == {200}


def test_chats_that_share_a_system_prompt_outlive_the_first(tiny_model):
    def chat(number):
        messages = [{"role": "system", "content": "abc" * 100}, {"role": "user", "content": str(number)}]
        return api.chat(messages=messages, max_tokens=1 + 4 * number, extra_body={"ignore_eos": True})

    with local_api.serving(tiny_model) as api, ThreadPoolExecutor(16) as pool:
        with no_steps():
            calls = []
            for number in range(16):
                calls.append(pool.submit(chat, number))
                wait_until(lambda: api.metrics()["waiting_sequences"] == len(calls))
        assert sum(call.result().usage.prompt_tokens_details.cached_tokens >= 288 for call in as_completed(calls)) == 15
        assert [call.result().choices for call in calls] == [chat(number).choices for number in range(16)]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ('"n": 33', "32"),
        (f'"stop": {json.dumps(["a"] * 33)}', "32"),
        (f'"stop": "{"a" * 257}"', "256"),
        (f'"prompt": {json.dumps(["a"] * 257)}', "256"),
        (f'"metadata": {"[" * 201}{"]" * 201}', "recursion limit"),
        (f'"metadata": {"[" * 1_000_000}', "100000 objects and arrays"),
        (f'"metadata": [{"[]," * 1_390_000}0]', "100000 objects and arrays"),
        ('"priority": 1.5', "priority"),
        (f'"cache_salt": "{"a" * 1025}"', "1024"),
    ],
    ids=["n", "stops", "stop", "batch", "nesting", "endless nesting", "empty lists", "priority", "salt"],
)
def test_input_past_a_limit_is_refused(api, fields, message):
    response = api.post("/v1/completions", data=f'{{"prompt": "a", {fields}}}')
    assert response.status_code == 400 and message in response.json()["error"]["message"]


def test_brackets_count_only_outside_strings(api):
    def status(metadata):
        return api.post("/v1/completions", {"prompt": "a", "max_tokens": 1, "metadata": metadata}).status_code

    texts = ['\\"[{' * 100_000 + "\\", "[" * 200_000]
    assert [status([*texts, *[[]] * lists]) for lists in (99_998, 99_999)] == [200, 400]


def test_the_arguments_of_all_calls_count_together(api):
    call = {"id": "1", "function": {"name": "f", "arguments": json.dumps({"a": [[]] * 60_000})}}
    response = api.post("/tokenize", {"messages": [{"role": "assistant", "tool_calls": [call, call]}]})
    assert "100000 objects and arrays" in response.json()["error"]["message"]


def test_detokenized_text_has_a_limit(api, monkeypatch):
    monkeypatch.setattr("deployments.frontend.input_processor.MAX_DETOKENIZED_BYTES", 10)
    assert [api.post("/detokenize", {"tokens": [97] * count}).status_code for count in (10, 11)] == [200, 400]


def test_a_body_that_is_too_large_is_refused_before_it_is_sent(api):
    with closing(http.client.HTTPConnection(api.url.removeprefix("http://"), timeout=30)) as connection:
        connection.request("POST", "/v1/completions", headers={"Content-Length": 5_000_000})
        assert connection.getresponse().status == 413
    assert api.post("/v1/completions", data=iter([b" " * 1_000_000] * 5)).status_code == 413


@contextmanager
def half_sent(api, size):
    with closing(http.client.HTTPConnection(api.url.removeprefix("http://"), timeout=30)) as connection:
        connection.request("POST", "/v1/completions", b" " * size, {"Content-Length": 2 * size})
        yield connection


def test_a_body_that_stalls_is_given_up_and_holds_no_slot(api, monkeypatch):
    monkeypatch.setattr(bodies, "BODY_TIMEOUT_S", 0.5)
    with half_sent(api, 2 * 10**6) as connection:  # the minimum rate alone would allow it a minute
        assert held(api) == 0
        response = connection.getresponse()
        assert response.status == 408 and "in time" in json.load(response)["error"]["message"]


def test_bodies_being_received_share_a_bound(api, monkeypatch):
    monkeypatch.setattr(bodies, "MAX_ARRIVING_BYTES", 200_000)

    def status(padding):
        return api.post("/tokenize", data='{"prompt": "a"}' + " " * padding).status_code

    with half_sent(api, 190_000):
        wait_until(lambda: status(100_000) == 429)
        assert status(20_000) == 200
    wait_until(lambda: status(100_000) == 200)


def test_a_full_queue_refuses_before_the_body_has_come(api):
    with no_steps(), ExitStack() as streams:
        for _ in range(6):
            streams.enter_context(api.post("/v1/completions", LONG, stream=True))
        assert streams.enter_context(half_sent(api, 10)).getresponse().status == 429
        assert "waiting_sequences" in api.metrics()


def test_the_key_guards_every_route(runtime, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "sécret")
    with local_api.listening(runtime, ApiSettings(), [runtime.frontend]) as api:
        paths = api.get("/openapi.json", headers={"Authorization": "bearer sécret".encode()}).json()["paths"]
        for path, methods in (paths | {"/openapi.json": ["get"], "/health/../metrics": ["get"]}).items():
            for given in (None, "Bearer", "Bearer wrong", "Basic sécret".encode()):
                response = requests.request(next(iter(methods)), api.url + path, headers={"Authorization": given})
                kind = ("type", "authentication_error") if "messages" in path else ("code", "invalid_api_key")
                assert response.status_code == 401 and kind in response.json()["error"].items()
        preflight = {"Origin": "http://a.test", "Access-Control-Request-Method": "POST"}
        assert requests.options(f"{api.url}/v1/completions", headers=preflight).ok
    monkeypatch.setenv(KEY_VARIABLE, "")
    with pytest.raises(ValueError, match="is empty"):
        ApiSettings().required_keys()


def test_several_models_are_chosen_by_name(runtime, tiny_model):
    model = InputProcessor(find_checkpoint(EngineConfig(model=str(tiny_model))))
    second = Frontend("owner/second", model, runtime.frontend.dispatcher)  # one engine stands in for two
    with local_api.listening(runtime, ApiSettings(), [runtime.frontend, second]) as api:
        assert [each.id for each in api.client.models.list()] == [str(tiny_model), "owner/second"]
        assert api.client.models.retrieve("owner/second").id == api.complete(model="owner/second").model
        assert api.post("/v1/completions", {"prompt": "a"}).json()["model"] == str(tiny_model)
        marked = json.dumps({"model": "owner/second", "prompt": "a"}).encode("utf-8-sig")
        assert api.post("/v1/completions", data=marked).json()["model"] == "owner/second"
        for unknown in (api.post("/tokenize", {"model": "third", "prompt": "a"}), api.get("/v1/models/third")):
            assert (unknown.status_code, unknown.json()["error"]["code"]) == (404, "model_not_found")
        for bad in (b'{"model": 1, "prompt": "a"}', b'{"a": ' + b"[" * 1_000_000, b"[]"):
            assert api.post("/v1/completions", data=bad).status_code == 400
        assert 'held_requests{model="owner/second"}' in api.get("/metrics").text
