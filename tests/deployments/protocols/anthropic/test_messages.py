"""/v1/messages, through Anthropic's own client."""

import json
from unittest.mock import patch

import anthropic
import pydantic
import pytest
from anthropic.types import Message, ModelInfo, RawMessageStreamEvent

from deployments.client.engine_client import EngineLostError
from deployments.frontend.output_processor import OutputProcessor
from tests.support.local_api import HI, call_text, saying

TOOLS = [{"name": "get_time", "input_schema": {"type": "object", "properties": {"zone": {"type": "string"}}}}]
TEXT = f"<think>Hm</think>Wait.<tool_call>[{call_text('get_time', zone='UTC')}, {call_text('get_time')}]</tool_call>"
BODY = {"model": "any", "max_tokens": 400, "messages": HI}


@pytest.fixture(scope="module")
def client(api):
    return anthropic.Anthropic(base_url=api.url, api_key="none", max_retries=0)


def ask(client, **fields):
    """The whole reply, after checking that a stream adds up to the same."""

    def essentials(message):
        content = [block.model_dump(include={"type", "text", "thinking", "name", "input"}) for block in message.content]
        return content, message.stop_reason, message.stop_sequence, message.usage.output_tokens

    options = BODY | {"extra_body": {"temperature": 0} | fields}
    whole = Message.model_validate(client.messages.with_raw_response.create(**options).json())
    with client.messages.stream(**options) as stream:
        assert essentials(stream.get_final_message()) == essentials(whole)
    return whole


def test_it_is_the_answer_of_the_same_chat(api, client):
    sampling = {"temperature": 0.9, "top_k": 30, "top_p": 0.95, "seed": 3, "max_tokens": 9}
    message = ask(client, system=[{"type": "text", "text": "Be brief."}], **sampling)
    chat = api.chat(messages=[{"role": "system", "content": "Be brief."}, *HI], extra_body=sampling)
    assert (message.content[0].text, message.stop_reason) == (chat.choices[0].message.content, "max_tokens")
    counted = client.messages.count_tokens(model="any", system="Be brief.", messages=HI).input_tokens
    assert counted == message.usage.input_tokens + message.usage.cache_read_input_tokens == chat.usage.prompt_tokens


def test_cached_tokens_are_not_counted_as_input(client):
    options = BODY | {"max_tokens": 1, "system": "A prefix that no other test has. " * 3}
    first = client.messages.create(**options).usage
    with client.messages.stream(**options) as stream:
        again = stream.get_final_message().usage
    assert again.cache_read_input_tokens >= 96 > first.cache_read_input_tokens
    assert again.input_tokens + again.cache_read_input_tokens == first.input_tokens + first.cache_read_input_tokens


def test_every_event_is_as_the_client_defines_it(api):
    with saying(TEXT):
        text = api.post("/v1/messages?beta=true", BODY | {"tools": TOOLS, "stream": True}).text
    names, bodies = zip(*(block.split("\n") for block in text.strip().split("\n\n")), strict=True)
    adapter = pydantic.TypeAdapter(RawMessageStreamEvent)
    events = [adapter.validate_json(body.removeprefix("data: ")) for body in bodies]
    assert list(names) == [f"event: {event.type}" for event in events]
    outline = list(dict.fromkeys((event.type, getattr(event, "index", None)) for event in events))
    blocks = [(f"content_block_{stage}", index) for index in range(4) for stage in ("start", "delta", "stop")]
    assert outline == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]
    assert events[-2].usage.output_tokens_details.thinking_tokens == len("Hm</think>")


def test_thoughts_text_and_calls(client):
    with saying(TEXT):
        message = ask(client, tools=TOOLS, thinking={"type": "enabled", "budget_tokens": 1024})
    thought, text, first, second = message.content
    assert (thought.thinking, text.text, first.input, second.input) == ("Hm", "Wait.", {"zone": "UTC"}, {})
    assert message.stop_reason == "tool_use" and first.id != second.id and thought.signature


