"""Reads a command line that may be written for `vllm serve`, and rewrites it in the command's own flags."""

import json
import re
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

from deployments.settings.serve import KEYS
from deployments.settings.vllm.options import OPTIONS, Arity, opposite
from deployments.settings.vllm.table import SHORT_FLAGS, SPECULATION_KEYS
from deployments.settings.vllm.translation import Translation
from deployments.settings.vllm.values import is_on, json_object
from deployments.settings.yaml_files import read_yaml

OwnFlags = Mapping[str, Literal["switch", "one", "repeated"]]


def rewrite(words: list[str], own: OwnFlags) -> tuple[list[str], list[str]]:
    """Returns the new words, and notes for the user. The line wins over its `--config` file."""
    line, file = _Options(own), _Options(own)
    line.read_words(words)
    if (path := line.values.pop("config", None)) is not None:
        for key, value in read_yaml(path).items():
            file.read_entry(key, value)
    from_line, from_file = (Translation({*own, "model"}, as_flags=True) for _ in range(2))
    from_line.take(line.values)
    from_file.take({name: value for name, value in file.values.items() if name not in line.values}, f"{path}: ")
    notes = from_line.finish() + from_file.finish()
    settings = from_file.settings | from_line.settings
    model = settings.pop("model", None)
    flags = [word for name, value in settings.items() for word in _words(name, value, own)]
    return flags if model is None else [*flags, "--", str(model)], notes


class _Options:
    def __init__(self, own: OwnFlags) -> None:
        self.values: dict[str, Any] = {}
        self._own = own
        self._arities: dict[str, Arity] = dict.fromkeys(["model", "config", *SPECULATION_KEYS], "one")
        self._arities |= {name: "switch" if kind == "switch" else "one" for name, kind in own.items()}
        self._arities |= {name: option.arity for name, option in OPTIONS.items()}

    def read_words(self, words: list[str]) -> None:
        rest, bare, flag = deque(words), [], "MODEL"
        names_model = any(word.partition("=")[0] in ("--model", "--config") for word in words)
        while rest:
            word = rest.popleft()
            if word == "--":
                bare += [(flag, each) for each in rest]
                break
            if _is_flag(word):
                flag, has_value, value = re.sub(r"^-O(?=\w)", "-O=", word).partition("=")
                # Until MODEL has come, a flag takes one value, as it did before it could take several.
                self._read_flag(flag, value if has_value else None, rest, may_take_more=names_model or bool(bare))
            else:
                bare.append((flag, word))
        if stray := bare[0 if "model" in self.values else 1 :]:
            raise ValueError(f"there is a word too many after {stray[0][0]}; name MODEL once, before the flags")
        if bare:
            self.values["model"] = bare[0][1]

    def read_entry(self, key: str, value: Any) -> None:
        head, *path = key.split(".")
        name, is_negated = self._resolve(f"--{head}")
        if name in KEYS and value in (None, []):  # for example, from a secret that failed to load
            raise ValueError(f"{key} is empty; give it a key, or leave it out to serve without one")
        with _naming(key):
            value = not is_on(value) if is_negated else value
        self._set(name, path, value)

    def _read_flag(self, flag: str, value: str | None, rest: deque[str], may_take_more: bool) -> None:
        head, *path = flag.split(".")
        name, is_negated = self._resolve(head)
        arity = self._arities.get(name)
        if arity == "switch":
            with _naming(head):
                is_set = value is None or is_on(value)
            self._set(name, path, is_set != is_negated)
            return
        # Our own flags take the next word whatever it is, since a key may begin with a dash.
        if value is None and rest and (name in self._own or not _is_flag(rest[0])):
            value = rest.popleft()
        if value is None and arity is not None and name != "hf_token":
            raise ValueError(f"{flag} needs a value")
        if name == "config" and (name in self.values or path or not value):
            raise ValueError("--config takes one file, once")
        given: list[Any] = [True if value is None else value]
        while arity != "one" and may_take_more and rest and not _is_flag(rest[0]):
            given.append(rest.popleft())
        if self._own.get(name) == "repeated":
            self.values[name] = [*self.values.get(name, []), *given]
        else:
            self._set(name, path, given if len(given) > 1 else given[0])

    def _resolve(self, flag: str) -> tuple[str, bool]:
        """Returns the option's name, and whether the flag turns it off. As in vLLM, a flag may be cut short."""
        if not flag.startswith("--"):
            return SHORT_FLAGS.get(flag, flag), False
        name = flag[2:].replace("-", "_")
        if name in self._arities:
            return name, False
        positive = name.removeprefix("no_")
        if positive != name and self._arities.get(positive) == "switch":
            return positive, True
        if other := opposite(positive):
            return other, positive == name
        longer = [each for each in OPTIONS if each.startswith(name)]
        return longer[0] if len(longer) == 1 else name, False

    def _set(self, name: str, path: list[str], value: Any) -> None:
        """`--name.a.b value` sets one key of a JSON object."""
        if path and name in self._own:
            raise ValueError(f"--{name.replace('_', '-')} takes its whole value at once, and no dotted keys")
        place, key = self.values, name
        for inner in path:
            with _naming(f"--{name.replace('_', '-')}"):
                place[key] = json_object(place.get(key, {}))
            place, key = place[key], inner.replace("-", "_")
        place[key] = value


@contextmanager
def _naming(flag: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{flag} {error}") from None


def _is_flag(word: str) -> bool:
    return re.match(r"--|-[A-Za-z]", word) is not None


def _words(name: str, value: Any, own: OwnFlags) -> list[str]:
    flag = name.replace("_", "-")
    with _naming(f"--{flag}"):
        if own[name] == "switch":
            return [f"--{flag}" if is_on(value) else f"--no-{flag}"]
        if isinstance(value, list) and own[name] != "repeated":
            raise ValueError("takes one value")
    if value == []:
        return [f"--{flag}=[]"]
    items = value if isinstance(value, list) else [value]
    return [f"--{flag}={each if isinstance(each, str) else json.dumps(each)}" for each in items]
