"""Every family's calls and thoughts, with its markers as special tokens and as plain text."""

import json
import logging
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deployments.frontend.delta import Delta
from deployments.frontend.message_parser import MessageParser
from engine_worker.text.preamble import PreambleReader
from tests.support.conventions import CALLS, FAMILIES, TOOLS
from tests.support.scripted import HI, ScriptedModel

HISTORY = [
    *HI,
    {
        "role": "assistant",
        "reasoning": "Hm",
        "tool_calls": [
            {"id": f"call_{name}", "function": {"name": name, "arguments": json.dumps(arguments)}}
            for name, arguments in [("get_weather", {"city": "Oslo"}), ("get_time", {})]
        ],
    },
    {"role": "tool", "tool_call_id": "call_get_time", "content": "noon"},
    {"role": "tool", "tool_call_id": "call_get_weather", "content": "cold"},
]
JSON_OBJECT = {"response_format": {"type": "json_object"}}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        (name, special): ScriptedModel(tmp_path_factory.mktemp("model"), each.template, each.markers.split(), special)
        for name, each in FAMILIES.items()
        for special in (True, False)
    }


@pytest.fixture
def logged(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("deployments"), "propagate", True)  # `show_logs` turns it off
    caplog.set_level(logging.INFO, "deployments")
    return caplog


def every_family(test):
    test = pytest.mark.parametrize("special", [True, False], ids=["special", "text"])(test)
    return pytest.mark.parametrize("name", FAMILIES)(test)


@every_family
def test_calls(models, name, special):
    model, family = models[name, special], FAMILIES[name]
    calls = CALLS[: family.count]
    for choice in ("auto", "required"):
        options = {"tools": TOOLS, "tool_choice": choice, "reasoning_effort": "low"}
        assert model.say(family.calls, **options) == ("", "", calls, "tool_calls")
        assert model.say(family.thought.format("Hm") + family.calls, **options) == ("Hm", "", calls, "tool_calls")
        assert model.say(family.calls.replace("get_weather", "get_other"), **options) is None
        assert (model.say(family.calls, **options, parallel_tool_calls=False) is None) == (family.count > 1)
    assert model.say(family.calls, tools=TOOLS, **JSON_OBJECT) == ("", "", calls, "tool_calls")
    if family.follows_text:
        assert model.say("I look.\n" + family.calls, tools=TOOLS) == ("", "I look.", calls, "tool_calls")


@every_family
def test_thoughts_and_answers(models, name, special):
    model, family = models[name, special], FAMILIES[name]
    start = family.thought.format("I use <tool_call>{") + family.header
    for options in ({}, {"tools": TOOLS}, JSON_OBJECT, {"tools": TOOLS} | JSON_OBJECT):
        assert model.say(start + '{"n": 1}', **options, reasoning_effort="low") == (
            "I use <tool_call>{",
            '{"n": 1}',
            [],
            "stop",
        )
        assert model.say(family.header + '{"n": 1}', **options) == ("", '{"n": 1}', [], "stop")
    assert model.say(start + "No", tools=TOOLS, tool_choice="required") is None
    assert model.say(start + "{}", **JSON_OBJECT, reasoning_effort="none") is None
    assert model.say(start + "Yes, I do", stop=["I", "final", "\n"])[1:] == ("Yes, ", [], "stop")


@every_family
def test_whatever_the_grammar_allows_is_read_as_valid_calls(models, name, special):
    point = {"type": "object", "properties": {"x": {"type": "integer", "minimum": 1, "maximum": 9}}, "required": ["x"]}
    properties = {
        "unit": {"enum": ["C", "1", 2, None]},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "on": {"type": ["boolean", "null"]},
        "a point": {"anyOf": [{"$ref": "#/$defs/point"}, {"type": "null"}]},
    }
    schema = {
        "properties": properties,
        "required": ["code"],
        "$defs": {"point": point | {"additionalProperties": False}},
    }
    tools = [{"type": "function", "function": {"name": name, "parameters": schema}} for name in ("f", "f_2")]
    for seed in range(4):
        options = {"tools": tools, "tool_choice": "required", "reasoning_effort": "none"}
        _, text, calls, reason = models[name, special].ramble(seed, b'"}]<>/', 3000, **options)
        assert (text, reason) == ("", "tool_calls")
        for _, arguments in calls:
            jsonschema.validate(arguments, schema | {"additionalProperties": False})


