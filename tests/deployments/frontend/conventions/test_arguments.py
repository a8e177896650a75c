"""Arguments that are not JSON: their types, and how a schema is enforced on them."""

import jsonschema
import pytest

from engine_worker.errors import RequestError
from tests.support.conventions import FAMILIES
from tests.support.scripted import HI, ScriptedModel

TEXT = {"type": "string"}
HAS_TEXT = {"properties": {"a": TEXT}}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    families = {name: FAMILIES[name] for name in ("qwen-xml", "glm", "gemma")}
    ending = ["</parameter>"]  # as one token, so that a random model ends its strings
    return {
        name: ScriptedModel(
            tmp_path_factory.mktemp("model"), family.template, family.markers.split() + ending, name != "qwen-xml"
        )
        for name, family in families.items()
    }


def tools(parameters, strict=False):
    return [{"type": "function", "function": {"name": "f", "parameters": parameters, "strict": strict}}]


def qwen_call(*pairs):
    arguments = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in pairs)
    return f"<tool_call>\n<function=f>\n{arguments}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, '\n  "a" </function>\n', '\n  "a" </function>\n'),
        ({"type": "string"}, "", ""),
        ({"enum": ["true", "false"]}, "true", "true"),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, "{'a': [None]}", {"a": [None]}),
        ({"type": "object"}, "{1, 2}", "{1, 2}"),
        ({"type": "number"}, " 1e3", 1000.0),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "integer"}, "three", "three"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "5", "5"),
        ({"oneOf": [{"type": "string"}, {"type": "array"}]}, "[1]", [1]),
        ({"allOf": [{"$ref": "#/$defs/text"}], "minLength": 1}, "{}", "{}"),
        ({"allOf": [{"minLength": 1}, {"type": "string"}]}, "5", "5"),
        ({"allOf": [{"type": "number"}, {"type": ["integer", "string"]}]}, "5", 5),
        ({"$ref": "#/$defs/any", "anyOf": [{"type": "string"}]}, "5", "5"),
        ({"type": ["string", "integer"], "enum": ["5"]}, "5", "5"),
        ({"$ref": "#/$defs/either/anyOf/1"}, "5", "5"),
        ({"$ref": "#/$defs/either/anyOf/2"}, "5", 5),
        ({"$ref": "#/properties/a"}, "5", 5),
        ({}, '"a"', '"a"'),
        ({"type": 5, "enum": 5}, "[1]", [1]),
    ],
)
def test_the_schema_decides_a_values_type(models, schema, text, value):
    parameters = {"properties": {"a": schema}, "$defs": {"text": TEXT, "any": {}, "either": {"anyOf": [{}, TEXT]}}}
    ((_, arguments),) = models["qwen-xml"].say(qwen_call(("a", text)), tools=tools(parameters))[2]
    assert arguments == {"a": value} and type(arguments["a"]) is type(value)


@pytest.mark.parametrize(
    "parameters",
    [
        {"allOf": [{"properties": {"b": {}}}, HAS_TEXT]},
        {"anyOf": [{"properties": {"b": {}}}, HAS_TEXT]},
        {"oneOf": [HAS_TEXT, {"additionalProperties": False}], "properties": {"a": {}}},
        {"$ref": "#/$defs/b", "$defs": {"b": {"$ref": "#/$defs/c"}, "c": HAS_TEXT}},
        {"patternProperties": {"^b": {"type": "integer"}, "(?<": {}, "^a": TEXT}, "additionalProperties": False},
        {"patternProperties": {"^b": {"type": "integer"}}, "additionalProperties": TEXT},
    ],
)
def test_a_string_stays_one_however_the_parameters_are_composed(models, parameters):
    assert models["qwen-xml"].say(qwen_call(("a", "5")), tools=tools(parameters))[2] == [("f", {"a": "5"})]


@pytest.mark.timeout(10)
def test_long_chains_of_references_and_slow_patterns_do_not_stall_the_parser(models):
    chain = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(1200)}
    parameters = {"$ref": "#/$defs/0", "$defs": chain, "patternProperties": {"^(a+)+$": TEXT}}
    key = "a" * 60 + "b"
    assert models["qwen-xml"].say(qwen_call((key, "5")), tools=tools(parameters))[2] == [("f", {key: 5})]


