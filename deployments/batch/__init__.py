"""Answers many requests without a server. `generate` loads on first use, because it imports Ray."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from deployments.batch.stage import generate

__all__ = ["generate"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("deployments.batch.stage"), name)