@every_family
@settings(max_examples=15)
@given(st.data())
def test_how_the_text_is_cut_makes_no_difference(models, name, special, data):
    family, format = FAMILIES[name], models[name, special].prepare(tools=TOOLS).format

    def parse(parts):
        preamble, parser, delta = PreambleReader(format.preamble), MessageParser(format), Delta(0, finish_reason="stop")
        for part in parts:
            parser.add(preamble.add(part, is_last=False), delta)
        parser.add(preamble.add("", is_last=True), delta)
        parser.finish(delta, met_stop_string=False)
        calls = [(call.name, call.arguments) for call in delta.calls]
        return preamble.take_reasoning(), delta.text, calls, delta.finish_reason

    fragments = [family.thought.format("a"), family.header, family.calls, *family.markers.split(), *'< \na{"']
    text = format.marks.apply("".join(data.draw(st.lists(st.sampled_from(fragments), max_size=5))))
    text = text[: len(text) - data.draw(st.integers(0, len(text)))]
    assert parse(text) == parse([text]) == parse(re.findall("(?s).{1,7}", text))


@pytest.mark.parametrize("name", FAMILIES)
def test_the_model_is_shown_the_tools_and_its_calls_in_a_form_that_it_may_write(models, name):
    model = models[name, True]
    assert "get_time" in model.prompt(tools=TOOLS)
    prompt = model.prompt(messages=HISTORY, tools=TOOLS)
    assert "noon" in prompt and "cold" in prompt and "<tool_response>" not in prompt
    turns = [
        turn.rpartition("Hm")[2].removeprefix("[/THINK]").removeprefix("<channel|>")
        for turn in prompt.split("|assistant:")[1:-1]
    ]
    texts = [re.split(r"\|tool(?:_response)?:|<\|call\|>", turn)[0] for turn in turns]
    calls = [call for text in texts for call in model.say(text, tools=TOOLS)[2]]
    assert sorted(calls) == [("get_time", {}), ("get_weather", {"city": "Oslo"})]


def test_each_result_has_its_calls_id_in_the_models_own_form(models):
    kimi = models["kimi", True].prompt(messages=HISTORY)
    assert "noonfunctions.get_time:1" in kimi and "coldfunctions.get_weather:0" in kimi
    mistral = models["mistral-list", True].prompt(messages=HISTORY)
    weather, time = re.findall(r'"id": "([A-Za-z0-9]{9})"', mistral)
    assert weather != time and f"noon{time}" in mistral and f"cold{weather}" in mistral


def test_harmony_shows_each_result_after_its_own_call(models):
    assert re.search("get_time.*noon.*Hm.*get_weather.*cold", models["harmony", True].prompt(messages=HISTORY))


def test_mistral_is_shown_its_earlier_thought(models):
    assert "|assistant:[THINK]Hm[/THINK][TOOL_CALLS]" in models["mistral", True].prompt(messages=HISTORY)


@pytest.mark.parametrize("special", [True, False])
def test_harmonys_other_forms(models, special):
    thoughts = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary<|message|>I look.<|end|>"
    call = "<|start|>assistant to=functions.get_time<|channel|>commentary json<|message|>{}"
    model = models["harmony", special]
    assert model.say(thoughts + call, tools=TOOLS) == ("Hm\nI look.", "", CALLS[1:], "tool_calls")
    assert model.say("<|channel|>final <|constrain|>json<|message|>{}", **JSON_OBJECT) == ("", "{}", [], "stop")
    assert model.say("{}", **JSON_OBJECT) is None


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        ("<|channel|>analysis to=python code<|message|>1 + 1", "1 + 1", ""),
        (" to=browser.find<|channel|>commentary json<|message|>{}", "{}", ""),
        ("<|channel|>final text<|message|>Yes", "", "Yes"),
        ("<|channel|>analysis<|message|>Hm<|end|><|channel|>final<|message|>Yes", "Hm", "Yes"),
        ("<|channel|>final<|message|>Yes<|end|><|start|>assistant<|channel|>analysis<|message|>Hm", "Hm", "Yes"),
    ],
)
def test_no_harmony_header_reaches_the_text(models, text, reasoning, content):
    assert models["harmony", True].say(text) == (reasoning, content, [], "stop")


