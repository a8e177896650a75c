"""The errors that the engine raises."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

from pydantic import ValidationError

LoadStage = Literal["model discovery", "library", "weights", "tokenizer", "KV cache", "inference"]

# The load stages in order, each with the remedy to suggest when an error has none of its own.
REMEDIES: dict[LoadStage, str] = {
    "model discovery": "correct that file or setting; a model is a folder or Hub repository with a config.json or "
    "an mlc-chat-config.json",
    "library": "check the device setting, that g++ or clang works, and that cache_dir can be written",
    "weights": "copy or download the whole model again; it needs safetensors or MLC-LLM weights that fit its config, "
    "and cache_dir needs room for them",
    "tokenizer": "restore tokenizer.json, tokenizer_config.json and the chat template from the original model",
    "KV cache": "change the limits that are named, or leave them unset; more free memory allows more",
    "inference": "check the weights for NaNs and infinities, and try q0f32 in case a smaller float type overflows",
}

# If this is set, `loading` adds to it the seconds that each stage takes.
stage_seconds: ContextVar[dict[LoadStage, float] | None] = ContextVar("stage_seconds", default=None)


class FixableError(ValueError):
    """An error whose remedy is known."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy

    def __str__(self) -> str:
        return f"{self.cause}; {self.remedy}"


class NoCompilerError(FixableError):
    pass


class LoadError(RuntimeError):
    """The engine could not start."""

    def __init__(self, stage: LoadStage, cause: str, remedy: str | None = None) -> None:
        super().__init__(stage, cause, remedy)
        self.stage = stage
        self.cause = cause
        self.remedy = remedy or REMEDIES[stage]
        self._text = f"{cause}; {remedy}" if remedy else cause

    def __str__(self) -> str:
        return f"loading failed at the {self.stage} stage: {self._text}"


class RequestError(ValueError):
    """A request that cannot be served. `param` and `code` are those of an OpenAI error object."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message, param, code)
        self.message = message
        self.param = param
        self.code = code

    def __str__(self) -> str:
        return self.message


class PreparationError(RuntimeError):
    """Preparing one request failed. The engine is healthy, and any other engine would fail on it too."""


class StepError(RuntimeError):
    """A step failed inside another call, so the shards are out of sync."""


@contextmanager
def loading(stage: LoadStage) -> Iterator[None]:
    """Turns any error raised inside into a `LoadError` for this stage, and times the stage."""
    seconds = stage_seconds.get()
    began = time.monotonic()
    outer = stage_seconds.set(None)  # a stage within this one is not counted twice
    try:
        yield
    except LoadError:
        raise
    except FixableError as error:
        raise LoadError(stage, error.cause, error.remedy) from error
    except Exception as error:
        raise LoadError(stage, str(error) or type(error).__name__) from error
    finally:
        stage_seconds.reset(outer)
        if seconds is not None:
            seconds[stage] = seconds.get(stage, 0) + time.monotonic() - began


def describe(error: ValidationError, quotes_values: bool = True) -> str:
    """Pydantic's errors on one line, without its links and with only short values quoted."""
    findings = []
    # A default that is derived from a faulty field is no fault of its own.
    for finding in [each for each in error.errors() if each["type"] != "default_factory_not_called"][:5]:
        where = ".".join(map(str, finding["loc"]))[:100]
        value = finding["input"]
        text = finding["msg"].removeprefix("Value error, ")
        if finding["type"] == "extra_forbidden":
            text = "not supported"
        elif quotes_values and where and isinstance(value, str | int | float) and len(repr(value)) < 40:
            text += f" (got {value!r})"
        findings.append(f"{where}: {text}" if where else text)
    return "; ".join(findings)
