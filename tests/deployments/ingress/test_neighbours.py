"""Heavy clients beside a light one. What a client waits for is shown by what ends first, never by a clock."""

import json
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import openai
import pytest

from deployments.frontend import grammar_check
from deployments.frontend.helpers import Limits
from deployments.ingress import whole_replies
from engine_worker.engine import Engine
from tests.support import local_api
from tests.support.servers import events, wait_until

TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}


def in_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}


def slow_schema(patterns):
    return in_schema({"type": "object", "patternProperties": {f"^k{n}_.*": {} for n in range(patterns)}})


def light_chats(api, number=0):
    schema = in_schema({"type": "integer", "maximum": number})
    for options in ({}, {"response_format": schema}, {"tools": [TOOL], "tool_choice": "required"}):
        assert api.chat(max_tokens=2, **options).choices[0].finish_reason


def test_two_batches_without_end_leave_room_for_chats(tiny_model):
    batch = {"prompt": ["a"] * 8, "n": 32, "max_tokens": 30000, "ignore_eos": True, "stream": True}
    with local_api.serving(tiny_model, max_num_sequence=8) as api:
        with api.post("/v1/completions", batch, stream=True), api.post("/v1/completions", batch, stream=True):
            wait_until(lambda: api.metrics()["waiting_sequences"] == 504)
            light_chats(api)
            assert api.metrics()["finished_requests"] == 3
        wait_until(lambda: api.metrics()["waiting_sequences"] == api.metrics()["running_sequences"] == 0)


def test_slow_schemas_are_refused_and_hold_up_no_other(api):
    with ThreadPoolExecutor(2) as pool, patch.object(grammar_check, "SLOW", Limits(1, 2**30)):
        slow = [pool.submit(api.chat, response_format=slow_schema(1500 + number)) for number in range(2)]
        light_chats(api, 12345)
        assert not all(each.done() for each in slow)
        assert all("more than 1 s to compile" in each.exception().message for each in slow)
    with patch.object(grammar_check, "in_helper", None), pytest.raises(openai.BadRequestError, match="to compile"):
        api.chat(response_format=slow_schema(1500))


def test_a_schema_that_is_slow_but_within_the_limit_is_enforced(api):
    with (
        patch.object(grammar_check, "QUICK", Limits(1e-6, 2**30)),
        patch.object(Engine, "prepare", autospec=True, side_effect=Engine.prepare) as prepare,
        local_api.saying('{"k7_a":1}'),
    ):
        assert json.loads(api.chat(response_format=slow_schema(100)).choices[0].message.content) == {"k7_a": 1}
    assert prepare.call_args.args[1].has_slow_grammar


def test_only_the_largest_unstreamed_reply_is_ended_for_its_logprobs(api, monkeypatch):
    monkeypatch.setattr(whole_replies, "MAX_LOGPROBS", 21 * 40)
    large = {"prompt": [1], "n": 4, "logprobs": 20, "ignore_eos": True}
    with ThreadPoolExecutor(2) as pool:
        with local_api.no_steps():
            bodies = large | {"max_tokens": -1}, large | {"n": 1, "max_tokens": 30}
            calls = [pool.submit(api.post, "/v1/completions", body) for body in bodies]
            wait_until(lambda: api.metrics()["waiting_sequences"] == 5)
        assert [call.result().status_code for call in calls] == [400, 200] and "Set stream" in calls[0].result().text
    assert [api.post("/v1/completions", large | {"max_tokens": n}).status_code for n in (10, 11)] == [200, 400]
    assert len(events(api.post("/v1/completions", large | {"max_tokens": 20, "stream": True}))) == 80