@pytest.mark.parametrize(
    ("name", "ending", "options"),
    [
        ("harmony", "<|channel|>final<|message|>", {}),
        ("harmony", "<|channel|>final<|message|>", JSON_OBJECT),
        ("harmony", "<|channel|>commentary to=functions.", {"tools": TOOLS}),
        ("gemma", "", {}),
    ],
)
def test_a_marker_that_is_cut_short_is_dropped(models, name, ending, options):
    model = models[name, True]
    tokens = model.inputs.tokenizer.encode(FAMILIES[name].thought.format("?") + ending, add_special_tokens=False)
    for length in range(1, len(tokens)):
        assert model.say_until_cut(tokens[:length], **options)[:2] in (("", ""), ("?", ""))


def test_the_letters_of_a_special_token_are_only_text(models):
    text = "[THINK] and [TOOL_CALLS]get_time[ARGS]{}"
    assert models["mistral", True].say([*text.encode()], tools=TOOLS) == ("", text, [], "stop")


@pytest.mark.parametrize("name", ["llama", "mistral", "harmony", "gemma", "granite"])
def test_a_special_token_out_of_place_is_dropped(models, name):
    markers = FAMILIES[name].markers.replace(" ", "")
    assert models[name, True].say(f"a{markers}b") == ("", "ab", [], "stop")


def test_a_result_that_would_look_like_the_users_words_is_tagged_if_the_model_has_the_tag(tmp_path):
    template = FAMILIES["smollm3"].template.replace("m.role", "m.role.replace('tool', 'user')")
    prompt = ScriptedModel(tmp_path, template, ["<tool_response>"], special=False).prompt(messages=HISTORY, tools=TOOLS)
    assert "|user:<tool_response>\nnoon\n</tool_response>\n<tool_response>\ncold\n</tool_response>|" in prompt


def test_a_thought_that_is_closed_twice(models):
    answer = models["smollm3", False].say("<think>Hm</think>\n</think>\nYes </think>", tools=TOOLS)
    assert answer == ("Hm", "Yes </think>", [], "stop")


def test_a_template_that_fails_on_tools_gets_the_generic_form(tmp_path):
    template = "{{ raise_exception('no') if tools }}" + FAMILIES["deepseek-v3"].template
    assert "<tool_call>[" in ScriptedModel(tmp_path, template, FAMILIES["deepseek-v3"].markers.split()).prompt(
        tools=TOOLS
    )


def test_granites_response_tags_are_dropped_only_around_an_answer_after_a_thought(tmp_path):
    model = ScriptedModel(tmp_path, "Answer between <response></response>.")
    for answer in ("Yes", "<response>Yes</response>", "End it with </response> as usual."):
        assert model.say(f"<think>Hm</think><response>{answer}</response>") == ("Hm", answer, [], "stop")
        assert model.say(answer) == ("", answer, [], "stop")
    assert model.say("<think>Hm</think>Write </response>")[1] == "Write </response>"


@pytest.mark.parametrize("name", ["mistral", "mistral-list", "gemma", "kimi", "granite"])
def test_a_convention_needs_its_tokens(tmp_path, name, logged):
    assert "<tool_call>[" in ScriptedModel(tmp_path, FAMILIES[name].template).prompt(tools=TOOLS)
    assert f"the tokenizer lacks {FAMILIES[name].calls[:5]}" in logged.text and "Tool calls: generic." in logged.text


def test_the_conventions_are_logged(tmp_path, logged):
    ScriptedModel(tmp_path, FAMILIES["gemma"].template, FAMILIES["gemma"].markers.split())
    assert "Tool calls: Gemma. Thoughts: Gemma." in logged.messages


def test_a_distilled_model_without_deepseeks_tokens_gets_the_generic_form(tmp_path):
    assert "<tool_call>[" in ScriptedModel(tmp_path, FAMILIES["deepseek-v3"].template).prompt(tools=TOOLS)


@pytest.mark.parametrize(("stop", "count", "reason"), [("</tool_call>", 1, "tool_calls"), ("time", 1, "length")])
def test_a_stop_string_between_calls(models, stop, count, reason):
    _, _, calls, found = models["hermes", True].say(FAMILIES["hermes"].calls, tools=TOOLS, stop=stop)
    assert (len(calls), found) == (count, reason)
