"""Reads a file of JSON lines, however it was saved."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Line:
    number: int  # as an editor counts
    content: bytes  # without its end. Of a line that is too long, it is only the beginning, and is over the limit.
    is_ended: bool


def read_lines(path: Path, limit: int | None = None) -> Iterator[Line]:
    """Skips blank lines. Invalid UTF-8 is passed on as it is, so that it fails only its own line."""
    size = -1 if limit is None else limit + 1
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        for number, text in enumerate(iter(lambda: file.readline(size), ""), 1):
            rest = text
            while len(rest) == size and not rest.endswith("\n"):
                rest = file.readline(size)
            if rest is text:
                text = text.strip("\ufeff \t\n")  # files that were joined have a byte-order mark each
            if text:
                yield Line(number, text.encode(errors="surrogateescape"), rest.endswith("\n"))
