"""Parses and validates the JSON of request bodies."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, ClassVar, Self

import numpy as np
import pydantic_core
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import InitErrorDetails

from deployments.frontend.request import MAX_IMAGES
from deployments.frontend.workers import SMALL, Load
from deployments.protocols import ignored_fields
from engine_worker.errors import RequestError, describe

_URL_KEY = re.compile(rb'["_]url"\s*:\s*\Z')
_BASE64_IMAGE = re.compile(rb'"data"\s{0,99}:\s{0,99}"(?=iVBOR|\\?/9j|R0lGOD|UklGR)')  # PNG, JPEG, GIF or WebP
# An escaped backslash, a pair of escaped surrogates, or in the group half of such a pair.
_ESCAPE = re.compile(r"\\(?:\\|u[dD][89abAB]..\\u[dD][c-fC-F]..|(u[dD][89a-fA-F][0-9a-fA-F]{2}))")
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
        return from_json(body.decode("utf-8-sig"))
    except ValueError as error:
        raise RequestError(f"The request body is not valid JSON in UTF-8: {error}") from None


def from_json(text: str) -> Any:
    """Half an emoji, which JavaScript leaves when it cuts a string, becomes U+FFFD."""
    whole = _ESCAPE.sub(lambda escape: r"\ufffd" if escape[1] else escape[0], text)
    return pydantic_core.from_json(whole, allow_inf_nan=False)


def data_url_bytes(body: bytes | bytearray) -> int:
    """How much of a body is images: data URLs, or Anthropic's bare base64. They cost little to parse."""
    size = end = 0
    for _ in range(16 * MAX_IMAGES):
        if (start := body.find(b'"data', end)) < 0:
            break
        bare = _BASE64_IMAGE.match(body, start)
        if (end := body.find(b'"', bare.end() if bare else start + 1)) < 0:
            break
        # Only URL keys count: under another, such as `arguments`, the string may itself be parsed as JSON.
        if bare or (body.startswith(b'"data:', start) and _URL_KEY.search(body, max(0, start - 100), start)):
            size += end - start
    return size


def string_shorthand(expand: Callable[[str], Any], input_type: Any) -> BeforeValidator:
    """Lets clients send a string in place of a field's full form. `input_type` is what OpenAPI shows."""
    return BeforeValidator(lambda v: expand(v) if isinstance(v, str) else v, json_schema_input_type=input_type)


class Body(BaseModel):
    """`null` means unset. A field that is neither known nor listed below has no effect, and is reported."""

    model_config = ConfigDict(extra="allow")

    # Fields that clients routinely send, and that do not affect the output.
    ignored: ClassVar[set[str]] = set()
    # Features that are not supported, with the values that leave them off. Any other value is refused.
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
        ignored_fields.report(_unknown_fields(parsed, ""))
        return parsed

    @model_validator(mode="before")
    @classmethod
    def _drop_unset_and_ignored(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("expected a JSON object")
        known = _field_names(cls)
        kept, unknown = {}, 0
        for name, value in given.items():
            if value is None or name in cls.ignored:
                continue
            if name in known:
                kept[name] = value
            elif name in cls.neutral:
                if value not in cls.neutral[name]:
                    fault: InitErrorDetails = {"type": "extra_forbidden", "loc": (name,), "input": value}
                    raise ValidationError.from_exception_data(cls.__name__, [fault])
            elif (unknown := unknown + 1) <= ignored_fields.MAX_NAMES:
                kept[name] = None  # only its name is needed
        return kept


@cache
def _field_names(body_type: type[Body]) -> set[str]:
    return {field.alias or name for name, field in body_type.model_fields.items()}


def _unknown_fields(value: object, path: str) -> Iterator[str]:
    """Their paths, such as `messages[].id`."""
    if isinstance(value, Body):
        prefix = path and f"{path}."
        yield from (prefix + name for name in value.model_extra or ())
        for name in filter(value.model_fields_set.__contains__, vars(value)):
            yield from _unknown_fields(vars(value)[name], prefix + name)
    elif isinstance(value, list) and value and isinstance(value[0], Body):
        for item in value:
            yield from _unknown_fields(item, f"{path}[]")
