"""Tool calls and reasoning, in each convention. The model writes one byte at a time, so every marker is split."""

import json
from dataclasses import replace
from pathlib import Path

import openai
import pytest

from deployments.frontend.chat_format import ChatFormat
from deployments.protocols.openai.requests import ChatRequest, Conversation
from tests.support import engines, local_api, scripted, tiny
from tests.support.conventions import CALLS, FAMILIES
from tests.support.local_api import HI, call_text, saying

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Bern"]}}, "required": ["city"]}
WEATHER = {
    "type": "function",
    "function": {"name": "get_weather", "parameters": CITY},
}
TOOLS = [WEATHER, {"type": "function", "function": {"name": "get_time"}}]
OSLO, BERN = call_text("get_weather", city="Oslo"), call_text("get_weather", city="Bern")
BARE_OSLO, BARE_BERN = OSLO.replace("arguments", "parameters"), BERN.replace("arguments", "parameters")
BOTH = [("get_weather", {"city": "Oslo"}), ("get_weather", {"city": "Bern"})]
HISTORY = [
    *HI,
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {"id": f"c{n}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
            for n, (name, arguments) in enumerate(BOTH)
        ],
    },
    {"role": "tool", "tool_call_id": "c0", "content": "cold"},
    {"role": "tool", "tool_call_id": "c1", "content": [{"type": "text", "text": "mild"}]},
]

TOOL_NAMES = "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}"
TAGGED_TEMPLATE = (
    TOOL_NAMES + "{% for m in messages %}{{ m.role }}:{{ m.content }}{% for c in m.tool_calls %}"
    "<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}|{% endfor %}"
    "{% if enable_thinking is false %}<think></think>{% elif enable_thinking %}<think>\n{% endif %}"
)
BARE_TEMPLATE = (
    TOOL_NAMES + "{% for m in messages %}{{ m.role }}:{% if 'tool_calls' in m %}"
    "{% if m.tool_calls | length != 1 %}{{ raise_exception('one at a time') }}{% endif %}"
    "{% set f = m.tool_calls[0].function %}{{ {'name': f.name, 'parameters': f.arguments} | tojson }}"
    "{% else %}{{ m.content }}{% endif %}|{% endfor %}"
)


def _serving(tmp_path_factory, template):
    folder = tiny.write_checkpoint(tmp_path_factory.mktemp("model"))
    (folder / "chat_template.jinja").write_text(template)
    with local_api.serving(folder, mode="local") as api:
        yield api


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    yield from _serving(tmp_path_factory, TAGGED_TEMPLATE)


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    yield from _serving(tmp_path_factory, BARE_TEMPLATE)


def answer(api, text, **options):
    """Reasoning, content, calls and finish reason, which must be the same streamed and not."""

    def summary(choice):
        message = choice.message
        calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
        assert len({call.id for call in message.tool_calls or []}) == len(calls)
        assert getattr(message, "reasoning", None) == getattr(message, "reasoning_content", None)
        return getattr(message, "reasoning", ""), message.content or "", calls, choice.finish_reason

    options = {"tools": TOOLS, "max_tokens": 400} | options
    with saying(text):
        whole = api.chat(**options)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in api.chat(**options, stream=True):
            state.handle_chunk(chunk)
    reasoning, content, calls, reason = summary(whole.choices[0])
    assert summary(state.current_completion_snapshot.choices[0]) == (reasoning, content, calls, reason)
    return reasoning, content, calls if reason == "length" else [(n, json.loads(a)) for n, a in calls], reason


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
@pytest.mark.parametrize(
    ("server", "text"),
    [
        ("tagged", f"<tool_call>\n{OSLO}\n</tool_call>\n<tool_call>\n{BERN}\n</tool_call>"),
        ("api", f"<tool_call>[{OSLO}, {BERN}]</tool_call>"),
        ("bare", f"{BARE_OSLO}; {BARE_BERN}"),
        ("bare", f'<|python_tag|>{{"type": "function", {BARE_OSLO[1:]}\n{BARE_BERN}'),
    ],
)
def test_two_calls(request, server, text, tool_choice):
    server = request.getfixturevalue(server)
    assert answer(server, text, tool_choice=tool_choice) == ("", "", BOTH, "tool_calls")
    assert answer(server, text, tool_choice=tool_choice, parallel_tool_calls=False)[2] == BOTH[:1]


