"""What the model is given for Anthropic's blocks, and for requests in the shapes that Claude Code sends."""

import json

import anthropic
import pytest

from deployments.frontend.request import ChatImage, ChatMessage, ChatToolCall
from deployments.protocols.anthropic.requests import MessagesRequest
from engine_worker.errors import RequestError
from tests.support.local_api import HI, call_text, saying
from tests.support.scripted import ScriptedModel

CACHED = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
READ = {
    "name": "Read",
    "description": "Reads a file.",
    "eager_input_streaming": True,
    "input_schema": {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "properties": {
            "file_path": {"type": "string"},
            "limit": {"type": "integer", "exclusiveMinimum": 0, "maximum": 9007199254740991},
        },
        "required": ["file_path"],
        "additionalProperties": False,
    },
}


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def claude_code(billing="cch=1a2b3;", **fields):
    call = {"type": "tool_use", "id": "toolu_1", "name": "Read", "input": {"file_path": "/a"}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": "No such file.", "is_error": True}
    return {
        "model": "claude-opus-5-5",
        "max_tokens": 128000,
        "system": [text(f"x-anthropic-billing-header: cc_version=2.1; {billing}"), text("You code.", **CACHED)],
        "tools": [READ],
        "messages": [
            {"role": "user", "content": [text("<system-reminder>Be kind.</system-reminder>"), text("Read it.")]},
            {"role": "system", "content": [text("The folder is /.", **CACHED)]},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm", "signature": "s"}]},
            {"role": "assistant", "content": [text("Looking."), call]},
            {"role": "user", "content": [result | CACHED, text("Try /b.")]},
            {"role": "system", "content": "It is Monday."},
        ],
        "metadata": {"user_id": json.dumps({"session_id": "s"})},
        "thinking": {"type": "adaptive", "display": "omitted"},
        "output_config": {"effort": "medium"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    } | fields


def chat_of(*messages, **fields):
    return MessagesRequest.from_fields({"messages": [*messages]} | fields).to_request().prompt


def test_a_turn_of_claude_code(api):
    client = anthropic.Anthropic(base_url=api.url, auth_token="none", max_retries=0, timeout=60)
    with (
        saying(f"<tool_call>[{call_text('Read', file_path='/b')}]</tool_call>"),
        client.beta.messages.stream(**claude_code(), betas=["claude-code-20250219"]) as stream,
    ):
        message = stream.get_final_message()
        assert stream.response.headers["X-Ignored-Fields"] == "thinking.display"
    assert (message.stop_reason, message.content[0].input) == ("tool_use", {"file_path": "/b"})

    usage = api.post("/v1/messages", claude_code("cch=9f8e7;", max_tokens=1)).json()["usage"]
    assert usage["input_tokens"] <= 16 < usage["cache_read_input_tokens"]


def test_claude_codes_request_for_a_title(api):
    schema = {"type": "object", "properties": {"title": {"type": "string"}}, "required": ["title"]}
    body = claude_code(tools=[], messages=HI, output_config={"format": {"type": "json_schema", "schema": schema}})
    with saying('{"title": "A greeting"}'):
        assert json.loads(api.post("/v1/messages", body).json()["content"][0]["text"]) == {"title": "A greeting"}


def test_the_messages_of_claude_code():
    assert chat_of(**claude_code()).messages == [
        ChatMessage("system", ["You code."]),
        ChatMessage("user", ["<system-reminder>Be kind.</system-reminder>", "Read it."]),
        ChatMessage("system", ["The folder is /."]),
        ChatMessage(
            "assistant", ["Looking."], None, [ChatToolCall("toolu_1", "Read", {"file_path": "/a"})], None, "Hm"
        ),
        ChatMessage("tool", ["Error:", "No such file."], tool_call_id="toolu_1"),
        ChatMessage("user", ["Try /b."]),
        ChatMessage("system", ["It is Monday."]),
    ]


def test_text_that_was_joined_to_the_billing_header_is_kept():
    assert chat_of(*HI, system="x-anthropic-billing-header: a;\nYou code.").messages[0].content == ["You code."]


def test_documents_search_results_and_images_in_a_result():
    blocks = [
        {"type": "document", "title": "T", "source": {"type": "text", "media_type": "text/plain", "data": "a"}},
        {"type": "document", "source": {"type": "content", "content": "b"}},
        {"type": "search_result", "source": "S", "title": "U", "content": [text("c")]},
        {"type": "tool_reference", "tool_name": "Read"},
        {"type": "image", "source": {"type": "url", "url": "https://a.test/d.png"}},
    ]
    (result,) = chat_of(
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": blocks}]}
    ).messages
    assert result.content == ["T", "a", "b", "U", "S", "c", "Read", ChatImage("https://a.test/d.png")]


def test_a_system_message_may_last_for_one_turn():
    brief = {"role": "system", "content": "Now.", "clear_at": "next_user_message"}
    roles = [
        message.role for message in chat_of(*HI, brief, {"role": "assistant", "content": "A"}, *HI, brief).messages
    ]
    assert roles == ["user", "assistant", "user", "system"]


def test_tools_that_are_added_and_removed():
    def names(*changes):
        blocks = [{"type": f"tool_{kind}", "tool": tool} for kind, tool in changes]
        return [tool.name for tool in chat_of(*HI, {"role": "system", "content": blocks}, tools=[READ]).tools]

    read = {"type": "tool_reference", "name": "Read"}
    new = {"type": "tool_definition", "definition": READ | {"name": "New"}}
    assert names(("addition", new), ("removal", read)) == ["New"]
    assert names(("removal", read), ("addition", read)) == ["Read"]
    with pytest.raises(RequestError, match="'Other' is added or removed"):
        names(("addition", read | {"name": "Other"}))


def test_an_empty_prefill_is_none():
    assert chat_of(*HI, {"role": "assistant", "content": ""}) == chat_of(*HI)


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({}, "/"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "True/"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}, "True/high"),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, "False/none"),
        ({"thinking": {"type": "adaptive"}, "chat_template_kwargs": {"enable_thinking": False}}, "False/"),
        ({"messages": [*HI, {"role": "system", "output_config": {"effort": "low"}}]}, "True/low"),
    ],
)
def test_thinking_sets_the_templates_variables(tmp_path, fields, prompt):
    model = ScriptedModel(tmp_path, "{{ messages[0].content }}{{ enable_thinking }}/{{ reasoning_effort }}")
    assert model.inputs.detokenize(model.inputs.tokenize(chat_of(*HI, **fields), False, ())) == f"Hi{prompt}"
