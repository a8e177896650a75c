"""Finds a template's conventions, and what it leaves out of a prompt, by having it render sample chats."""

import logging
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

from deployments.frontend.conventions.calls import CONVENTIONS, GENERIC, CallConvention
from deployments.frontend.conventions.ids import id_in_prompt
from deployments.frontend.conventions.patterns import either, example, regex, with_name
from deployments.frontend.request import Json
from engine_worker.errors import RequestError
from engine_worker.text.marks import Marks

logger = logging.getLogger(__name__)

Render = Callable[[list[Json], list[Json]], str]  # takes messages and tools

_ARGUMENTS = {"key": "value"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_QUESTION = {"role": "user", "content": "?"}
_FIELD = "probe_field" * 5  # Harmony's template leaves out an array's items if their type is long
_OBJECT = {"type": "object", "properties": {_FIELD: {"type": "string"}}}
# Where a template that walks a schema, and does not print it, may miss a field.
_NESTINGS: dict[str, Json] = {
    "$ref": {"$ref": "#/$defs/object"},
    "items": {"type": "array", "items": _OBJECT},
    "prefixItems": {"type": "array", "prefixItems": [_OBJECT]},
    "additionalProperties": {"type": "object", "properties": {}, "additionalProperties": _OBJECT},
    "patternProperties": {"type": "object", "properties": {}, "patternProperties": {"a": _OBJECT}},
    **{keyword: {keyword: [_OBJECT]} for keyword in ("allOf", "anyOf", "oneOf")},
}
_KEYWORD_NAMES = ("description", "nullable", "properties", "required", "type")


@dataclass(frozen=True)
class ToolTraits:
    """The server writes whatever the template does not into the messages' text."""

    convention: CallConvention = GENERIC
    shows_tools: bool = False
    takes_tools_in_system_message: bool = False  # as JSON text under the key `tools`
    needs_whole_tools: bool = False  # it fails on a tool without a description or parameters
    needs_text_defaults: bool = False  # it fails on any other default beside an enum
    skipped_keywords: frozenset[str] = frozenset()  # it does not show the fields under these
    skipped_names: frozenset[str] = frozenset()  # it takes a property of such a name for a keyword
    writes_calls: bool = False
    misplaces_remarks: bool = False  # it does not show a message's text before its calls
    writes_several_calls: bool = False  # in one message
    shows_results: bool = False
    shows_lone_results: bool = False  # those that follow no call


def find_tool_traits(render: Render, source: str, added_tokens: Collection[str] | None) -> ToolTraits:
    """`added_tokens` is None if there is no tokenizer to check a convention against."""

    def text_of(messages: list[Json], **function: object) -> str:
        with suppress(RequestError):
            return render(messages, [{"type": "function", "function": {"name": "probe_tool"} | function}])
        return ""

    def sample(messages: list[Json]) -> str:
        return text_of(messages, description="A probe.", parameters=_PARAMETERS)

    def with_property(name: str, schema: Json) -> str:
        definitions = {"$defs": {"object": _OBJECT}} if "$ref" in schema else {}
        parameters = {"type": "object", "properties": {name: schema}} | definitions
        return text_of([_QUESTION], description="A probe.", parameters=parameters)

    def skips(name: str, schema: Json) -> bool:
        return "probe_tool" in (text := with_property(name, schema)) and _FIELD not in text

    tokens = added_tokens or ()
    prompt = sample([_QUESTION]) + sample([{"role": "system", "content": "", "tools": "probe_list"}, _QUESTION])
    writing = next((each for each in CONVENTIONS if _has_call(sample(_history(each, 1)), each)), None)
    convention = writing or next((each for each in CONVENTIONS if _is_named(each, prompt, source, tokens)), None)
    if convention is None or not prompt:  # a template may fail whenever it is given tools
        return ToolTraits()
    if added_tokens is not None and (missing := [token for token in convention.tokens if token not in tokens]):
        logger.warning("The template has %s's tool calls, but the tokenizer lacks %s.", convention.name, missing[0])
        return ToolTraits()
    result = {"role": convention.result_role, "content": "probe_result"}
    history = _history(convention, 1) if writing else [_QUESTION, {"role": "assistant", "content": "!"}, result]
    # SmolLM3's template shows a result as the user's own words, though the model knows a tag for it.
    is_untagged = "<tool_response>" in tokens and sample(history) == sample([*history[:2], result | {"role": "user"}])
    remarked = sample([_QUESTION, history[1] | {"content": "probe_remark"}, *history[2:]])
    return ToolTraits(
        convention,
        shows_tools="probe_tool" in prompt,
        takes_tools_in_system_message="probe_list" in prompt,
        needs_whole_tools=not text_of([_QUESTION]),
        needs_text_defaults=not with_property("key", {"type": "integer", "enum": [1], "default": 1}),
        skipped_keywords=frozenset(keyword for keyword, schema in _NESTINGS.items() if skips("key", schema)),
        skipped_names=frozenset(name for name in _KEYWORD_NAMES if skips(name, _OBJECT)),
        writes_calls=writing is not None,
        misplaces_remarks=writing is not None and "probe_remark" not in remarked.partition("probe_0")[0],
        writes_several_calls="probe_1" in sample(_history(convention, 2)[:2]),
        shows_results="probe_result" in sample(history) and not is_untagged,
        shows_lone_results="probe_result" in sample([_QUESTION, history[2]]),
    )


def _history(convention: CallConvention, count: int) -> list[Json]:
    calls: list[Json] = []
    for number in range(count):
        function = {"name": (name := f"probe_{number}"), "arguments": _ARGUMENTS}
        id_ = id_in_prompt(convention, f"call0000{number}", name, number)
        calls.append({"id": id_, "type": "function", "function": function})
    result = {"role": "tool", "content": "probe_result", "tool_call_id": calls[0]["id"]}
    return [_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, result]


def _has_call(text: str, convention: CallConvention) -> bool:
    """Templates differ in whitespace, even within one convention."""
    characters = "".join(convention.arguments.write(_ARGUMENTS).split())
    before = either(*convention.openings), convention.start, with_name(convention.head, "probe_0")
    parts = (
        regex(before, Marks({})),
        *map(re.escape, characters),
        regex(convention.tail, Marks({})),
    )
    return re.search(r"\s*".join(parts), text) is not None


def _is_named(convention: CallConvention, prompt: str, source: str, added_tokens: Collection[str]) -> bool:
    """Distilled models have DeepSeek's template without its tokens, and never learned its calls."""
    if convention.signature is None:
        return False
    has_token = example(convention.openings[0]) in added_tokens
    return re.search(convention.signature, prompt + source if has_token else prompt) is not None
