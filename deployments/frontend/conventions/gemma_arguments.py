"""Gemma 4's arguments: like JSON, but with bare keys, and with strings between quote tokens and without escapes."""

import re
from dataclasses import dataclass
from typing import Any

from deployments.frontend.conventions.arguments import CallInProgress, copy_json_string, quote_raw_string, to_json
from deployments.frontend.conventions.lark import Lark, any_of, literal
from deployments.frontend.conventions.patterns import SPACE, Pattern
from deployments.frontend.conventions.schemas import OBJECT_KEYWORDS, Member, ToolSchema, choices, keywords, members
from deployments.frontend.request import Json
from engine_worker.text.marks import ANY_MARK
from engine_worker.text.text_buffer import Reading

WORD = r'[^ \n\t\r,:{}\[\]"<]+'  # a bare key, a number or a constant
NUMBER = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/"
# Past these, a tool's schema is written as JSON. Each member is a level of recursion for llguidance.
MAX_DEPTH = 12
MAX_MEMBERS = 300
# Punctuation, or a word and the character after it.
_NEXT = re.compile(rf"(?!{ANY_MARK})(?:([,:{{}}\[\]])|({WORD})[ \n\t]*(?=([,:}}\]])))")


@dataclass(frozen=True)
class GemmaArguments:
    quote: str

    def grammar(self, lark: Lark, schema: ToolSchema) -> str:
        return _Grammar(self, lark, schema).value(schema.root, depth=0)

    def read(self, call: CallInProgress) -> Reading[None]:
        buffer, quote = call.buffer, call.marks.apply(self.quote)
        depth = 0
        while True:
            yield from buffer.skip_space()
            if (opening := (yield from buffer.read_any([quote, '"']))) == quote:
                yield from quote_raw_string(call, [quote])
            elif opening:
                yield from copy_json_string(call)
            else:
                punctuation, word, following = (yield from buffer.read_match(_NEXT)).groups()
                call.emit(punctuation or (to_json(word) if following == ":" else word.replace("None", "null")))
                depth += (punctuation == "{") - (punctuation == "}")
                if depth == 0:
                    return

    def write(self, arguments: Any) -> str:
        if isinstance(arguments, dict):
            return "{" + ",".join(f"{self.key(key)}:{self.write(value)}" for key, value in arguments.items()) + "}"
        if isinstance(arguments, list):
            return f"[{','.join(map(self.write, arguments))}]"
        is_raw = isinstance(arguments, str) and self.quote not in arguments
        return f"{self.quote}{arguments}{self.quote}" if is_raw else to_json(arguments)

    def key(self, key: str) -> str:
        return key if re.fullmatch(WORD, key) else self.write(key)


class _Grammar:
    """What this cannot say in Gemma's way, such as a string's pattern, it has the model write as JSON."""

    def __init__(self, form: GemmaArguments, lark: Lark, schema: ToolSchema) -> None:
        self._form, self._lark, self._schema = form, lark, schema
        self._known: dict[int, tuple[Any, str]] = {}  # holds each schema, so that its id is not used again
        self._members = 0
        self._string = lark.rule(f"{lark.pattern(form.quote)} {lark.until(form.quote)}")
        self._comma, self._colon = self._symbol(","), self._symbol(":")
        member = lark.rule(f"({lark.terminal(f'/{WORD}/')} | {self._string}) {self._colon} gemma_value")
        self._any_object = self._sequence("{", member, "}")
        constants = [NUMBER, '"true"', '"false"', '"null"', '"None"']
        any_array = self._sequence("[", "gemma_value", "]")
        lark.recursive_rule("gemma_value", any_of([self._string, self._any_object, any_array, *constants]))

    def value(self, schema: Any, depth: int) -> str:
        if id(schema) not in self._known:
            branches = self._schema.branches(schema) if depth < MAX_DEPTH else []
            options = [self._branch(branch, depth + 1) or self._json(branch) for branch in branches]
            self._known[id(schema)] = schema, self._lark.rule(any_of(options)) if options else self._json(schema)
        return self._known[id(schema)][1]

    def _branch(self, branch: Json, depth: int) -> str | None:
        given, kind = keywords(branch), branch.get("type")
        if not given:
            return "gemma_value"
        if (listed := choices(branch)) and self._form.quote not in str(listed):
            return self._choice(listed)
        if kind == "string" and given == {"type"}:
            return self._string
        if kind == "array" and given <= {"type", "items"} and isinstance(items := branch.get("items", {}), dict):
            return self._sequence("[", self.value(items, depth), "]")
        if kind == "object" and given <= OBJECT_KEYWORDS:
            listed, other = members(branch), branch.get("additionalProperties")
            if not listed and other in (None, True):
                return self._any_object
            if other in (None, False) and self._members + len(listed) <= MAX_MEMBERS:
                self._members += len(listed)
                return self._object(listed, depth)
        return None

    def _choice(self, values: list[Any]) -> str:
        """A long list of strings is cheap only as one lexeme."""
        lark, quote = self._lark, self._lark.pattern(self._form.quote)
        strings = [literal(value) for value in values if value and isinstance(value, str)]
        others = [lark.pattern(self._form.write(value)) for value in values if not (value and isinstance(value, str))]
        return any_of(others + ([f"{quote} {lark.terminal(any_of(strings))} {quote}"] if strings else []))

    def _object(self, listed: list[Member], depth: int) -> str:
        """Gemma's template sorts the properties, so the model writes them in that order."""
        lark = self._lark
        first = rest = lark.pattern((SPACE, "}"))  # what may follow the brace, and what may follow a member
        for key, schema, is_required in sorted(listed, key=lambda member: member.key.lower(), reverse=True):
            if is_required or schema is not False:
                member = f"{lark.pattern(self._form.key(key))} {self._colon} {self.value(schema, depth)} {rest}"
                first = lark.rule(member if is_required else f"{member} | {first}")
                rest = lark.rule(f"{self._comma} {member}" if is_required else f"{self._comma} {member} | {rest}")
        return f'"{{" {first}'

    def _sequence(self, opening: Pattern, item: str, closing: Pattern) -> str:
        start, end = self._lark.pattern((opening, SPACE)), self._lark.pattern((SPACE, closing))
        return self._lark.rule(f"{start} ({item} ({self._comma} {item})*)? {end}")

    def _symbol(self, text: str) -> str:
        return self._lark.pattern((text, SPACE))

    def _json(self, schema: Any) -> str:
        return self._lark.json(self._schema.standalone(schema), lenient=not self._schema.is_strict)