def test_the_deltas_of_a_forced_call(api):
    """Left to itself, the model would call nothing."""
    chunks = list(api.chat(tools=[WEATHER], tool_choice="required", parallel_tool_calls=False, stream=True))
    first, *later = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert (first.index, first.type, first.function.name) == (0, "function", "get_weather") and first.id
    assert {(call.index, call.id, call.function.name) for call in later} == {(0, None, None)}
    assert json.loads("".join(call.function.arguments for call in [first, *later]))["city"] in ("Oslo", "Bern")
    assert chunks[-1].choices[0].finish_reason == "tool_calls"


@pytest.mark.parametrize("server", ["tagged", "bare"])
def test_a_named_tool_is_called_whatever_the_model_wants(request, server):
    choice = {"type": "function", "function": {"name": "get_time"}}
    assert answer(request.getfixturevalue(server), "No.", tool_choice=choice, reasoning_effort="none") == (
        "",
        "",
        [("get_time", {})],
        "tool_calls",
    )


def test_a_strict_tool_keeps_to_its_schema_when_the_model_chooses_it(tagged):
    text = f"<tool_call>{call_text('get_weather', city='Rome')}</tool_call>"
    assert answer(tagged, text)[2] == [("get_weather", {"city": "Rome"})]
    strict = WEATHER | {"function": WEATHER["function"] | {"strict": True}}
    assert answer(tagged, text, tools=[strict], parallel_tool_calls=False)[2][0] in BOTH


@pytest.mark.parametrize(
    ("more", "takes_others"), [({}, False), ({"additionalProperties": True}, True), ({"required": ["a"]}, True)]
)
def test_a_forced_call_invents_no_arguments_unless_the_schema_asks(api, more, takes_others):
    tool = {"type": "function", "function": {"name": "get_weather", "parameters": CITY | more}}
    text = f"<tool_call>{call_text('get_weather', city='Oslo', a=1)}</tool_call>"
    ((_, arguments),) = answer(api, text, tools=[tool], tool_choice="required", parallel_tool_calls=False)[2]
    assert ("a" in arguments) == takes_others


def test_reasoning_then_text_then_a_call_with_markup_in_its_arguments(tagged):
    awkward = 'é "}</tool_call>\\'
    text = (
        f"<think>\nHm <b>.\n</think>\n\nI will look.\n<tool_call>{call_text('get_time', a={'b': awkward})}</tool_call>"
    )
    assert answer(tagged, text) == ("Hm <b>.", "I will look.", [("get_time", {"a": {"b": awkward}})], "tool_calls")


@pytest.mark.parametrize("server", ["tagged", "bare"])
@pytest.mark.parametrize("text", [" a < b <tool> \n", '{"names": 1}', "<thin", ""])
def test_prose_stays_prose(request, server, text):
    assert answer(request.getfixturevalue(server), text) == ("", text, [], "stop")


def test_tool_choice_none_hides_the_tools(tagged):
    assert tagged.prompt(messages=HI, tools=TOOLS, tool_choice="none") == "user:Hi|"
    assert answer(tagged, "<tool_call>", tool_choice="none") == ("", "<tool_call>", [], "stop")


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        ({"max_tokens": 52}, [("get_weather", '{"ci')]),
        ({"stop": "ty"}, [("get_weather", '{"ci')]),
        ({"max_tokens": 5}, []),
    ],
)
def test_a_call_that_is_cut_short_ends_with_length(tagged, options, calls):
    text = f"<tool_call>{OSLO}</tool_call>"
    assert answer(tagged, text, tool_choice="required", **options) == ("", "", calls, "length")


@pytest.mark.parametrize(("server", "call"), [("tagged", f"<tool_call>{OSLO}</tool_call>"), ("bare", BARE_OSLO)])
def test_with_a_format_the_answer_is_a_call_or_json(request, server, call):
    server = request.getfixturevalue(server)
    wanted = {"response_format": {"type": "json_object"}}
    assert answer(server, call, **wanted) == ("", "", BOTH[:1], "tool_calls")
    for text in ('{"name": "Oslo"}', '{"n": 1}'):
        assert answer(server, text, **wanted) == ("", text, [], "stop")


