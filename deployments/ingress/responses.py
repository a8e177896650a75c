"""HTTP plumbing: reading bodies, and writing JSON, event streams and errors."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from deployments.ingress.relay import EngineLostError
from deployments.openai.answer import GenerationError, Piece
from deployments.openai.replies import Json, Reply, error_object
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


async def event_stream(reply: Reply, steps: AsyncGenerator[list[Piece]], include_usage: bool) -> AsyncIterator[bytes]:
    def event(content: Json) -> bytes:
        return b"data: " + msgspec.json.encode(content) + b"\n\n"

    try:
        async with aclosing(steps):
            async for pieces in steps:
                yield b"".join(event(reply.chunk(piece)) for piece in pieces)
        last = event(reply.usage_chunk()) if include_usage else b""
    except GenerationError as error:
        last = event(_explain(error)[0])
    yield last + b"data: [DONE]\n\n"


def answer_errors_as_openai_does(app: FastAPI) -> None:
    async def handle(_: Request, error: Exception) -> Response:
        return json_response(*_explain(error))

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
