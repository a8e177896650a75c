"""Separates a model's thoughts from its answer. The engine and the frontend both do, to agree on stop strings."""

import re

from engine_worker.generation_config import Channels, Preamble
from engine_worker.text.marks import ANY_MARK, Marks, before_marks, without_marks
from engine_worker.text.text_buffer import WHITESPACE, Reading, TextBuffer


class PreambleReader:
    def __init__(self, preamble: Preamble) -> None:
        self.is_thinking = preamble.is_in_thought
        self._thoughts: list[str] = []
        self._answer: list[str] = []
        self._buffer = TextBuffer()
        self._mark = Marks(preamble.special_tokens).apply
        self._reading = self._read_channels(preamble.channels) if preamble.channels else self._read(preamble)

    def add(self, text: str, is_last: bool) -> str:
        """Returns the part of the text so far that has turned out to be the answer."""
        self._buffer.text += text
        next(self._reading)
        if is_last:
            rest = before_marks(self._buffer.take())  # what follows a mark here is a marker that was cut short
            if self.is_thinking:
                self._thoughts.append(rest.rstrip(WHITESPACE))
            else:
                self._answer.append(rest)
        answer = "".join(self._answer)
        self._answer.clear()
        return answer

    def take_reasoning(self) -> str:
        reasoning = without_marks("".join(self._thoughts))
        self._thoughts.clear()
        return reasoning

    def _read(self, preamble: Preamble) -> Reading[None]:
        buffer, mark = self._buffer, self._mark
        closing = [mark(preamble.thought_closing)]
        headers, openings = [*map(mark, preamble.answer_openings)], [*map(mark, preamble.thought_openings)]
        # A pair of tags wraps only an answer that follows a thought. Elsewhere it is the answer's own XML.
        first = openings if preamble.answer_closings else openings + headers
        opening = openings[0] if self.is_thinking else (yield from buffer.read_any(first))
        while opening in openings:
            yield from self._read_thought(closing)
            yield from buffer.skip_space()
            if (yield from buffer.read_any(closing)):  # small models sometimes close a thought twice
                yield from buffer.skip_space()
            if (opening := (yield from buffer.read_any(openings + headers))) in openings:
                self._thoughts.append("\n")
        yield from self._read_answer([*map(mark, preamble.answer_closings)] if opening else [])

    def _read_thought(self, closings: list[str]) -> Reading[None]:
        self.is_thinking = True
        yield from self._buffer.skip_space()
        yield from self._buffer.read_until(closings, self._thoughts.append, trim=WHITESPACE)
        self.is_thinking = False

    def _read_answer(self, closings: list[str]) -> Reading[None]:
        """Never returns. A closing is markup only if no more text follows it."""
        while True:
            closing = yield from self._buffer.read_until(closings, self._answer.append)
            while not (rest := self._buffer.text.lstrip(WHITESPACE)):
                yield
            if not re.match(ANY_MARK, rest):
                self._answer.append(closing)

    def _read_channels(self, channels: Channels) -> Reading[None]:
        """Never returns."""
        buffer, openings = self._buffer, [*map(self._mark, channels.header_openings)]
        if has_thought := self.is_thinking:
            yield from self._read_thought(openings)
        elif not (yield from buffer.read_any([channels.recipient, *openings])):
            yield from buffer.read_until(openings, self._answer.append)
        while True:
            header: list[str] = []
            yield from buffer.read_until([self._mark(channels.header_closing)], header.append)
            if any(name in "".join(header) for name in channels.thought_names):
                self._thoughts.append("\n" if has_thought else "")
                has_thought = True
                yield from self._read_thought(openings)
            else:
                yield from buffer.read_until(openings, self._answer.append)
