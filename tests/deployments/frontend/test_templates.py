"""Whatever a template refuses or leaves out, the whole chat reaches the model."""

import json
import re

import pytest

from deployments.frontend.chat_format import ChatFormat
from deployments.frontend.chat_template import compile_template
from deployments.protocols.openai.requests import Conversation
from engine_worker.errors import RequestError
from tests.support import tiny
from tests.support.conventions import TOOLS
from tests.support.scripted import HI

TURNS = "{% for m in messages if m.role != 'system' %}|{{ m.role }}:{{ m.content }}{% endfor %}"
FIRST = "{% if messages[0].role == 'system' %}{{ messages[0].content }}{% set messages = messages[1:] %}{% endif %}"
ALTERNATION = (
    "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
    "{% if m.role != loop.cycle('user', 'assistant') or not m.content %}{{ raise_exception('must alternate') }}"
    "{% endif %}{% endfor %}"
)
NATIVE_TOOLS = (
    "{{ tools }}{% for m in messages %}|{{ m.role }}:{{ m.content }}{% for c in m.tool_calls %}"
    "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}"
)
TEMPLATES = {
    "no system": TURNS,
    "refuses system": "{{ raise_exception('no') if messages[0].role == 'system' }}" + TURNS,
    "first system": FIRST + TURNS,
    "last system": "{{ (messages | selectattr('role', 'eq', 'system') | list | last or {}).content }}" + TURNS,
    "system only before a last user": "{% if messages[-1].role == 'user' %}" + FIRST + "{% endif %}" + TURNS,
    "alternating": FIRST + ALTERNATION + TURNS,
    "alternating but for calls": FIRST + ALTERNATION + NATIVE_TOOLS,
    "tools only before a user": FIRST
    + "{% if messages | selectattr('role', 'eq', 'user') | list %}{{ tools }}{% endif %}"
    + NATIVE_TOOLS.removeprefix("{{ tools }}"),
    "only parts": "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}",
}
CHATS = [
    "system",
    "assistant",
    "user tool",
    "system user",
    "system user assistant",
    "system assistant user",
    "assistant user",
    "system user assistant developer user",
    "system user developer assistant system",
    "system user call tool user",
    "system user assistant call tool assistant user",
]


def render(folder, template, **fields):
    return ChatFormat(folder, template).render(Conversation(**fields).to_chat())


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_text_and_no_tool_is_lost(tmp_path, name):
    format = ChatFormat(tmp_path, TEMPLATES[name])
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}
    for roles in map(str.split, CHATS):
        messages = [
            {"role": role, "content": f"text{n}"} | (call if role == "call" else {}) for n, role in enumerate(roles)
        ]
        for tools in ([], TOOLS):
            prompt = format.render(Conversation(messages=messages, tools=tools).to_chat())
            assert sorted(re.findall(r"text(\d)", prompt)) == [*map(str, range(len(roles)))], roles
            assert ("get_weather" in prompt) == bool(tools)


def test_a_system_message_is_moved_only_if_it_must_be(tmp_path):
    messages = [{"role": "system", "content": "Hi"}, *HI, {"role": "developer", "content": "B"}]
    assert render(tmp_path, TEMPLATES["first system"], messages=messages) == "Hi|user:Hi\n\nB"
    assert render(tmp_path, TURNS, messages=messages[:2]) == "|user:Hi\n\nHi"
    edited = "{{ messages[0].content | replace('Hi', 'Ho') }}" + TURNS
    assert render(tmp_path, edited, messages=messages[:2]) == "Ho|user:Hi"


def test_an_empty_answer_may_be_sent_back(tmp_path):
    messages = [*HI, {"role": "assistant", "content": ""}, *HI]
    assert render(tmp_path, TEMPLATES["alternating"], messages=messages) == "|user:Hi|assistant: |user:Hi"
    assert render(tmp_path, TURNS, messages=messages) == "|user:Hi|assistant:|user:Hi"


def test_tools_that_no_arrangement_shows_are_not_lost_silently(tmp_path):
    template = NATIVE_TOOLS.replace("{{ tools }}", "{{ tools if not quiet }}")
    with pytest.raises(RequestError, match="leaves out the tools"):
        render(tmp_path, template, messages=HI, tools=TOOLS, chat_template_kwargs={"quiet": True})


def test_a_refusal_that_no_arrangement_avoids_is_passed_on(tmp_path):
    with pytest.raises(RequestError, match="refused these messages: system"):
        render(tmp_path, "{{ raise_exception(messages[0].role) }}", messages=[{"role": "system", "content": "A"}, *HI])


def test_a_text_models_template_may_be_in_chat_template_json(tmp_path):
    tiny.write_json(tmp_path / "chat_template.json", {"chat_template": TURNS})
    assert render(tmp_path, None, messages=HI) == "|user:Hi"
    (tmp_path / "chat_template.jinja").write_text("own" + TURNS)
    assert render(tmp_path, None, messages=HI) == "own|user:Hi"


def test_json_is_indented_unless_that_multiplies_its_length():
    template = compile_template("{{ value | tojson(indent=4) }}")
    assert template.render(value=TOOLS) == json.dumps(TOOLS, indent=4, ensure_ascii=False)
    with pytest.raises(ValueError, match="nested so deeply"):
        template.render(value=json.loads("[" * 180 + "0," * 30_000 + "0" + "]" * 180))
