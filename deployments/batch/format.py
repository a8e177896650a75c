"""The lines of OpenAI's batch files.

A result's `id` holds digests of its model and its request, so the output alone shows which batch it belongs to.
"""

import re
import uuid
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import xxhash

from deployments.batch.lines import Line
from deployments.protocols.body import read_json
from engine_worker.errors import RequestError

RESULT_START = b'{"id":"batch_req_'
_RESULT_ID = re.compile(r"batch_req_([0-9a-f]{16})_([0-9a-f]{16})")
_SHAPE = 'a line is like {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": {...}}'


class Answer(NamedTuple):
    """What the server would reply."""

    status: int
    body: bytes


@dataclass(frozen=True)
class BatchRequest:
    number: int  # of its line
    custom_id: str | None  # as JSON
    url: str = ""
    body: bytes = b""
    fault: str | None = None  # why the line is not a request

    @property
    def digest(self) -> str:
        named = [self.number] if self.fault else [self.custom_id, self.url]  # a request may move to another line
        return xxhash.xxh3_64_hexdigest(msgspec.json.encode(named) + self.body)


@dataclass(frozen=True)
class BatchResult:
    model_digest: str
    request_digest: str
    custom_id: str  # as JSON
    has_failed: bool


class _ResultFields(msgspec.Struct):
    id: str
    custom_id: str | int | None
    response: msgspec.Raw
    error: dict[str, Any] | None


def parse_request(line: Line, limit: int) -> BatchRequest:
    custom_id = None
    try:
        if len(line.content) > limit:
            raise RequestError(f"It is longer than the limit of {limit} bytes.")
        if not isinstance(fields := read_json(line.content), dict):
            raise RequestError(f"It is not a JSON object; {_SHAPE}.")
        custom_id = _json_text(_field(fields, "custom_id", "a string", str, int))
        if (method := fields.get("method")) is not None and str(method).upper() != "POST":
            raise RequestError("Its method must be POST.")
        url, body = _field(fields, "url", "a string", str), _field(fields, "body", "an object", dict)
        return BatchRequest(line.number, custom_id, url, msgspec.json.encode(body))
    except RequestError as error:  # the parser has seen only this line, and calls it the first
        return BatchRequest(line.number, custom_id, fault=error.message.replace("at line 1 column", "at column"))


def parse_result(content: bytes) -> BatchResult | None:
    """Returns None for anything that `result_line` has not written."""
    try:
        fields = msgspec.json.decode(content, type=_ResultFields)
    except (ValueError, RecursionError):
        return None
    digests = _RESULT_ID.fullmatch(fields.id)
    return digests and BatchResult(digests[1], digests[2], _json_text(fields.custom_id), fields.error is not None)


def failure_of(request: BatchRequest, answer: Answer | None) -> dict[str, Any] | None:
    """OpenAI's `BatchError`. A line that is not a request has no answer."""
    if answer and answer.status == 200:
        return None
    error = msgspec.json.decode(answer.body)["error"] if answer else {"code": "invalid_line", "message": request.fault}
    return {
        "code": error["code"] or error["type"],
        "message": f"Line {request.number}: {error['message']}",
        "param": error.get("param"),
        "line": request.number,
    }


def result_line(model_digest: str, request: BatchRequest, answer: Answer | None) -> bytes:
    response = answer and {
        "status_code": answer.status,
        "request_id": f"req_{uuid.uuid4().hex}",
        "body": msgspec.Raw(answer.body),
    }
    result = {
        "id": f"batch_req_{model_digest}_{request.digest}",
        "custom_id": request.custom_id and msgspec.Raw(request.custom_id),
        "response": response,
        "error": failure_of(request, answer),
    }
    return msgspec.json.encode(result) + b"\n"


def _field(fields: dict[str, Any], name: str, described: str, *kinds: type) -> Any:
    if (value := fields.get(name)) is None:
        raise RequestError(f"It has no {name}; {_SHAPE}.")
    if type(value) not in kinds:
        raise RequestError(f"Its {name} must be {described}.")
    return value


def _json_text(value: object) -> str:
    return msgspec.json.encode(value).decode()