def test_a_model_may_think_before_its_json_unless_told_not_to(tagged):
    options = {"tools": [], "response_format": {"type": "json_object"}}
    assert answer(tagged, "<think>Hm</think>\n{}", **options) == ("Hm", "{}", [], "stop")
    begun = {"chat_template_kwargs": {"enable_thinking": True}}
    assert answer(tagged, "Hm\n</think>\n{}", **options, extra_body=begun) == ("Hm", "{}", [], "stop")
    assert answer(tagged, "<think>Hm</think>{}", **options, reasoning_effort="none", max_tokens=9)[0] == ""


def test_a_thought_may_mention_a_call(tagged):
    text = f"<think>I use <tool_call> tags.</think><tool_call>{OSLO}</tool_call>"
    assert answer(tagged, text) == ("I use <tool_call> tags.", "", BOTH[:1], "tool_calls")


def test_json_may_begin_with_a_space_where_a_thought_could(tagged):
    assert answer(tagged, ' {"a": 1}', tools=[], response_format={"type": "json_object"})[1::2] == (' {"a": 1}', "stop")


def test_unicode_escapes_in_arguments(tagged):
    call = json.dumps({"name": "get_time", "arguments": {"city": "São 中 😀"}})
    assert answer(tagged, f"<tool_call>{call}</tool_call>")[2] == [("get_time", {"city": "São 中 😀"})]


def test_a_forced_call_skips_a_pattern_that_cannot_be_enforced(api):
    parameters = {"type": "object", "properties": {"city": {"type": "string", "pattern": r"^(?!\.)\w+$"}}}
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": parameters}}]
    assert answer(api, f"<tool_call>{OSLO}</tool_call>", tools=tools, tool_choice="required")[2] == BOTH[:1]


def test_a_call_that_was_cut_short_can_be_sent_back(tagged):
    cut = {"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": '{"ci'}}]}
    assert '"{\\"ci"' in tagged.prompt(messages=[*HI, cut, *HI])


def test_a_template_that_insists_on_turns_takes_an_agents_history():
    template = (
        "{% for m in messages %}{% if m.role != ['system', 'user', 'assistant', 'user'][loop.index0] %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}{% generation %}{{ m.content }}|{% endgeneration %}"
        "{% endfor %}"
    )
    opening = [{"role": "system", "content": "A"}, {"role": "developer", "content": "B"}, *HI]
    text = ChatFormat(Path("none"), template).render(Conversation(messages=[*opening, *HISTORY, *HI]).to_chat())
    assert text.startswith("A\n\nB|Hi\n\nHi|<tool_call>") and text.endswith("mild</tool_response>\n\nHi|")


def test_a_template_that_asks_for_tags_and_writes_no_calls_keeps_its_own_instructions():
    form = '<tool_call>{"name": ...}</tool_call>'
    template = TOOL_NAMES + form + "{% for m in messages %}|{{ m.content }}{% endfor %}"
    text = ChatFormat(Path("none"), template).render(Conversation(messages=HISTORY, tools=TOOLS).to_chat())
    calls = f"<tool_call>\n{OSLO}\n</tool_call>\n<tool_call>\n{BERN}\n</tool_call>"
    assert text == f"[get_weather][get_time]{form}|Hi|{calls}|cold|mild"


def test_reasoning_that_is_cut_short(tagged):
    assert answer(tagged, "<think>Hmmm", tools=[], max_tokens=9) == ("Hm", "", [], "length")


def test_a_history_is_written_in_the_templates_own_way(tagged, bare):
    start, end = "[get_weather][get_time]user:Hi|assistant:", "|tool:cold|tool:mild|"
    calls = f"<tool_call>{OSLO}</tool_call><tool_call>{BERN}</tool_call>"
    assert tagged.prompt(messages=HISTORY, tools=TOOLS) == start + calls + end
    assert bare.prompt(messages=HISTORY, tools=TOOLS) == f"{start}{BARE_OSLO}|assistant:{BARE_BERN}{end}"


def test_a_template_that_knows_no_tools_gets_them_as_text(api):
    prompt = api.prompt(messages=[{"role": "system", "content": "Be brief."}, *HISTORY], tools=TOOLS)
    assert prompt.startswith("<s>system: Be brief.\n\n") and json.dumps(TOOLS) in prompt
    results = "<tool_response>cold</tool_response>\n<tool_response>mild</tool_response>"
    assert prompt.endswith(f"assistant: <tool_call>[{OSLO}, {BERN}]</tool_call>\nuser: {results}\nassistant:")


