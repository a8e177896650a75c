"""Writes the Lark grammar that constrains the output to a JSON schema or another form and to well-formed tool calls."""

import json
from dataclasses import replace
from typing import Any

from deployments.frontend import text_constraints
from deployments.frontend.conventions.arguments import JsonArguments
from deployments.frontend.conventions.dialects import enforceable
from deployments.frontend.conventions.lark import ANY_SPACE, ANY_TEXT, Lark, any_of
from deployments.frontend.conventions.patterns import SPACE, Pattern, either, with_name
from deployments.frontend.conventions.schemas import ToolSchema
from deployments.frontend.output_format import OutputFormat
from deployments.frontend.request import Json
from engine_worker.errors import RequestError

# Limits on all of a request's schemas together. llguidance recurses along references, and could overflow its stack.
MAX_SCHEMA_OBJECTS = 2000
MAX_SCHEMA_CHARACTERS = 200_000


def write_grammar(format: OutputFormat) -> str | None:
    """None if the output is unconstrained."""
    if format.is_free:
        return None
    # Before they are rewritten too, which takes far longer than measuring them.
    _check_size([tool.parameters for tool in format.tools if tool.strict or format.must_call], format)
    schemas = list(format.enforced_schemas.values())
    _check_size([format.schema, *(schema.root for schema in schemas)], format)
    lark = Lark(format.marks)
    calls = _calls(lark, format, schemas) if format.tools else None
    thinking = format.thinking
    rest_of_thought = lark.until(thinking.closing)
    if calls and format.allows_prose and not thinking.has_channels:
        # Prose could hold a thought, so one is read as such even when it is unwanted.
        thoughts = f"({any_of([_first(lark, opening) for opening in thinking.openings])} {rest_of_thought})*"
        start = f"{thoughts} {_prose_and_calls(lark, format, calls)}"
    else:
        space = "" if thinking.has_channels else lark.pattern(SPACE)
        thought = f"({lark.pattern(either(*thinking.openings))} {rest_of_thought} {space})"
        # Space before JSON is harmless, but it would spoil a choice.
        optional = f"({space} {thought})?" if format.constraint else f"{space} {thought}?"
        thoughts = {"unwanted": "", "may begin": optional, "has begun": space}[format.thought]
        if thinking.has_channels and format.thought != "unwanted":
            thoughts = f"{thought}*"
        start = f"{thoughts} {_answer(lark, format, calls)}"
    return lark.text(f"{rest_of_thought} {start}" if format.thought == "has begun" else start)


def trial_grammar(format: OutputFormat) -> str | None:
    """Without thoughts: a schema that allows nothing must be found, or it would leave the model nothing but those."""
    return write_grammar(replace(format, thought="unwanted", special_tokens={}))


def schema_error(format: OutputFormat, fault: str) -> RequestError:
    fault = "it allows no text" if fault.startswith("NoExtensionBias") else fault
    if format.constraint:
        return RequestError(f"This constraint cannot be enforced: {fault}", text_constraints.PARAM)
    return RequestError(f"This schema cannot be enforced: {fault}", _param(format))


def _calls(lark: Lark, format: OutputFormat, schemas: list[ToolSchema]) -> str:
    """What follows the opening of calls."""
    convention = format.calls
    options = [
        lark.rule(f"{lark.pattern(with_name(convention.head, tool.name))} {convention.arguments.grammar(lark, schema)}")
        for tool, schema in zip(format.tools, schemas, strict=True)
    ]
    call = lark.rule(f"{any_of(options)} {lark.pattern(convention.tail)}")
    closing = lark.pattern(convention.closing)
    if format.several_calls and convention.separator is not None:
        # Without the last space, a newline after a call would oblige the model to make another.
        closing = f"({lark.pattern(convention.separator)} {call})* {closing} {lark.pattern(SPACE)}"
    return lark.rule(f"{lark.pattern(convention.start)} {call} {closing}")


def _answer(lark: Lark, format: OutputFormat, calls: str | None) -> str:
    """For an answer that cannot be mistaken for a thought."""
    options = [f"{lark.pattern(either(*format.calls.openings))} {calls}"] if calls else []
    if not format.must_call:
        needs_header = format.thinking.has_channels and not format.has_answer_begun
        header = lark.pattern(either(*format.thinking.answer_openings)) if needs_header else ""
        if format.constraint:
            content = format.constraint.expression(lark)
        elif format.schema is not None:
            content = lark.json(enforceable(format.schema, format.is_schema_strict), not format.is_schema_strict)
        else:
            content = _prose_and_calls(lark, format, calls) if calls and format.calls.follows_text else ANY_TEXT
        options.append(f"{header} {content}")
    return any_of(options)


def _prose_and_calls(lark: Lark, format: OutputFormat, calls: str) -> str:
    convention = format.calls
    # A thought must not match as prose, or a tag that it mentions would start a call.
    reserved = [*format.thinking.openings, *(() if convention.follows_text else convention.openings)]
    lexemes = [*filter(None, map(lark.lexeme, reserved))]
    prose = lark.terminal(f"{ANY_TEXT} & ~({ANY_SPACE} {any_of(lexemes)} {ANY_TEXT})") if lexemes else ANY_TEXT
    openings = [
        lark.until(each, prose) if convention.follows_text else _first(lark, each) for each in convention.openings
    ]
    return f"({prose} | {any_of(openings)} {calls})"


def _first(lark: Lark, marker: Pattern) -> str:
    """A marker where prose could begin instead."""
    lexeme = lark.lexeme(marker)
    return lark.terminal(f"{ANY_SPACE} {lexeme}") if lexeme else f"{ANY_SPACE} {lark.pattern(marker)}"


def _check_size(schemas: list[Json | None], format: OutputFormat) -> None:
    spells_names = bool(format.tools) and not isinstance(format.calls.arguments, JsonArguments)

    def objects(value: Any) -> int:
        if isinstance(value, dict):
            # Outside JSON, each name costs as much as an object, even without a schema of its own.
            lists = [each for key in ("properties", "required") if isinstance(each := value.get(key), dict | list)]
            names = {str(name) for each in lists for name in each}
            described = value["properties"] if isinstance(value.get("properties"), dict) else {}
            bare = sum(not isinstance(described.get(name), dict) for name in names)
            return 1 + bare * spells_names + sum(map(objects, value.values()))
        return sum(map(objects, value)) if isinstance(value, list) else 0

    if len(json.dumps(schemas)) > MAX_SCHEMA_CHARACTERS or objects(schemas) > MAX_SCHEMA_OBJECTS:
        limits = f"{MAX_SCHEMA_OBJECTS} JSON objects and {MAX_SCHEMA_CHARACTERS} characters"
        raise RequestError(f"The schemas to be enforced may hold up to {limits}.", _param(format))


def _param(format: OutputFormat) -> str:
    return "tools" if format.schema is None or format.must_call else "response_format"
