"""Results are JSON lines. Each process appends its own as it gets them, so a crash loses none."""

import json
import os
import re
import socket
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gpu_kit.contents import ROOT

FILE_VARIABLE, STAGE_VARIABLE = "GPU_KIT_RESULTS", "GPU_KIT_STAGE"
MOST_CHARACTERS = 12000

Result = dict[str, Any]


class Unavailable(Exception):
    """This machine lacks something that a stage needs."""


def append(path: Path, result: Result) -> None:
    with path.open("a") as file:
        file.write(json.dumps(result) + "\n")


def read(path: Path) -> list[Result]:
    """A killed process may have left half a line."""
    results = []
    for line in path.read_text().splitlines():
        try:
            results.append(json.loads(line))
        except ValueError:
            continue
    return results


def record(kind: str, **fields: Any) -> None:
    """Adds a result of the stage that this process runs."""
    append(Path(os.environ[FILE_VARIABLE]), {"stage": os.environ[STAGE_VARIABLE], "kind": kind, **fields})


@contextmanager
def attempt(name: str) -> Iterator[None]:
    """Records an error, and lets the stage go on."""
    try:
        yield
    except Unavailable:
        raise
    except Exception as error:
        record("failure", name=name, error=shareable(repr(error)), traceback=shareable(traceback.format_exc()))


@contextmanager
def check(name: str) -> Iterator[None]:
    """An attempt whose success is recorded too."""
    with attempt(name):
        yield
        record("passed", name=name)


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise AssertionError(otherwise)


def shareable(text: str) -> str:
    """Without this machine's name and folders, and cut in the middle if it is long."""
    for folder in (ROOT, sys.prefix, Path.cwd(), os.environ.get("HOME", "")):
        if len(str(folder)) > 1:
            text = re.sub(rf"(?<![\w./-]){re.escape(str(folder))}(?![\w.-])", "...", text)
    text = re.sub(r"(?<![\w./-])(/[\w.+@-]+)+(?=/)", "...", text)
    for name in filter(None, (socket.gethostname(), socket.gethostname().partition(".")[0])):
        text = re.sub(rf"\b{re.escape(name)}\b", "HOST", text)
    half = MOST_CHARACTERS // 2
    return text if len(text) <= MOST_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"
