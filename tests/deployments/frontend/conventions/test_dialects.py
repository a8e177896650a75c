"""Schemas and patterns as Zod, pydantic and MCP servers write them."""

import json
import re
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from engine_worker.errors import RequestError
from tests.support.conventions import FAMILIES
from tests.support.scripted import ScriptedModel

# What Zod 4.6's `toJSONSchema` and zod-to-json-schema 3.25 give for an object with one `value`.
ZOD = json.loads((Path(__file__).parents[3] / "reference" / "zod-schemas.json").read_text())
ENDINGS = b'"}]@.=:'


class Colour(Enum):
    RED = "red"
    SKY = "sky blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


PYDANTIC = [
    Annotated[Decimal, pydantic.WithJsonSchema({"anyOf": [{"type": "number"}, {"pattern": r"^(?!^[-+.]*$)\d*$"}]})],
    pydantic.UUID4,
    Path,
    pydantic.SecretStr,
    bytes,
    dict[Colour, dict[Colour, bool]],
    dict[Literal["a", "b"], bool],
    tuple[bool, None],
    Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
    Annotated[int, pydantic.Field(ge=-(2**63), le=2**63 - 1)],
    Annotated[int, pydantic.Field(ge=0, le=2**64 - 1)],
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    family = FAMILIES["hermes"]
    return ScriptedModel(tmp_path_factory.mktemp("model"), family.template, family.markers.split())


def wanting(schema, **options):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema, **options}}}


def answers(model, schema):
    rambles = [model.ramble(seed, ENDINGS, reasoning_effort="none", **wanting(schema)) for seed in range(3)]
    whole = [text for _, text, _, reason in rambles if reason == "stop"]
    assert whole
    return whole


def call_with(model, schema, value):
    """The calls, if the model passes this value to a tool that is not strict."""
    parameters = {"type": "object", "properties": {"a": schema}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    call = json.dumps({"name": "f", "arguments": {"a": value}}, ensure_ascii=False)
    answer = model.say(f"<tool_call>\n{call}\n</tool_call>", tools=tools, tool_choice="required")
    return answer and answer[2]


@pytest.mark.parametrize("name", ZOD)
def test_zods_schemas_are_enforced(model, name):
    for text in answers(model, ZOD[name]):
        jsonschema.validate(json.loads(text), ZOD[name])


@pytest.mark.parametrize("kind", PYDANTIC, ids=str)
def test_pydantic_reads_what_its_schemas_allow(model, kind):
    holder = pydantic.create_model("Holder", value=kind, __config__={"extra": "forbid"})
    for text in answers(model, holder.model_json_schema()):
        holder.model_validate_json(text)


@pytest.mark.parametrize(
    ("pattern", "fits", "does_not"),
    [
        (r"^[a-z[\]]+$", "a[]", "a1"),
        (r"^[^\0]+$", "ab", ""),
        (r"^[^]{2}$", "a\n", "a"),
        (r"^[^]a]$", "b", "]"),
        (r"^[\w-.]+$", "a-b.c", "a,"),
        (r"^[+--&&~~]+$", ",&~", "a"),
        (r"^\<a\>\/$", "<a>/", "a/"),
        (r"^{a}b{,2}$", "{a}bb", "{a}bbb"),
        (r"^\ud83d\ude00\cJ\Z", "😀\n", "😀"),
        (r"^(?<year>\d{2})\p{L}$", "26é", "261"),
    ],
)
def test_patterns_mean_what_they_do_in_javascript_and_python(model, pattern, fits, does_not):
    schema = {"type": "string", "pattern": pattern}
    assert call_with(model, schema, fits) == [("f", {"a": fits})]
    assert call_with(model, schema, does_not) is None


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        *(({"pattern": each}, "x") for each in [r"(?!a)", r"\bx", r"(x)\1", "^(a$|b)c", r"[\ud800-\udfff]", "[a"]),
        ({"type": "object", "required": None, "properties": None, "description": None}, {}),
        ({"type": "object", "properties": [], "required": {}}, {}),
        ({"type": "object", "required": True}, {}),
        ({"type": "object", "patternProperties": {"^a": {}, "b$": {}}, "additionalProperties": False}, {"ab": 1}),
        ({"type": "STRING", "maxLength": 2**53 - 1, "minLength": 1.0}, "x"),
        ({"type": ["int", "null"], "minimum": -(2**63), "maximum": 2**63 - 1}, -(2**62)),
        ({"type": "any"}, [1]),
        ({"$schema": "https://json-schema.org/draft-07/schema", "type": "array", "uniqueItems": True}, [1]),
        ({"const": {"pattern": "(?!a)", "type": None}}, {"pattern": "(?!a)", "type": None}),
        ({"properties": {"pattern": {"enum": ["(?!"]}, "not": {}}}, {"pattern": "(?!", "not": 1}),
    ],
)
def test_a_tool_that_is_not_strict_can_always_be_called(model, schema, value):
    assert call_with(model, schema, value) == [("f", {"a": value})]


@pytest.mark.parametrize(
    ("schema", "cause"),
    [({"type": "array", "uniqueItems": True}, "uniqueItems"), ({"pattern": "^(?!a)"}, "(?!")],
)
def test_only_an_answer_that_is_not_strict_skips_keywords(model, schema, cause):
    assert model.say("[]", **wanting(schema, strict=False))[1] == "[]"
    assert model.say("nonsense", **wanting(schema, strict=False)) is None
    with pytest.raises(RequestError, match=re.escape(cause)):
        model.say("[]", **wanting(schema))


def test_a_schema_past_the_limit_is_not_rewritten(model, monkeypatch):
    monkeypatch.delattr("deployments.frontend.conventions.schemas.enforceable")
    with pytest.raises(RequestError, match="2000 JSON objects"):
        call_with(model, {"anyOf": [{}] * 2000}, "x")


def test_dictionaries_that_share_their_keys_do_not_multiply_without_bound(model):
    dictionaries = [{"propertyNames": {"$ref": "#/$defs/keys"}}] * 600
    with pytest.raises(RequestError, match="subschemas"):
        model.prepare(**wanting({"anyOf": dictionaries, "$defs": {"keys": {"enum": [*range(20_000)]}}}))
