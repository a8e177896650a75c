"""The two ways in which the engine says no."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from pydantic import ValidationError

Stage = Literal["model discovery", "library", "weights", "tokenizer", "KV cache", "inference"]


class LoadError(RuntimeError):
    """The engine could not start."""

    def __init__(self, stage: Stage, cause: str) -> None:
        super().__init__(stage, cause)
        self.stage, self.cause = stage, cause

    def __str__(self) -> str:
        return f"loading failed at the {self.stage} stage: {self.cause}"


class RequestError(ValueError):
    """A request that cannot be served. `param` and `code` are those of an OpenAI error object."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message, param, code)
        self.message, self.param, self.code = message, param, code

    def __str__(self) -> str:
        return self.message


@contextmanager
def loading(stage: Stage) -> Iterator[None]:
    """Names the stage in whatever goes wrong inside."""
    try:
        yield
    except LoadError:
        raise
    except Exception as error:
        raise LoadError(stage, str(error) or type(error).__name__) from error


def describe(error: ValidationError) -> str:
    """Pydantic's findings on one line, without its links and with only short values quoted."""
    findings = []
    for finding in error.errors()[:5]:
        where, value = ".".join(map(str, finding["loc"]))[:100], finding["input"]
        text = finding["msg"].removeprefix("Value error, ")
        if finding["type"] == "extra_forbidden":
            text = "not supported"
        elif where and isinstance(value, str | int | float) and len(repr(value)) < 40:
            text += f" (got {value!r})"
        findings.append(f"{where}: {text}" if where else text)
    return "; ".join(findings)
