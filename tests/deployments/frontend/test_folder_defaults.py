"""What a model's folder, or a setting, decides about prompts and sampling."""

import json
from dataclasses import replace

import pytest
from pydantic import ValidationError

from deployments.frontend.input_processor import InputProcessor
from deployments.protocols.openai.requests import ChatRequest, CompletionRequest
from deployments.settings.api import ApiSettings
from engine_worker.checkpoints.generation_defaults import default_generation
from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.config import EngineConfig
from engine_worker.errors import LoadError
from tests.support import tiny
from tests.support.local_api import HI

CONVERSATION = {
    "system_template": "[{system_message}]",
    "system_message": "Help.",
    "system_prefix_token_ids": [256],
    "roles": {"user": "U", "assistant": "A"},
    "seps": ["|", "#"],
    "role_content_sep": ": ",
    "role_empty_sep": ":",
    "stop_str": ["#"],
    "stop_token_ids": [257],
    "function_string": None,
}
TURNS = [
    *HI,
    {"role": "assistant", "content": "<think>x</think>\nYes"},
    {"role": "user", "content": "{function_string}"},
]


@pytest.fixture
def load(tiny_model, tmp_path):
    """The tiny model's input processor, with these files added."""

    def load(files, template=None):
        for path in tiny_model.glob("*.json"):
            (tmp_path / path.name).write_bytes(path.read_bytes())
        for name, content in files.items():
            tiny.write_json(tmp_path / name, content)
        checkpoint = find_checkpoint(EngineConfig(model=str(tiny_model)))
        return InputProcessor(
            replace(checkpoint, folder=tmp_path, default_generation=default_generation(tmp_path)), template
        )

    return load


def prepare(model, **fields):
    kind = ChatRequest if "messages" in fields else CompletionRequest
    return model.prepare("id", kind.from_fields(fields).to_request(), context=2000)[0].request


def prompt(model, **fields):
    return "".join(chr(token) if token < 256 else "^" for token in prepare(model, **fields).inputs[0].token_ids)


def test_unset_values_come_from_generation_config(load):
    values = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.1}
    model = load({"generation_config.json": values})
    assert prepare(model, prompt="a").generation_config.model_dump(include=set(values)) == values
    off = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    assert prepare(model, prompt="a", **off).generation_config.model_dump(include=set(off)) == off


def test_do_sample_false_is_greedy_unless_a_temperature_is_given(load):
    model = load({"generation_config.json": {"do_sample": False, "temperature": 0.7}})
    assert [prepare(model, prompt="a", temperature=t).generation_config.temperature for t in (None, 1)] == [0, 1]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "^[Help.]U: Hi|A: <think>x</think>\nYes#U: {function_string}|A:"),
        ({"strip_reasoning_in_history": True, "seps": ["|"]}, "^[Help.]U: Hi|A: Yes|U: {function_string}|A:"),
        ({"add_role_after_system_message": False, "system_prefix_token_ids": None}, "[Help.]Hi|A: "),
        ({"add_role_after_system_message": False, "system_template": ""}, "^U: Hi|A: "),
        ({"role_templates": {"user": "<{user_message}{function_string}>"}}, "^[Help.]U: <Hi>|A: "),
    ],
)
def test_an_mlc_conversation_template(load, changes, expected):
    model = load({"mlc-chat-config.json": {"conv_template": CONVERSATION | changes}})
    assert prompt(model, messages=TURNS).startswith(expected)


def test_an_mlc_template_with_system_messages_and_tools(load):
    conversation = CONVERSATION | {"role_templates": {"user": "{user_message}{function_string}"}}
    model = load({"mlc-chat-config.json": {"conv_template": conversation}})
    system = {"role": "system", "content": "Mine."}
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert prompt(model, messages=[system, *HI]) == "^[Mine.]U: Hi|A:"
    assert prompt(model, messages=HI * 2, tools=tools).endswith(f"]U: Hi|U: Hi{json.dumps(tools)}|A:")
    assert prompt(model, messages=[*HI, system]).endswith("]U: Hi\n\nMine.|A:")


def test_an_mlc_folders_stops_and_sampling_values(load):
    values = {"temperature": 0.5, "top_p": 0.9, "frequency_penalty": 0.1, "repetition_penalty": 1.2}
    model = load({"mlc-chat-config.json": values | {"conv_template": CONVERSATION, "eos_token_id": 1}})
    config = prepare(model, prompt="a", stop="mine").generation_config
    assert (config.stop_strs, config.stop_token_ids) == (("mine", "#"), (257,))
    assert config.model_dump(include=set(values)) == values


def test_a_broken_mlc_template_names_its_stage_and_field(load):
    with pytest.raises(LoadError, match=r"tokenizer stage.*conv_template\.seps"):
        load({"mlc-chat-config.json": {"conv_template": CONVERSATION | {"seps": []}}})


def test_a_template_for_tools_beside_the_default(load):
    own = "{{ tools | length }}<tool_call>{{ (messages[1:] | first).tool_calls[0].function | tojson if messages[1:] }}"
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": own}]
    model = load({"tokenizer_config.json": {"chat_template": named}})
    assert prompt(model, messages=HI) == "plain"
    assert prompt(model, messages=HI, tools=[{"type": "function", "function": {"name": "f"}}]) == "1<tool_call>"


def test_the_chat_template_setting_as_text_or_a_file(load, tmp_path):
    text = "{{ bos_token }}{{ greeting }}\n{{ messages[0].content }}"
    (tmp_path / "mine.jinja").write_text(text, encoding="utf-8-sig", newline="\r\n")
    for given in (text, str(tmp_path / "mine.jinja")):
        model = load(
            {"mlc-chat-config.json": {"conv_template": CONVERSATION}}, ApiSettings(chat_template=given).chat_template
        )
        assert prompt(model, messages=HI, chat_template_kwargs={"greeting": "Oh"}) == "^Oh\nHi"


@pytest.mark.parametrize(("given", "message"), [("missing.jinja", "No such file"), ("{% if %}", "line 1")])
def test_a_bad_chat_template_setting(given, message):
    with pytest.raises(ValidationError, match=message):
        ApiSettings(chat_template=given)
