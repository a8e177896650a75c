"""The markup around a call, in a form that gives its grammar, the regex that reads it, and an example of it."""

import re
from dataclasses import dataclass
from itertools import product
from typing import TypeAlias

from engine_worker.text.marks import Marks


@dataclass(frozen=True)
class Chars:
    regex: str  # must mean the same to Python and to llguidance
    example: str


@dataclass(frozen=True)
class Either:
    options: tuple["Pattern", ...]  # the first is the usual one


# A string stands for itself, and a tuple for its parts in order.
Pattern: TypeAlias = str | Chars | Either | tuple["Pattern", ...]


def either(*options: Pattern) -> Either:
    return Either(options)


def maybe(*parts: Pattern) -> Either:
    return either("", parts)


NAME = Chars("", "name")  # stands for the tool's name, until `with_name` fills it in
BOUNDED_SPACE = r"[ \n\t]{1,40}"  # so that a model cannot generate whitespace for ever
# These three allow the same, and differ in their examples.
SPACE = maybe(Chars(BOUNDED_SPACE, " "))
BLANK = either(Chars(BOUNDED_SPACE, " "), "")
NEWLINE = either(Chars(BOUNDED_SPACE, "\n"), "")


def with_name(head: tuple[Pattern, ...], name: Pattern) -> Pattern:
    return tuple(name if part == NAME else part for part in head)


def regex(pattern: Pattern, marks: Marks) -> str:
    if isinstance(pattern, str):
        return re.escape(marks.apply(pattern))
    if isinstance(pattern, Chars):
        return pattern.regex
    if isinstance(pattern, Either):
        options = [regex(option, marks) for option in pattern.options]
        return f"(?:{'|'.join(filter(None, options))}){'' if all(options) else '?'}"
    return "".join(regex(part, marks) for part in pattern)


def example(pattern: Pattern) -> str:
    if isinstance(pattern, str):
        return pattern
    if isinstance(pattern, Chars):
        return pattern.example
    if isinstance(pattern, Either):
        return example(pattern.options[0])
    return "".join(example(part) for part in pattern)


def spellings(pattern: Pattern) -> set[str]:
    """Every example, without whitespace."""
    if isinstance(pattern, Either):
        return {text for option in pattern.options for text in spellings(option)}
    if isinstance(pattern, tuple):
        return {"".join(texts) for texts in product(*(spellings(part) for part in pattern))}
    return {"".join(example(pattern).split())}
