"""Lets a parser read streamed text as if it were all there. A parser is a generator, which yields to wait for more."""

import re
from collections.abc import Callable, Collection, Generator
from typing import TypeAlias, TypeVar

WHITESPACE = " \n\t\r"

Result = TypeVar("Result")
Reading: TypeAlias = Generator[None, None, Result]
Emit = Callable[[str], None]


class TextBuffer:
    """What each method reads does not depend on how the text was cut."""

    def __init__(self, text: str = "") -> None:
        self.text = text  # has arrived and has not been read

    def take(self, count: int | None = None) -> str:
        taken = self.text[:count]
        self.text = self.text[len(taken) :]
        return taken

    def skip_space(self) -> Reading[None]:
        while not self.text.lstrip(WHITESPACE):
            self.text = ""
            yield
        self.text = self.text.lstrip(WHITESPACE)

    def read_any(self, markers: Collection[str]) -> Reading[str | None]:
        """Reads whitespace and one of the markers, or nothing at all if something else comes next."""
        while True:
            start = self.text.lstrip(WHITESPACE)
            if found := next((marker for marker in markers if start.startswith(marker)), None):
                self.text = start.removeprefix(found)
                return found
            if not any(marker.startswith(start) for marker in markers):
                return None
            yield

    def read_match(self, pattern: re.Pattern[str]) -> Reading[re.Match[str]]:
        """More text must not be able to change a match."""
        while (match := pattern.match(self.text)) is None:
            yield
        self.take(match.end())
        return match

    def read_until(self, markers: Collection[str], emit: Emit, trim: str = "") -> Reading[str]:
        """Emits the text before the first marker, less any characters of `trim` at its end. Returns the marker."""
        while True:
            text = self.text
            begun = [n for marker in markers for n in range(1, len(marker)) if text.endswith(marker[:n])]
            certain = len(text) - max(begun, default=0)
            starts = [(start, marker) for marker in markers if 0 <= (start := text.find(marker)) <= certain]
            end, found = min(starts, default=(certain, None))
            if before := self.take(len(text[:end].rstrip(trim))):
                emit(before)
            if found:
                self.text = text[end + len(found) :]
                return found
            yield
