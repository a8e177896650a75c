"""Builds a grammar in llguidance's form of Lark.

Its lexer takes the longest match and never backs up. So free text must be one lexeme with the marker that ends it,
unless that marker is a special token.
"""

import json
import re

from deployments.frontend.conventions.patterns import BOUNDED_SPACE, Chars, Either, Pattern, regex
from deployments.frontend.request import Json
from engine_worker.errors import RequestError
from engine_worker.text.marks import ANY_MARK, Marks

ANY_TEXT = "/(?s:.*)/"
ANY_SPACE = r"/[ \n\t\r]*/"
MAX_GRAMMAR_CHARACTERS = 4_000_000


class Lark:
    """Each method returns an expression, and adds the rules that it needs."""

    def __init__(self, marks: Marks) -> None:
        self._marks = marks
        self._names: dict[tuple[str, str, str], str] = {}
        self._recursive: dict[str, str] = {}
        self._size = 0

    def text(self, start: str) -> str:
        rules = (f"{name}{options}: {body}" for (_, options, body), name in self._names.items())
        return "\n".join([f"start: {start}", *rules, *(f"{name}: {body}" for name, body in self._recursive.items())])

    def rule(self, body: str, options: str = "") -> str:
        return self._define("rule", options, body)

    def recursive_rule(self, name: str, body: str) -> None:
        """For a rule whose name is needed before its body is known."""
        self._recursive[name] = body

    def terminal(self, body: str) -> str:
        return self._define("TERMINAL", "", body)

    def json(self, schema: Json, lenient: bool) -> str:
        """Overwrites the schema's own `x-guidance` options, which could turn enforcement off."""
        options = {"whitespace_pattern": BOUNDED_SPACE, "lenient": lenient, "json_allow_general_unicode_escapes": True}
        return self.rule("%json " + json.dumps(schema | {"x-guidance": options}))

    def pattern(self, pattern: Pattern) -> str:
        if isinstance(pattern, str):
            parts = self._marks.split(pattern)
            return " ".join(f"<[{part}]>" if isinstance(part, int) else literal(part) for part in parts)
        if isinstance(pattern, Chars):
            return self.terminal(f"/{pattern.regex}/")
        if isinstance(pattern, Either):
            options = [self.pattern(option) for option in pattern.options]
            return any_of([*filter(None, options)]) + ("" if all(options) else "?")
        return " ".join(filter(None, (self.pattern(part) for part in pattern)))

    def lexeme(self, pattern: Pattern) -> str | None:
        """The pattern as a single regex. None if it has a special token."""
        text = regex(pattern, self._marks)
        return None if re.search(ANY_MARK, text) else "/" + text.replace("/", r"\/").replace("\\\n", r"\n") + "/"

    def until(self, marker: Pattern, text: str = ANY_TEXT) -> str:
        """Free text, and the marker that ends it."""
        if lexeme := self.lexeme(marker):
            return self.rule(f"{text} {lexeme}", "[lazy]")
        return self.rule(f"{text} {self.pattern(marker)}")

    def _define(self, kind: str, options: str, body: str) -> str:
        if (key := (kind, options, body)) not in self._names:
            self._size += len(body)
            if self._size > MAX_GRAMMAR_CHARACTERS:
                raise RequestError("These schemas are too large to enforce in this model's form of calls.", "tools")
        return self._names.setdefault(key, f"{kind}_{len(self._names)}")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def any_of(options: list[str]) -> str:
    return f"({' | '.join(options)})"
