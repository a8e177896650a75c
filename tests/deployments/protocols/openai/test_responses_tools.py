"""Custom tools and namespaces, and requests in the shapes that Codex sends."""

import json

import openai
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import ResponseStreamEvent

from deployments.frontend.request import ChatToolCall
from deployments.protocols.openai.responses_request import ResponsesRequest
from deployments.protocols.openai.responses_tools import CustomInput
from tests.support.local_api import call_text, saying

PATCH = '*** Begin Patch\n+print("é\\n")\n*** End Patch'
LARK = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch" /(.|\\n)+/'}
APPLY = {"type": "custom", "name": "apply_patch", "description": "Edits files.", "format": LARK}
COMMAND = {"type": "object", "properties": {"cmd": {"type": "string"}}, "additionalProperties": False}
RUN = {"type": "function", "name": "run", "description": "Runs a command.", "strict": False, "parameters": COMMAND}
REMOTE = {"type": "namespace", "name": "mcp__remote", "description": "Another machine.", "tools": [RUN, APPLY]}
TOOLS = [RUN, APPLY, REMOTE]
HISTORY = [
    {"type": "message", "id": "msg_1", "role": "developer", "content": [{"type": "input_text", "text": "You code."}]},
    {"type": "message", "id": "msg_2", "role": "user", "content": [{"type": "input_text", "text": "<cwd>/a</cwd>"}]},
    {"type": "message", "id": "msg_3", "role": "user", "content": [{"type": "input_text", "text": "Fix it."}]},
    {"type": "reasoning", "summary": [], "content": None, "encrypted_content": None},
    {"type": "function_call", "call_id": "a", "name": "run", "namespace": "mcp__remote", "arguments": '{"cmd":"ls"}'},
    {"type": "custom_tool_call", "status": "completed", "call_id": "b", "name": "apply_patch", "input": PATCH},
    {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "main.py"}]},
    {"type": "custom_tool_call_output", "call_id": "b", "name": "apply_patch", "output": "Done."},
]
CODEX = {
    "model": "any",
    "stream": True,
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "session",
    "client_metadata": {"session_id": "session"},
}
FOR_OTHER_MODELS = CODEX | {
    "input": HISTORY,
    "tools": [*TOOLS, {"type": "web_search", "external_web_access": False}],
    "reasoning": {"summary": "auto"},
}
FOR_ITS_OWN_MODELS = CODEX | {
    "input": [{"type": "additional_tools", "id": "at_1", "role": "developer", "tools": TOOLS}, *HISTORY],
    "reasoning": {"effort": "low", "context": "all_turns"},
    "text": {"verbosity": "low"},
}


def calls(*texts):
    return saying(f"<tool_call>[{', '.join(texts)}]</tool_call>")


def output(api, **options):
    return api.client.responses.create(**{"model": "any", "input": "Hi", "tools": TOOLS} | options).output


@pytest.mark.parametrize(
    ("body", "ignored"),
    [(FOR_OTHER_MODELS, "tools[].web_search"), (FOR_ITS_OWN_MODELS, "text.verbosity, reasoning.context")],
)
def test_a_turn_of_codex(api, body, ignored):
    with calls(call_text("apply_patch", input=PATCH), call_text("mcp__remote__run", cmd="ls")):
        reply = api.post("/v1/responses", body)
    assert reply.headers["X-Ignored-Fields"] == ignored
    lines = [line.removeprefix(b"data: ") for line in reply.content.splitlines() if line.startswith(b"data: ")]
    events = [*map(pydantic.TypeAdapter(ResponseStreamEvent).validate_json, lines)]
    custom, function = events[-1].response.output
    assert (custom.type, custom.name, custom.namespace, custom.input) == (
        "custom_tool_call",
        "apply_patch",
        None,
        PATCH,
    )
    assert (function.name, function.namespace, json.loads(function.arguments)) == ("run", "mcp__remote", {"cmd": "ls"})
    *deltas, done = [event for event in events if event.type.startswith("response.custom_tool_call_input.")]
    assert len(deltas) > 1 and "".join(event.delta for event in deltas) == done.input == PATCH


def test_the_model_sees_earlier_calls_as_it_would_write_them():
    chat = ResponsesRequest.from_fields(FOR_OTHER_MODELS).to_request().prompt
    assert [tool.name for tool in chat.tools] == ["run", "apply_patch", "mcp__remote__run", "mcp__remote__apply_patch"]
    assert ["Another machine." in tool.description for tool in chat.tools] == [False, False, True, False]
    assert LARK["definition"] in chat.tools[1].parameters["properties"]["input"]["description"]
    *_, assistant, listed, patched = chat.messages
    assert assistant.tool_calls == [
        ChatToolCall("a", "mcp__remote__run", {"cmd": "ls"}),
        ChatToolCall("b", "apply_patch", {"input": PATCH}),
    ]
    assert [(each.tool_call_id, *each.content) for each in (listed, patched)] == [("a", "main.py"), ("b", "Done.")]


@pytest.mark.parametrize(
    ("choice", "called"),
    [
        ({"type": "custom", "name": "apply_patch"}, {(None, "apply_patch")}),
        ({"type": "function", "name": "run", "namespace": "mcp__remote"}, {("mcp__remote", "run")}),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "run"}]},
            {(None, "run")},
        ),
        (
            {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "namespace", "name": "mcp__remote"}]},
            {("mcp__remote", "apply_patch")},
        ),
    ],
)
def test_tool_choice(api, choice, called):
    with calls(call_text("mcp__remote__apply_patch", input="")):
        items = output(api, tool_choice=choice, max_output_tokens=70, temperature=0)
    assert {(item.namespace, item.name) for item in items} == called


def test_a_custom_tools_regex_is_enforced(api):
    tool = {"type": "custom", "name": "pick", "format": {"type": "grammar", "syntax": "regex", "definition": "ab|cd"}}
    with calls(call_text("pick", input="cx")):
        assert output(api, tools=[tool], parallel_tool_calls=False, temperature=0)[0].input == "cd"


def test_a_custom_call_that_is_cut_short(api):
    with calls(call_text("apply_patch", input="abc\ndef")):
        (item,) = output(
            api, max_output_tokens=len('<tool_call>[{"name": "apply_patch", "arguments": {"input": "abc\\')
        )
    assert (item.status, item.input) == ("incomplete", "abc")


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text(st.sampled_from('a"\\\n\0:u}é🙂\ud83c')), st.booleans(), st.integers(1, 9))
def test_input_is_read_from_arguments_however_they_are_cut(text, escapes, size):
    arguments = json.dumps({"input": text}, ensure_ascii=escapes or "\ud83c" in text, indent=1)
    reader = CustomInput()
    read = "".join(reader.add(arguments[start : start + size]) for start in range(0, len(arguments), size))
    assert read == text.replace("\ud83c", "\ufffd")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [REMOTE, RUN | {"name": "mcp__remote__run"}]}, "the same name"),
        ({"tools": [REMOTE | {"name": f"n{n}"} for n in range(129)]}, "up to 256"),
        ({"tools": [{"type": "web_search", "external_web_access": True}]}, "'web_search' are not supported"),
        ({"tool_choice": {"type": "function", "name": "run", "namespace": "other"}}, "not in tools"),
        ({"input": [{"type": "additional_tools", "tools": []}]}, "no message"),
    ],
)
def test_refusals(api, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        output(api, **fields)
