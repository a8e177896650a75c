"""HTTP plumbing: reading bodies, and writing JSON, event streams and errors."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from deployments.openai.answer import GenerationError
from deployments.openai.body import Json
from deployments.openai.relay import EngineLostError
from deployments.openai.replies import Reply, error_object
from engine_worker.errors import RequestError

MAX_BODY_BYTES = 4 * 2**20


async def read_body(request: Request) -> bytes:
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"The request body is larger than the limit of {MAX_BODY_BYTES} bytes.")
    return bytes(body)


def json_response(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


async def event_stream(reply: Reply, steps: AsyncGenerator[list[Json]], has_named_events: bool) -> AsyncIterator[bytes]:
    def encode(event: Json) -> bytes:
        name = b"event: %b\n" % event["type"].encode() if has_named_events else b""
        return b"%bdata: %b\n\n" % (name, msgspec.json.encode(event))

    try:
        async with aclosing(steps):
            async for events in steps:
                if events:
                    yield b"".join(map(encode, events))
    except (GenerationError, RequestError) as error:
        yield b"".join(map(encode, reply.failure(_explain(error)[0])))
    if not has_named_events:
        yield b"data: [DONE]\n\n"


def answer_errors_as_openai_does(app: FastAPI) -> None:
    async def handle(_: Request, error: Exception) -> Response:
        response = json_response(*_explain(error))
        response.headers.update(error.headers or {} if isinstance(error, HTTPException) else {})
        return response

    for kind in (RequestError, GenerationError, HTTPException, Exception):
        app.add_exception_handler(kind, handle)


def _explain(error: Exception) -> tuple[Json, int]:
    if isinstance(error, RequestError):
        return error_object(error.message, 400, error.param, error.code), 400
    if isinstance(error, HTTPException):
        return error_object(error.detail, error.status_code), error.status_code
    status = 503 if isinstance(error, EngineLostError) else 500
    message = str(error) if isinstance(error, GenerationError) else "The server failed; its log has the cause."
    return error_object(message, status), status
