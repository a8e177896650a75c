"""Arguments that each stand between tags, as Qwen's and GLM's do.

A string has no quotes, so only the schema can tell whether `1` is a string or a number.
"""

import ast
import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pydantic_core

from deployments.frontend.conventions.argument_types import Types, argument_types
from deployments.frontend.conventions.arguments import CallInProgress, copy_json_string, quote_raw_string, to_json
from deployments.frontend.conventions.lark import Lark, any_of, literal
from deployments.frontend.conventions.patterns import SPACE
from deployments.frontend.conventions.schemas import (
    OBJECT_KEYWORDS,
    TYPES,
    ToolSchema,
    choices,
    has_type,
    keywords,
    members,
)
from deployments.frontend.request import Json
from engine_worker.errors import RequestError
from engine_worker.text.text_buffer import WHITESPACE, Reading

KEY = r"/[^<>\n]+/"


@dataclass(frozen=True)
class TaggedArguments:
    key_opening: str
    key_closing: str
    value_opening: str
    value_closing: str
    padding: str = ""  # before the value's closing tag, and no part of the value

    def grammar(self, lark: Lark, schema: ToolSchema) -> str:
        def argument(key: str, value: Any) -> str:
            between = lark.pattern((self.key_closing, (SPACE, self.value_opening) if self.value_opening else ""))
            return lark.rule(
                f"{lark.pattern((SPACE, self.key_opening))} {key} {between} {self._value(lark, schema, value)}"
            )

        if schema.is_strict and (others := keywords(schema.arguments) - OBJECT_KEYWORDS):
            raise _refusal(f"{min(others)} at the top of the parameters")
        listed = members(schema.arguments)
        if odd := [key for key, _, _ in listed if not key or set(key) & set("<>\n")]:
            raise _refusal(f"the name {odd[0][:40]!r}")
        parts = [
            argument(literal(key), value) + ("" if is_required else "?")
            for key, value, is_required in listed
            if is_required or value is not False
        ]
        if (other := schema.arguments.get("additionalProperties", True)) is not False:
            taken = f" & ~{any_of([literal(key) for key, _, _ in listed])}" if listed else ""
            parts.append(argument(lark.terminal(KEY + taken), other) + "*")
        return " ".join(parts)

    def read(self, call: CallInProgress) -> Reading[None]:
        buffer, mark = call.buffer, call.marks.apply
        call.emit("{")
        comma = ""
        while (yield from buffer.read_any([mark(self.key_opening)])):
            key: list[str] = []
            yield from buffer.read_until([mark(self.key_closing)], key.append)
            if self.value_opening:
                yield from buffer.read_any([mark(self.value_opening)])
            call.emit(f"{comma}{to_json(''.join(key))}: ")
            yield from self._read_value(call, "".join(key))
            comma = ", "
        call.emit("}")

    def write(self, arguments: Json | str) -> str:
        start, middle = f"\n{self.key_opening}", self.key_closing + self.value_opening
        pairs = arguments.items() if isinstance(arguments, dict) else ()
        return "".join(f"{start}{key}{middle}{_bare(value)}{self.padding}{self.value_closing}" for key, value in pairs)

    def _value(self, lark: Lark, schema: ToolSchema, value: Any) -> str:
        if listed := self._choices(schema, value):
            texts = lark.terminal(any_of([*map(literal, listed)]))
            return f"{texts} {lark.pattern((self.padding, self.value_closing))}"
        if _is_free(schema, value):
            return lark.until(self.value_closing)
        as_json = lark.json(schema.standalone(value), lenient=not schema.is_strict)
        return f"{as_json} {lark.pattern((SPACE, self.value_closing))}"

    def _read_value(self, call: CallInProgress, key: str) -> Reading[None]:
        closings = [call.marks.apply(padding + self.value_closing) for padding in (self.padding, "")]
        enforced = _schema_of(call.enforced, key)
        listed = self._choices(call.enforced, enforced)
        types = argument_types(call.declared, key)
        if not (listed or _is_free(call.enforced, enforced)):
            while (yield from call.buffer.read_until(['"', *closings], call.emit, trim=WHITESPACE)) == '"':
                yield from copy_json_string(call)
        elif types == {"string"}:
            yield from quote_raw_string(call, closings)
        else:
            parts: list[str] = []
            yield from call.buffer.read_until(closings, parts.append)
            text = "".join(parts)
            call.emit(to_json(listed[text]) if text in listed else _typed(text, types))

    def _choices(self, schema: ToolSchema, value: Any) -> dict[str, Any]:
        """The values by their texts, if the schema lists them all."""
        lists = [*map(choices, schema.branches(value))]
        listed = {_bare(each): each for values in lists for each in values}
        return listed if all(lists) and not any(not text or self.value_closing in text for text in listed) else {}


def _is_free(schema: ToolSchema, value: Any) -> bool:
    """Whether any text reads as a valid value. If not, even a string is written as JSON, which llguidance can check."""
    branches = schema.branches(value)
    is_plain = all(keywords(branch) <= {"type"} and str(branch.get("type", "null")) in TYPES for branch in branches)
    return is_plain and any(branch.get("type", "string") == "string" for branch in branches)


def _schema_of(schema: ToolSchema, key: str) -> Any:
    other = schema.arguments.get("additionalProperties", True)
    return next((member.schema for member in members(schema.arguments) if member.key == key), other or True)


def _typed(text: str, types: Types) -> str:
    """The text as JSON. It stays a string if it is not JSON, or if a string is allowed and its own type is not."""
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        value, as_json = _parse(text.strip())
        if "string" not in types or has_type(value, types - {"string"}):
            return as_json
    return to_json(text)


def _parse(text: str) -> tuple[Any, str]:
    """A value and its JSON. Qwen's templates show a model some of its earlier values as Python writes them."""
    try:
        return pydantic_core.from_json(text, allow_inf_nan=False), text
    except ValueError:
        if text not in ("True", "False", "None") and not text.startswith(("[", "{")):
            raise
    value = ast.literal_eval(text)
    return value, json.dumps(value, allow_nan=False)


def _bare(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value)


def _refusal(cause: str) -> RequestError:
    return RequestError(f"This schema cannot be enforced: this model's form of calls does not allow {cause}.", "tools")
