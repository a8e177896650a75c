"""vLLM's options by name, made from the table."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from deployments.settings.vllm.table import ALIASES, NOT_NEEDED, REFUSED
from deployments.settings.vllm.values import Outcome, Reader, is_on

Arity = Literal["switch", "one", "several"]
_ARITIES: dict[str, Arity] = {"": "switch", "=": "one", "+": "several"}


@dataclass(frozen=True)
class Option:
    arity: Arity
    read: Reader


def _not_needed(reason: str, _: Any) -> Outcome:
    return Outcome(note=f"not needed, since {reason}")


def _refused(remedy: str, arity: Arity, accepted: list[str], value: Any) -> Outcome:
    text = str(value).removesuffix(".0")
    if is_on(value) if arity == "switch" else text not in ("", "None", "{}", "[]", *accepted):
        raise ValueError(f"only {'/'.join(accepted)} is accepted; {remedy}" if accepted else remedy)
    return Outcome(note="not needed, since it asks for what is done anyway")


def _parse(entry: str) -> tuple[str, Arity, list[str]]:
    name, mark, accepted = re.split(r"([=+]|$)", entry, maxsplit=1)
    return name, _ARITIES[mark], accepted.split("|") if accepted else []


def _options() -> Iterator[tuple[str, Option]]:
    for entry, read in ALIASES.items():
        name, arity, _ = _parse(entry)
        yield name, Option(arity, read)
    for reason, entries in NOT_NEEDED.items():
        for name, arity, _ in map(_parse, entries.split()):
            yield name, Option(arity, partial(_not_needed, reason))
    for remedy, entries in REFUSED.items():
        for name, arity, accepted in map(_parse, entries.split()):
            yield name, Option(arity, partial(_refused, remedy, arity, accepted))


OPTIONS = dict(_options())


def opposite(name: str) -> str | None:
    """The switch that this name turns off. vLLM takes no_x for x, and enable_x and disable_x for each other."""
    verb, _, rest = name.partition("_")
    other = {"no": rest, "enable": f"disable_{rest}", "disable": f"enable_{rest}"}.get(verb)
    return other if other in OPTIONS and OPTIONS[other].arity == "switch" else None
