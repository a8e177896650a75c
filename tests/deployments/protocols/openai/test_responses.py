import json

import openai
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from deployments.frontend.request import ChatMessage
from deployments.protocols.openai.responses_request import ResponsesRequest
from tests.support.local_api import call_text, saying
from tests.support.scripted import ScriptedModel

TOOLS = [{"type": "function", "name": "get_time", "parameters": {"type": "object"}}]
TEXT = f"<think>Hm</think>Wait.<tool_call>[{call_text('get_time', zone='UTC')}, {call_text('get_time')}]</tool_call>"


def respond(api, **options):
    return api.client.responses.create(**{"model": "any", "input": "Hi", "temperature": 0} | options)


def test_it_is_the_answer_of_the_same_chat(api):
    response = respond(api, instructions="Be brief.", max_output_tokens=9, store=True)
    chat = api.chat(
        messages=[{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}], max_tokens=9
    )
    assert (response.output_text, response.usage.total_tokens) == (
        chat.choices[0].message.content,
        chat.usage.total_tokens,
    )
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_every_event_is_as_the_client_defines_it(api):
    with saying(TEXT):
        text = api.post("/v1/responses", {"input": "Hi", "tools": TOOLS, "stream": True}).text
    names, bodies = zip(*(block.split("\n") for block in text.strip().split("\n\n")), strict=True)
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    events = [adapter.validate_json(body.removeprefix("data: ")) for body in bodies]
    assert list(names) == [f"event: {event.type}" for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output
    assert events[-1].response.usage.output_tokens_details.reasoning_tokens == len("Hm</think>")


def test_the_stream_helper_and_sending_its_output_back(api):
    with saying(TEXT), api.client.responses.stream(model="any", input="Hi", tools=TOOLS) as stream:
        response = stream.get_final_response()
    reasoning, _, first, second = response.output
    assert (reasoning.content[0].text, response.output_text) == ("Hm", "Wait.")
    assert [json.loads(call.arguments) for call in (first, second)] == [{"zone": "UTC"}, {}]

    result = {"type": "function_call_output", "call_id": first.call_id, "output": "noon"}
    items = [{"role": "developer", "content": "B"}, *(item.model_dump() for item in response.output), result]
    messages = ResponsesRequest.from_fields({"instructions": "A", "input": items}).to_request().prompt.messages
    *system, assistant, tool = messages
    assert system == [ChatMessage("system", ["A"]), ChatMessage("developer", ["B"])]
    assert (assistant.reasoning, assistant.content, len(assistant.tool_calls)) == ("Hm", ["Wait."], 2)
    assert tool == ChatMessage("tool", ["noon"], tool_call_id=first.call_id)


def test_the_parse_helper(api):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    assert isinstance(api.client.responses.parse(model="any", input="Hi", text_format=Verdict).output_parsed, Verdict)


def test_a_failure_ends_the_stream_with_its_cause(api):
    schema = {"type": "array", "items": {"anyOf": [{"properties": {f"p{n}": {}}} for n in range(600)]}}
    text = {"format": {"type": "json_schema", "name": "complex", "schema": schema}}
    with saying('[{"p1": 1}]'):
        *_, last = respond(api, text=text, stream=True)
    assert last.type == "response.failed" and "cannot be enforced" in last.response.error.message


@pytest.mark.parametrize(
    "field",
    [
        {"previous_response_id": "resp_1"},
        {"background": True},
        {"conversation": "c"},
        {"prompt": {"id": "p"}},
        {"max_tool_calls": 1},
        {"truncation": "auto"},
        {"tools": [{"type": "web_search"}]},
        {"input": [{"type": "item_reference", "id": "a"}]},
    ],
)
def test_what_needs_state_or_other_tools_is_refused_by_name(api, field):
    with pytest.raises(openai.BadRequestError) as raised:
        respond(api, **field)
    assert [raised.value.param] == list(field)


def test_reasoning_without_text_still_starts_a_turn():
    hidden = {"type": "reasoning", "summary": [], "encrypted_content": "x"}
    call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
    items = [hidden, call, call, hidden, {"role": "assistant", "content": "Done."}]
    chat = ResponsesRequest.parse(json.dumps({"input": items}).encode()).to_request().prompt
    assert [(len(turn.tool_calls), turn.content) for turn in chat.messages] == [(2, []), (0, ["Done."])]


def test_vllms_sampling_fields_are_as_in_chat(api):
    fields = {"temperature": 1, "seed": 5, "top_k": 20, "repetition_penalty": 1.5, "stop": "e", "ignore_eos": True}
    answer = api.chat(max_tokens=30, extra_body=fields).choices[0].message.content
    assert respond(api, max_output_tokens=30, extra_body=fields).output_text == answer


def test_chat_template_kwargs_reach_the_template(tmp_path):
    model = ScriptedModel(tmp_path, "{{ greeting }} {{ messages[0].content }}")
    body = ResponsesRequest.from_fields({"input": "you", "chat_template_kwargs": {"greeting": "Hello"}})
    assert model.inputs.detokenize(model.inputs.prepare("id", body.to_request(), 100)[0].prompt) == "Hello you"


def test_vllms_structured_outputs(api):
    choice = {"structured_outputs": {"choice": ["yes", "no"]}}
    assert respond(api, extra_body=choice).output_text in ("yes", "no")
    with pytest.raises(openai.BadRequestError, match="cannot be combined"):
        respond(api, extra_body=choice, text={"format": {"type": "json_object"}})


def test_only_a_format_that_is_not_strict_may_skip_keywords(api):
    format = {"type": "json_schema", "name": "a", "schema": {"type": "array", "uniqueItems": True}}
    with saying("[1]"):
        assert respond(api, text={"format": format | {"strict": False}}).output_text == "[1]"
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        respond(api, text={"format": format})
