"""Constraints on an answer that are not JSON schemas: a list of choices, a regex or a grammar."""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from llguidance import gbnf_to_lark, regex_to_lark

from deployments.frontend.conventions.lark import Lark, any_of, literal
from deployments.frontend.conventions.regexes import portable_regex
from deployments.frontend.grammar_check import SLOW
from deployments.frontend.helpers import HelperCrashError, HelperTimeoutError, in_helper
from engine_worker.errors import RequestError

PARAM = "structured_outputs"
MAX_GBNF_RULES = 1000  # converting them takes time in the square of their number
# llguidance's own test misses `?start`, and holds the GIL for a time in the square of a run of blank lines.
_LARK_START = re.compile(r"^[ \t]*(?:%llguidance\b|\??start[ \t]*:(?!:=))", re.M)


@dataclass(frozen=True)
class Choices:
    texts: tuple[str, ...]

    def expression(self, lark: Lark) -> str:
        return lark.terminal(any_of([*map(literal, self.texts)]))


@dataclass(frozen=True)
class Regex:
    pattern: str

    def expression(self, lark: Lark) -> str:
        try:
            return lark.terminal(f"/{regex_to_lark(portable_regex(self.pattern), 'dw')}/")
        except ValueError as error:
            raise RequestError(f"This regex cannot be enforced: {error}", PARAM) from None


@dataclass(frozen=True)
class UserGrammar:
    text: str  # GBNF, or llguidance's form of Lark

    def expression(self, lark: Lark) -> str:
        return lark.rule(f"%lark {{\n{self._rules}\n}}")

    @cached_property
    def _rules(self) -> str:
        text = self.text.removeprefix("\ufeff")
        if _LARK_START.search(text):
            return text
        try:
            return in_helper(SLOW, _from_gbnf, text)  # the converter cannot be interrupted
        except (HelperTimeoutError, HelperCrashError):
            raise RequestError(f"This grammar cannot be read within {SLOW.cpu_s:g} s.", PARAM) from None


TextConstraint = Choices | Regex | UserGrammar


def _from_gbnf(text: str) -> str:
    if text.count("::=") > MAX_GBNF_RULES:
        raise RequestError(f"A grammar may have up to {MAX_GBNF_RULES} rules.", PARAM)
    try:
        rules = gbnf_to_lark.GrammarParser().parse(_with_whole_rules(text))
        gbnf_to_lark.resolve(rules)
        start, lines = rules["start"], []
        # The lexer never backs up between terminals, so a grammar is exact only as a single one.
        if start.alternatives.is_terminal():
            start.name = "WHOLE__ANSWER"
            lines.append(f"start: {start.name}")
        return "\n".join([*lines, *map(str, rules.values())])
    except Exception as error:  # the converter raises nothing more specific
        cause = str(error)[:300]
        raise RequestError(f"This is neither GBNF with a `root` nor Lark with a `start`: {cause}", PARAM) from None


def _with_whole_rules(text: str) -> str:
    """vLLM lets a line begin with `|`, and the converter does not. Nothing is joined to what may be a comment."""
    lines = text.split("\n")
    ends = [" " if after.lstrip().startswith("|") and "#" not in line else "\n" for line, after in pairwise(lines)]
    return "".join(line.removesuffix("\r") + end for line, end in zip(lines, [*ends, ""], strict=True))
