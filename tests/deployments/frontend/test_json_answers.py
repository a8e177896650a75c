"""A model with random weights knows no JSON, so whatever validates is the grammar's doing."""

import json

import jsonschema
import openai
import pytest

from deployments.frontend.grammars import MAX_SCHEMA_OBJECTS
from tests.support.local_api import saying

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 2},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
    "$defs": {"tag": {"anyOf": [{"enum": ["é", None]}, {"type": "string", "pattern": "^[a-c]{2}$"}]}},
}
CLOSERS = dict.fromkeys(map(str, b'"}'), 6)


def wanting(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.mark.parametrize(
    ("response_format", "schema"),
    [
        (wanting(SCHEMA), SCHEMA),
        ({"type": "json_object", "schema": json.dumps(SCHEMA)}, SCHEMA),
        ({"type": "json_object"}, {"type": "object"}),
    ],
)
def test_every_answer_validates_or_ends_with_length(api, response_format, schema):
    options = {"n": 16, "temperature": 1.5, "seed": 0, "max_tokens": 150, "logit_bias": CLOSERS}
    choices = api.chat(response_format=response_format, **options).choices
    whole = [choice.message.content for choice in choices if choice.finish_reason != "length"]
    assert len(set(whole)) > 3
    for text in whole:
        jsonschema.validate(json.loads(text), schema)


def test_a_completion_takes_a_schema_too(api):
    (choice,) = api.complete(extra_body={"response_format": wanting({"const": [1]})}, max_tokens=200).choices
    assert (json.loads(choice.text), choice.finish_reason) == ([1], "stop")


def test_a_stop_string_that_cuts_the_json_ends_with_length(api):
    with saying('{"a": 1}'):
        (choice,) = api.chat(response_format={"type": "json_object"}, stop="}").choices
    assert (choice.message.content, choice.finish_reason) == ('{"a": 1', "length")


def test_markup_inside_json_is_only_text(api):
    with saying(text := '{"a": "<think><tool_call>"}'):
        assert api.chat(response_format={"type": "json_object"}).choices[0].message.content == text


def chain(length):
    links = {str(number): {"$ref": f"#/$defs/{number + 1}"} for number in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "string", "format": "colour"}, "colour"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"$ref": "#/nowhere"}, "nowhere"),
        ({"type": 5}, "type"),
        ({"$ref": "#"}, "cannot be enforced"),
        (chain(20_000), "up to 2000 JSON objects"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_before_the_stream(api, schema, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as raised:
        api.chat(response_format=wanting(schema), stream=True)
    assert raised.value.param == "response_format" and "%json" not in raised.value.message


def test_the_longest_chain_of_references_fits_on_the_stack(api):
    reply = api.chat(response_format=wanting(chain(MAX_SCHEMA_OBJECTS - 3)))
    assert json.loads(reply.choices[0].message.content) is None


def test_a_schema_that_proves_too_complex_partway_is_refused_too(api):
    schema = {"type": "array", "items": {"anyOf": [{"properties": {f"p{n}": True}} for n in range(900)]}}
    with saying('[{"p1": 1}]'), pytest.raises(openai.BadRequestError, match="cannot be enforced"):
        api.chat(response_format=wanting(schema), n=2)
    assert api.chat(max_tokens=1).usage.completion_tokens == 1