@pytest.mark.parametrize("stream", [False, True])
def test_the_clients_tool_loop(client, stream):
    @anthropic.beta_tool
    def get_time(zone: str = "here") -> str:
        """Tells the time."""
        return f"noon {zone}"

    turns = client.beta.messages.tool_runner(**BODY, tools=[get_time], stream=stream)
    prompts, real_init = [], OutputProcessor.__post_init__

    def remember(processor):
        prompts.append(processor.tokenizer.decode(processor.prompt))
        real_init(processor)

    with patch.object(OutputProcessor, "__post_init__", remember):
        for text in (TEXT, "It is noon."):
            with saying(text):
                turn = next(turns)
                message = turn.get_final_message() if stream else turn
        assert next(turns, None) is None
    assert (message.content[0].text, message.stop_reason) == ("It is noon.", "end_turn")
    assert prompts[1].index("Wait.") < prompts[1].index("noon UTC") < prompts[1].index("noon here")


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ({"type": "auto"}, ["get_time", "get_time"]),
        ({"type": "any", "disable_parallel_tool_use": True}, ["get_time"]),
        ({"type": "tool", "name": "wait"}, ["wait"]),
        ({"type": "none"}, []),
    ],
)
def test_tool_choice(client, choice, names):
    tools = [*TOOLS, {"name": "wait", "input_schema": {"properties": {}}}]
    with saying(f"<tool_call>[{call_text('get_time')}, {call_text('get_time')}]</tool_call>"):
        message = ask(client, tools=tools, tool_choice=choice)
    assert [block.name for block in message.content if block.type == "tool_use"] == names


def test_a_call_that_is_cut_short_keeps_its_finished_arguments(client):
    text = f"<tool_call>[{call_text('get_time', zone='UTC', note='a long one')}"
    with saying(text):
        message = ask(client, tools=TOOLS, max_tokens=len(text) - 6)
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {"zone": "UTC"})


def test_stop_sequences(client):
    with saying("One. Two. Three."):
        message = ask(client, stop_sequences=["Three", "Two"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("One. ", "stop_sequence", "Two")


def test_an_empty_answer_has_a_text_block(client):
    with saying(""):
        message = ask(client)
    assert ([block.text for block in message.content], message.stop_reason) == ([""], "end_turn")


def test_a_final_assistant_message_is_continued(api, client):
    message = ask(client, messages=[*HI, {"role": "assistant", "content": "One, two,"}], max_tokens=8, min_tokens=8)
    tokens = api.post("/tokenize", {"messages": HI}).json()["tokens"] + [*b" One, two,"]
    assert (
        message.content[0].text
        == api.complete(prompt=tokens, max_tokens=8, extra_body={"min_tokens": 8}).choices[0].text
        != ""
    )
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == len(tokens)


def test_the_parse_helper(client):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    assert isinstance(client.messages.parse(**BODY, output_format=Verdict).parsed_output, Verdict)


def test_the_end_of_the_context(api, client):
    context = api.get("/v1/models").json()["data"][0]["max_model_len"]
    room = context - client.messages.count_tokens(model="any", messages=HI).input_tokens
    with saying("a" * 20):
        message = ask(client, messages=[{"role": "user", "content": "Hi" + "!" * (room - 5)}])
    assert message.stop_reason == "model_context_window_exceeded"
    too_long = [{"role": "user", "content": "!" * context}]
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        ask(client, messages=too_long)
    assert client.messages.count_tokens(model="any", messages=too_long).input_tokens > context


def test_a_failure_ends_the_stream_with_its_cause(client):
    with patch.object(OutputProcessor, "process", side_effect=EngineLostError("No engine.")):
        events = client.messages.create(**BODY, stream=True)
        assert next(events).type == "message_start"
        with pytest.raises(anthropic.APIStatusError) as raised:
            next(events)
    assert raised.value.body == {"type": "error", "error": {"type": "overloaded_error", "message": "No engine."}}


def said(role, *blocks):
    return {"messages": [{"role": role, "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "'web_search_20250305' are not supported"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers: not supported"),
        ({"container": "c"}, "container: not supported"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact_20260112"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "not in tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "go together"),
        ({"tools": TOOLS * 2}, "the same name"),
        (said("user", {"type": "document", "source": {"type": "base64", "data": "JVBERi0="}}), "PDFs"),
        (said("user", {"type": "image", "source": {"type": "base64", "data": "iVBORw=="}}), "takes no images"),
        (said("user", {"type": "tool_use", "id": "a", "name": "b", "input": {}}), "the role assistant"),
        (said("user", {"type": "server_tool_use"}), "server_tool_use"),
        (said("system", {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "a"}}), "1 to 4096"),
        (said("assistant"), "1 to 4096"),
    ],
)
@pytest.mark.parametrize("path", ["/v1/messages", "/v1/messages/count_tokens"])
def test_what_cannot_be_done_is_refused_by_name(api, path, fields, cause):
    reply = api.post(path, BODY | fields)
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")
    assert cause in reply.json()["error"]["message"]


def test_listing_models(api, client):
    (model,) = client.models.list()
    listed = json.loads(api.get("/v1/models").text)["data"][0]
    assert ModelInfo.model_validate(listed).max_input_tokens == listed["max_model_len"]
    assert client.models.retrieve(model.id) == model
    with pytest.raises(anthropic.NotFoundError) as raised:
        client.models.retrieve("other")
    assert raised.value.body["error"]["type"] == "not_found_error"
