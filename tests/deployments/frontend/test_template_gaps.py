"""Templates that walk a tool's schema, or that rearrange calls and results, and miss something."""

import json

import pytest

from deployments.frontend.chat_format import ChatFormat
from deployments.frontend.template_tools import UNSEEN_PARAMETERS
from deployments.protocols.openai.requests import Conversation
from tests.support.conventions import FAMILIES, TOOLS, each, template
from tests.support.scripted import HI

CALLS = each("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")
WALKING = (
    "{% macro fields(schema) %}{% for name, p in schema.properties | items if name not in ('type', 'description') %}"
    "({{ name }}{{ '=' + (p.default if p.enum or p.oneOf else p.default | tojson) if p.default is defined }}"
    "{{ fields(p) }}){% endfor %}{% endmacro %}"
) + template(
    CALLS,
    "{% for t in tools %}{{ t.function.name }}{{ fields(t.function.parameters) }}//{{ t.function.description }}"
    "{% endfor %}",
)
# It shows a result only with its call, and a message's text after both, which ends the turn.
RESULTS_INSIDE = (
    "{{ tools if tools }}{% for m in messages if m.role != 'tool' %}|{{ m.role }}:{% set calls = m.tool_calls %}"
    + CALLS
    + "{% for c in calls %}{% for r in messages if r.tool_call_id == c.id %}<{{ c.function.name }}={{ r.content }}>"
    "{% endfor %}{% endfor %}{{ m.content + '.' if m.content }}{% endfor %}"
)
INNER = {"type": "object", "properties": {"inner": {"type": "string"}}}


def render(folder, source, **fields):
    return ChatFormat(folder, source).render(Conversation(**{"messages": HI} | fields).to_chat())


def shown(folder, parameters, source=WALKING):
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    return render(folder, source, tools=tools).partition("|user")[0]


def round_trip(number, text):
    call = {"id": f"id0000{number:03}", "function": {"name": "get_time"}}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "noon"}
    return [{"role": "assistant", "content": text, "tool_calls": [call]}, result]


def test_text_stays_before_its_calls(tmp_path):
    messages = [*HI, *round_trip(1, "I look"), *round_trip(2, ""), *round_trip(3, "Again")]
    call = "[TOOL_CALLS]get_time[ARGS]{}<get_time=noon>"
    expected = f"|user:Hi.|assistant:I look{call}|assistant:{call}|assistant:Again{call}"
    assert render(tmp_path, RESULTS_INSIDE, messages=messages) == expected


@pytest.mark.parametrize(
    ("name", "expected"), [("mistral-list", "I look[TOOL_CALLS]["), ("llama", "I look|assistant:{")]
)
def test_text_beside_calls_is_not_dropped(tmp_path, name, expected):
    source = FAMILIES[name].template.replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}")
    assert f"|assistant:{expected}" in render(tmp_path, source, messages=[*HI, *round_trip(1, "I look")], tools=TOOLS)


def test_a_result_without_a_call_becomes_text(tmp_path):
    messages = [*HI, round_trip(1, "")[1], *round_trip(2, "")]
    prompt = render(tmp_path, RESULTS_INSIDE, messages=messages)
    assert prompt.startswith("|user:Hi.|user:<tool_response>\nnoon\n</tool_response>.") and prompt.endswith("=noon>")


@pytest.mark.parametrize(
    "unseen",
    [
        {"properties": {"description": {"type": "string"}}},
        {"properties": {"a": {"type": "object", "properties": {"type": {"type": "string"}}}}},
        {"$defs": {"b": INNER}, "properties": {"a": {"$ref": "#/$defs/b"}}},
        {"properties": {"a": {"anyOf": [INNER, {"type": "null"}]}}},
        {"properties": {"a": {"type": "array", "items": INNER}}},
        {"allOf": [INNER]},
    ],
)
def test_what_a_template_skips_is_in_the_description(tmp_path, unseen):
    parameters = unseen | {"properties": unseen.get("properties", {}) | {"plain": INNER}}
    assert shown(tmp_path, parameters).endswith(
        "(plain(inner))//" + UNSEEN_PARAMETERS.format(schema=json.dumps(unseen))
    )
    assert "More about" not in shown(tmp_path, parameters, FAMILIES["hermes"].template)


def test_a_schema_that_is_shown_whole_gets_no_note(tmp_path):
    parameters = {"properties": {"a": INNER, "b": {"type": "array", "items": {"type": "string"}}}}
    assert shown(tmp_path, parameters | {"additionalProperties": False}) == "f(a(inner))(b)//"


def test_a_default_of_any_type_beside_choices(tmp_path):
    properties = {
        "a": {"enum": [1, 2], "default": 1},
        "b": {"oneOf": [{"type": "null"}], "default": None},
        "c": {"enum": ["x"], "default": "x"},
        "d": {"default": 1},
    }
    assert shown(tmp_path, {"properties": properties}) == "f(a=1)(b=null)(c=x)(d=1)//"
    assert '"default": 1}, "b"' in shown(tmp_path, {"properties": properties}, FAMILIES["hermes"].template)