def test_a_strict_tool_takes_only_its_own_arguments(models):
    properties = {"n": {"type": "integer"}, "unit": {"enum": ["C"]}, "list": {"type": "array"}}
    options = {"tools": tools({"properties": properties, "required": ["n"]}, strict=True)}
    say = models["qwen-xml"].say
    good = qwen_call(("n", 1), ("unit", "C"), ("list", '["</parameter>"]'))
    assert say(good, **options)[2] == [("f", {"n": 1, "unit": "C", "list": ["</parameter>"]})]
    for pairs in ([], [("n", "x")], [("n", 1), ("n", 1)], [("n", 1), ("unit", "F")], [("n", 1), ("other", 1)]):
        assert say(qwen_call(*pairs), **options) is None


def test_a_long_string_is_streamed_before_it_ends(models):
    options = {"tools": tools({"properties": {"a": {"type": "string"}}}), "stop": "!"}
    assert models["qwen-xml"].say(qwen_call(("a", "so\nfar!")), **options)[2:] == ([("f", '{"a": "so\\nfar')], "length")


def test_gemma_writes_properties_in_alphabetical_order(models):
    parameters = {"properties": {"b": {"type": "number"}, "a": {"type": "null"}}, "required": ["b"]}
    text = "<|tool_call>call:f{a:null,b:-1.5}<tool_call|>"
    assert models["gemma"].say(text, tools=tools(parameters, strict=True))[2] == [("f", {"a": None, "b": -1.5})]


def test_gemma_writes_a_huge_object_as_json(models):
    parameters = {"properties": {f"p{n}": {"type": "null"} for n in range(400)}}
    text = '<|tool_call>call:f{"p7": null}<tool_call|>'
    assert models["gemma"].say(text, tools=tools(parameters, strict=True))[2] == [("f", {"p7": None})]


def test_gemmas_free_arguments(models):
    text = '<|tool_call>call:f{None:None, 1:[[],{}],<|"|>a b<|"|>:<|"|>{x:"<|"|>}<tool_call|>'
    assert models["gemma"].say(text, tools=tools({}))[2] == [("f", {"None": None, "1": [[], {}], "a b": '{x:"'})]


TREE = {"type": "object", "properties": {"child": {"$ref": "#"}, "n": {"const": 1}}, "additionalProperties": False}


@pytest.mark.parametrize("name", ["qwen-xml", "glm", "gemma"])
@pytest.mark.parametrize(
    "schema",
    [
        TREE,
        {"$ref": "#/$defs/a", "$defs": {"a": {"properties": {"n": {"type": "boolean"}}, "required": ["n"]}}},
        {"properties": {"a": {"const": "x"}}, "required": ["a", "b"], "additionalProperties": {"type": "boolean"}},
        {"properties": {"a": {"type": ["string", "integer"]}, "b": False}, "required": ["a"]},
        {"properties": {"a": {"type": "array", "items": {"enum": ["", "x", [1]]}}}, "required": ["a"]},
    ],
)
def test_random_calls_fit_the_schema(models, name, schema):
    options = {"tools": tools(schema, strict=True), "tool_choice": "required", "reasoning_effort": "none"}
    answers = [models[name].ramble(seed, b'"}]<>/parmet', parallel_tool_calls=False, **options) for seed in range(4)]
    whole = [calls[0][1] for _, _, calls, reason in answers if reason == "tool_calls"]
    assert whole
    for arguments in whole:
        jsonschema.validate(arguments, schema)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"minProperties": 1}, "minProperties"),
        ({"properties": {"a>": {}}}, "a>"),
        ({"properties": {"a": {"not": {"const": 1}}}}, "not"),
    ],
)
def test_a_schema_that_tags_cannot_follow_is_refused(models, schema, cause):
    with pytest.raises(RequestError, match=cause):
        models["glm"].say("", tools=tools(schema, strict=True))


def test_a_call_that_was_cut_short_can_be_sent_back(models):
    cut = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"ci'}}]}
    assert "<function=f>\n</function>" in models["qwen-xml"].prompt(messages=[*HI, cut, *HI])
