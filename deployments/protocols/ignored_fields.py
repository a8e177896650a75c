"""Tells the client and the operator about a request's unknown fields, so that a misspelt one is not lost silently."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from urllib.parse import quote

logger = logging.getLogger(__name__)

MAX_NAMES = 16  # of one request
MAX_NAME_CHARACTERS = 100
MAX_LOGGED_NAMES = 1024  # of all requests, so that no client can fill the log

_collected: ContextVar[list[str] | None] = ContextVar("ignored_fields", default=None)
_logged: set[str] = set()


@contextmanager
def collecting() -> Iterator[list[str]]:
    """Gives a list, which receives the unknown fields of the bodies that are parsed inside."""
    names: list[str] = []
    outer = _collected.set(names)
    try:
        yield names
    finally:
        _collected.reset(outer)


def report(paths: Iterable[str]) -> None:
    names = list(dict.fromkeys(path[:MAX_NAME_CHARACTERS] for path in paths))[:MAX_NAMES]
    if (collected := _collected.get()) is not None:
        collected += names
    if (new := [name for name in names if name not in _logged]) and len(_logged) < MAX_LOGGED_NAMES:
        _logged.update(new)
        logger.warning("Ignoring unknown request fields, which will not be logged again: %s", header_value(new))


def header_value(names: Iterable[str]) -> str:
    """The names are a client's text, so they are percent-encoded."""
    return ", ".join(quote(name, safe="[]$")[:MAX_NAME_CHARACTERS] for name in names)
