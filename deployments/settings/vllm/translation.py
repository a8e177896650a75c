"""Turns a mix of vLLM's options and our settings into settings, with notes on what was not needed."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from difflib import get_close_matches
from typing import Any

from deployments.settings.vllm.options import OPTIONS, opposite
from deployments.settings.vllm.table import SPECULATION_KEYS
from deployments.settings.vllm.values import Outcome, is_on, json_object

_FLAG = re.compile(r"(?<= )--([a-z-]+)")


class Translation:
    """Collects every refusal, so that the user can mend them all at once. It repeats no value, since one may be a key.

    `own` has the names that need no translation. A `label` says where the user wrote something.
    """

    def __init__(self, own: Collection[str], as_flags: bool = False) -> None:
        self.settings: dict[str, Any] = {}
        self._own = own
        self._as_flags = as_flags
        self.labels: dict[str, str] = {}  # where each setting came from
        self._notes: dict[str, list[str]] = defaultdict(list)
        self._refusals: dict[str, list[str]] = defaultdict(list)

    def for_another_model(self) -> "Translation":
        """Has settings of its own, and adds its notes and refusals to this one's."""
        other = copy(self)
        other.settings, other.labels = {}, {}
        return other

    def take(self, options: Mapping[str, Any], where: str = "") -> None:
        options = {name: value for name, value in options.items() if value is not None}
        with self.refusing(where + self._spell("speculative_config")):
            _gather_speculation(options)
        for name, value in options.items():
            label = where + self._spell(name, is_off=value is False)
            with self.refusing(label):
                self.apply(label, self._read(name, value))

    def apply(self, label: str, outcome: Outcome) -> None:
        if outcome.note:
            self._notes[outcome.note].append(label)
        for name, value in outcome.settings.items():
            if value is None:
                continue
            earlier = self.labels.setdefault(name, label)
            if str(self.settings.setdefault(name, value)).lower() != str(value).lower():
                self._refusals[f"both set {self._spell(name)}, to different values; keep one"] += [earlier, label]

    @contextmanager
    def refusing(self, label: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            self._refusals[str(error)].append(label)

    def finish(self) -> list[str]:
        """Returns the notes, one line for each reason. Raises `ValueError` if anything was refused."""
        if self._refusals:
            lines = self._lines(self._refusals)
            raise ValueError(lines[0] if len(lines) == 1 else "\n  ".join(["several options are refused", *lines]))
        return self._lines(self._notes)

    def _read(self, name: str, value: Any) -> Outcome:
        if name in OPTIONS:
            return OPTIONS[name].read(value)
        if name in self._own:
            return Outcome({name: value})
        if other := opposite(name):
            return OPTIONS[other].read(not is_on(value))
        close = get_close_matches(name, [*self._own, *OPTIONS], n=1, cutoff=0.8)
        hint = f"; did you mean {self._spell(close[0])}?" if close else ""
        raise ValueError(f"{'no such flag' if self._as_flags else 'not supported'}{hint}")

    def _lines(self, labels_by_text: dict[str, list[str]]) -> list[str]:
        """The table names settings as flags."""

        def respell(flag: re.Match[str]) -> str:
            return self._spell(flag[1].replace("-", "_"))

        return [f"{', '.join(labels)}: {_FLAG.sub(respell, text)}" for text, labels in labels_by_text.items()]

    def _spell(self, name: str, is_off: bool = False) -> str:
        if name.startswith("-") or not self._as_flags:
            return name
        if is_off and name.startswith("enable_"):
            name = name.replace("enable", "disable", 1)
        elif is_off:
            name = f"no_{name}"
        return "--" + name.replace("_", "-")


def _gather_speculation(options: dict[str, Any]) -> None:
    if parts := {key: options.pop(name) for name, key in SPECULATION_KEYS.items() if name in options}:
        options["speculative_config"] = json_object(options.get("speculative_config", {})) | parts