def test_the_clients_own_messages_can_be_sent_back(tagged):
    with saying(f"<think>Hm</think><tool_call>{OSLO}</tool_call>"):
        options = {"model": "any", "tools": [WEATHER | {"function": WEATHER["function"] | {"strict": True}}]}
        with tagged.client.chat.completions.stream(messages=HI, **options) as stream:
            message = stream.get_final_completion().choices[0].message
        for sent in (message, message.model_dump()):
            assert tagged.chat(messages=[*HI, sent, HISTORY[2]], max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tool_choice": "required"}, "not in tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "not in tools"),
        ({"tools": [WEATHER, WEATHER]}, "same name"),
        ({"tools": [{"type": "function", "function": {"name": 'a" b'}}]}, "pattern"),
        (
            {"tools": [{"type": "function", "function": {"name": "a", "strict": True, "parameters": {"not": {}}}}]},
            "not",
        ),
        ({"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": 1}}]}]}, "argum"),
        ({"extra_body": {"chat_template_kwargs": {"messages": []}}}, "cannot set messages"),
    ],
)
def test_refusals(api, options, message):
    with pytest.raises(openai.BadRequestError, match=message):
        api.chat(**options)


def test_a_model_may_think_though_its_template_never_says_so(api):
    thought = "I will write <tool_call> next."
    assert answer(api, f"<think>{thought}</think>Yes") == (thought, "Yes", [], "stop")
    assert answer(api, f"<think>{thought}</think>Yes", reasoning_effort="none") == (thought, "Yes", [], "stop")
    options = {"tools": [], "response_format": {"type": "json_object"}}
    said = f"<think>{thought}</think>{{}}"
    assert answer(api, said, reasoning_effort="low", **options) == (thought, "{}", [], "stop")
    assert answer(api, said, max_tokens=9, **options)[0] == ""  # nothing suggests that this model thinks


@pytest.mark.parametrize("sign", ["{# </think> #}", "You are an AI math expert developed by Microsoft."])
def test_a_model_that_is_known_to_think_may_do_so_before_its_json(tmp_path, sign):
    model = scripted.ScriptedModel(tmp_path, sign + tiny.TEMPLATE)
    assert model.say("<think>Hm</think>{}", response_format={"type": "json_object"}) == ("Hm", "{}", [], "stop")


def test_stop_strings_apply_to_the_answer_alone(tagged):
    options = {"tools": [], "stop": ["Step", "\n"], "reasoning_effort": "low"}
    assert answer(tagged, "Check Step one</think> Yes", **options) == ("Check Step one", "Yes", [], "stop")
    with saying(said := "Step</think>\n\nYes Step two"):
        reply = tagged.chat(**options)
    assert (reply.choices[0].message.content, reply.usage.completion_tokens) == ("Yes ", len(said) - len(" two"))


def test_llamas_python_tag_is_not_content(bare):
    for tools in ([], TOOLS):
        assert answer(bare, "<|python_tag|>print(1)", tools=tools) == ("", "print(1)", [], "stop")


def test_special_tokens_through_the_engine_and_after_resuming(tmp_path):
    family = FAMILIES["harmony"]
    scripted.write_tokenizer(tiny.write_checkpoint(tmp_path), family.template, family.markers.split())
    thought = family.thought.format("A final Step")
    with local_api.serving(tmp_path, mode="local") as api:
        inputs = api.registry.first.frontend.inputs
        call = inputs.tokenizer.encode(thought + family.calls, add_special_tokens=False)
        assert answer(api, call) == ("A final Step", "", CALLS[:1], "tool_calls")
        text = inputs.tokenizer.encode(f"{thought}{family.header}Yes Step", add_special_tokens=False)
        assert answer(api, text, stop=["final", "Step"]) == ("A final Step", "Yes ", [], "stop")
    chat = ChatRequest(messages=HI, tools=TOOLS, stop=["final", "Step"]).to_request()
    request = inputs.prepare("id", chat, 2048)[0].request
    engine = engines.create(tmp_path, mode="local")
    with saying([*text, *b" more"]):
        for cut in (3, 20, len(text) - 2):
            ((choice,),) = engines.generate(engine, replace(request, produced=[text[:cut]]))
            assert (choice.tokens, choice.finish_reason) == (text[cut:], "stop")
