"""Splits a streamed answer into content and tool calls. It relies on the grammar to keep calls well formed."""

import re
from functools import cached_property

from deployments.frontend.conventions.arguments import CallInProgress
from deployments.frontend.conventions.ids import new_id
from deployments.frontend.conventions.patterns import Chars, Pattern, either, example, regex, spellings, with_name
from deployments.frontend.conventions.schemas import ToolSchema
from deployments.frontend.delta import Delta, ToolCallDelta
from deployments.frontend.output_format import OutputFormat
from engine_worker.text.marks import ANY_MARK, before_marks, without_marks
from engine_worker.text.text_buffer import WHITESPACE, Reading, TextBuffer

# Shows that a head is complete: some end with the tool's name, and some with optional space.
_BEFORE_ARGUMENTS = rf"(?=[{WHITESPACE}]*(?:[{{<]|{ANY_MARK}))"


class MessageParser:
    def __init__(self, format: OutputFormat) -> None:
        self._format = format
        self._buffer = TextBuffer()
        self._delta = Delta(0)
        self._calls = 0
        self._is_calling = self._is_between_calls = False
        self._reading = self._read()

    def add(self, text: str, delta: Delta) -> None:
        self._buffer.text += text
        self._delta = delta
        next(self._reading)

    def finish(self, delta: Delta, met_stop_string: bool) -> None:
        """Flushes the buffer, and changes a finish reason of `stop` to `tool_calls` or `length` where that applies."""
        if not (self._is_calling or self._format.must_call):
            delta.text += before_marks(self._buffer.take())  # the rest is an opening that was cut short
        if delta.finish_reason != "stop":
            return
        if self._is_calling:
            is_whole = self._is_between_calls and not (met_stop_string and self._has_next_call_begun())
            delta.finish_reason = "tool_calls" if is_whole else "length"
        elif met_stop_string and not self._format.allows_prose:
            delta.finish_reason = "length"

    def _read(self) -> Reading[None]:
        format = self._format
        may_follow_text = bool(format.tools) and format.calls.follows_text and format.allows_prose
        if format.tools and not may_follow_text and (yield from self._begins_with_call()):
            yield from self._read_calls(either(*format.calls.openings))
        openings = [format.marks.apply(example(each)) for each in format.calls.openings if may_follow_text]
        yield from self._buffer.read_until(openings, self._add_text, WHITESPACE if openings else "")
        yield from self._read_calls("")

    def _begins_with_call(self) -> Reading[bool]:
        while True:
            start = self._buffer.text.lstrip(WHITESPACE)
            if self._format.must_call or any(self._compile(each).match(start) for each in self._beginnings):
                return True
            start = "".join(start.split())
            if not any(spelling.startswith(start) for spelling in self._spellings):
                return False
            yield

    @cached_property
    def _spellings(self) -> set[str]:
        return {self._format.marks.apply(text) for each in self._beginnings for text in spellings(each)}

    @cached_property
    def _beginnings(self) -> list[Pattern]:
        """What shows that an answer is calls. An opening that JSON could have needs a tool's head after it."""
        convention = self._format.calls
        if self._format.schema is None or not example(convention.openings[0]).startswith("{"):
            return [*convention.openings]
        heads = either(*(with_name(convention.head, tool.name) for tool in self._format.tools))
        return [(either(*convention.openings), convention.start, heads)]

    def _read_calls(self, opening: Pattern) -> Reading[None]:
        """Never returns. Everything but names and arguments is markup, and is dropped."""
        format, convention = self._format, self._format.calls
        tools = {tool.name: tool for tool in format.tools}
        any_name = Chars(f"(?P<name>{'|'.join(map(re.escape, tools))})", "")
        self._is_calling = True
        before: Pattern = opening, convention.start
        while True:
            pattern = self._compile((before, with_name(convention.head, any_name)), _BEFORE_ARGUMENTS)
            yield from self._buffer.skip_space()
            head = yield from self._buffer.read_match(pattern)
            tool = tools[head["name"]]
            self._is_between_calls = False
            self._delta.add_call(ToolCallDelta(self._calls, id=new_id(convention), name=tool.name))
            self._calls += 1
            schemas = ToolSchema(tool.parameters or {}), format.enforced_schemas[tool.name]
            yield from convention.arguments.read(
                CallInProgress(self._buffer, self._add_arguments, format.marks, *schemas)
            )
            self._is_between_calls = True
            before = convention.tail, convention.separator or ""

    def _has_next_call_begun(self) -> bool:
        convention = self._format.calls
        if convention.separator is None:
            return False
        rest = self._buffer.text
        closing = "".join(self._format.marks.apply(example(convention.closing)).split())
        between = self._compile((convention.tail, convention.separator)).match(rest)
        return between is not None and not closing.startswith("".join(rest[between.end() :].split()))

    def _compile(self, pattern: Pattern, after: str = "") -> re.Pattern[str]:
        return re.compile(regex(pattern, self._format.marks) + after)

    def _add_text(self, text: str) -> None:
        self._delta.text += without_marks(text)

    def _add_arguments(self, text: str) -> None:
        self._delta.add_call(ToolCallDelta(self._calls - 1, without_marks(text)))
