"""Separates a model's thoughts from its answer. The engine and the frontend both do, to agree on stop strings."""

from engine_worker.generation_config import Preamble
from engine_worker.text.marks import Marks, without_marks
from engine_worker.text.text_buffer import WHITESPACE, Reading, TextBuffer


class PreambleReader:
    def __init__(self, preamble: Preamble) -> None:
        self.is_thinking = preamble.is_in_thought
        self._has_answer_begun = False
        self._thoughts: list[str] = []
        self._buffer = TextBuffer()
        self._reading = self._read(preamble)

    def add(self, text: str, is_last: bool) -> str:
        """Returns the part of the text so far that has turned out to be the answer."""
        self._buffer.text += text
        next(self._reading, None)
        if is_last and self.is_thinking:
            self._thoughts.append(self._buffer.take().rstrip(WHITESPACE))
        return self._buffer.take() if self._has_answer_begun or is_last else ""

    def take_reasoning(self) -> str:
        reasoning = without_marks("".join(self._thoughts))
        self._thoughts.clear()
        return reasoning

    def _read(self, preamble: Preamble) -> Reading[None]:
        buffer, mark = self._buffer, Marks(preamble.special_tokens).apply
        closing = [mark(preamble.thought_closing)]
        headers = [*map(mark, preamble.answer_openings)]
        openings = [*map(mark, preamble.thought_openings), *headers]
        opening = openings[0] if self.is_thinking else (yield from buffer.read_any(openings))
        while opening and opening not in headers:
            self.is_thinking = True
            yield from buffer.skip_space()
            yield from buffer.read_until(closing, self._thoughts.append, trim=WHITESPACE)
            self.is_thinking = False
            yield from buffer.skip_space()
            if (yield from buffer.read_any(closing)):  # small models sometimes close a thought twice
                yield from buffer.skip_space()
            opening = yield from buffer.read_any(openings)
            if opening and opening not in headers:
                self._thoughts.append("\n")
        self._has_answer_begun = True
