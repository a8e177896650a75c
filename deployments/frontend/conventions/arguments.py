"""What a form of arguments must provide, and the commonest form: a JSON object."""

import json
from dataclasses import dataclass
from typing import Protocol

from deployments.frontend.conventions.lark import Lark
from deployments.frontend.conventions.schemas import ToolSchema
from deployments.frontend.request import Json
from engine_worker.text.marks import Marks
from engine_worker.text.text_buffer import Emit, Reading, TextBuffer


@dataclass(frozen=True)
class CallInProgress:
    buffer: TextBuffer
    emit: Emit  # takes the next part of the arguments, as JSON
    marks: Marks
    declared: ToolSchema
    enforced: ToolSchema


class Arguments(Protocol):
    def grammar(self, lark: Lark, schema: ToolSchema) -> str: ...

    def read(self, call: CallInProgress) -> Reading[None]:
        """Reads what the grammar allows."""

    def write(self, arguments: Json | str) -> str:
        """Text stands for the arguments of a call that was cut short."""


@dataclass(frozen=True)
class JsonArguments:
    def grammar(self, lark: Lark, schema: ToolSchema) -> str:
        return lark.json(schema.root, lenient=not schema.is_strict)

    def read(self, call: CallInProgress) -> Reading[None]:
        depth = 0
        while True:
            found = yield from call.buffer.read_until(['"', "{", "}"], call.emit)
            if found == '"':
                yield from copy_json_string(call)
                continue
            call.emit(found)
            depth += 1 if found == "{" else -1
            if depth == 0:
                return

    def write(self, arguments: Json | str) -> str:
        return to_json(arguments)


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def copy_json_string(call: CallInProgress) -> Reading[None]:
    """Reads a JSON string whose opening quote has been read."""
    found = '"'
    while True:
        call.emit(found)
        if (found := (yield from call.buffer.read_until(['"', '\\"', "\\\\"], call.emit))) == '"':
            return call.emit(found)


def quote_raw_string(call: CallInProgress, closings: list[str]) -> Reading[None]:
    """Reads text that has no escapes, and emits it as a JSON string."""
    call.emit('"')
    yield from call.buffer.read_until(closings, lambda text: call.emit(to_json(text)[1:-1]))
    call.emit('"')
