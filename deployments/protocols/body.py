"""Parses and validates the JSON of request bodies."""

import re
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
import pydantic_core
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from deployments.frontend.request import MAX_IMAGES
from deployments.frontend.workers import SMALL, Load
from engine_worker.errors import RequestError, describe

_URL_KEY = re.compile(rb'["_]url"\s*:\s*\Z')
MAX_CONTAINERS = 100_000  # the parser holds the GIL, and each of these costs it as much as a kilobyte of text
CONTAINER_COST = 256  # in bytes of text, once it has been validated and rendered


def body_load(tenant: str, body: bytes) -> Load:
    """Quick enough for the event loop. It counts the brackets inside strings too."""
    if len(body) > SMALL:
        return Load(tenant, len(body))
    return Load(tenant, len(body) + CONTAINER_COST * _brackets(body))


def _brackets(body: bytes) -> int:
    return body.count(b"[") + body.count(b"{")


class Containers:
    """Counts the objects and arrays of JSON texts before they are parsed."""

    def __init__(self) -> None:
        self._count = 0

    def add(self, text: bytes) -> None:
        signs = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
        is_in_string = np.logical_xor.accumulate(signs == ord('"'))
        self._count += int(np.count_nonzero(((signs == ord("[")) | (signs == ord("{"))) & ~is_in_string))
        self.check()

    def check(self) -> None:
        if self._count > MAX_CONTAINERS:
            raise RequestError(f"A request's JSON may have up to {MAX_CONTAINERS} objects and arrays.")


def read_json(body: bytes) -> Any:
    if _brackets(body) > MAX_CONTAINERS:
        Containers().add(body)
    try:
        return pydantic_core.from_json(body.decode("utf-8-sig"), allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"The request body is not valid JSON in UTF-8: {error}") from None


def data_url_bytes(body: bytes | bytearray) -> int:
    """How much of a body is data URLs. Unlike other JSON, they cost little to parse."""
    size = end = 0
    for _ in range(2 * MAX_IMAGES):
        if (start := body.find(b'"data:', end)) < 0 or (end := body.find(b'"', start + 1)) < 0:
            break
        # Only URL keys count: under another, such as `arguments`, the string may itself be parsed as JSON.
        size += end - start if _URL_KEY.search(body, max(0, start - 100), start) else 0
    return size


def string_shorthand(expand: Callable[[str], Any], input_type: Any) -> BeforeValidator:
    """Lets clients send a string in place of a field's full form. `input_type` is what OpenAPI shows."""
    return BeforeValidator(lambda v: expand(v) if isinstance(v, str) else v, json_schema_input_type=input_type)


class Body(BaseModel):
    """`null` means unset, and a field that is neither known nor listed below is refused."""

    model_config = ConfigDict(extra="forbid")

    # Fields that clients routinely send, and that do not affect the output.
    ignored: ClassVar[set[str]] = set()
    # Features that are not supported, with the values that leave them off.
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @classmethod
    def parse(cls, body: bytes) -> Self:
        return cls.from_fields(read_json(body))

    @classmethod
    def from_fields(cls, fields: Any) -> Self:
        in_strings = Containers()  # of the fields that hold JSON as text
        try:
            parsed = cls.model_validate(fields, context=in_strings)
        except ValidationError as error:
            location = error.errors()[0]["loc"]
            raise RequestError(describe(error), str(location[0])[:100] if location else None) from None
        in_strings.check()  # a field that may also be plain text has swallowed the error
        return parsed

    @model_validator(mode="before")
    @classmethod
    def _drop_unset_and_ignored(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("expected a JSON object")
        kept = {}
        max_fields = len(cls.model_fields)
        for name, value in given.items():
            if value is not None and name not in cls.ignored and value not in cls.neutral.get(name, ()):
                kept[name] = value
            if len(kept) > max_fields:
                break  # at least one is unknown, which is enough for the error
        return kept
