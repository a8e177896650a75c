"""JSON responses, and errors in the format of the client's protocol."""

import logging
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import Scope

from deployments.client.engine_client import EngineLostError, GenerationError
from deployments.frontend.adapters.catalog import UnknownModelError
from deployments.frontend.request import Json
from deployments.ingress.paths import canonical_path
from deployments.protocols.anthropic.errors import anthropic_error
from deployments.protocols.openai.replies import error_object
from engine_worker.errors import RequestError

logger = logging.getLogger(__name__)

EXPECTED = (RequestError, GenerationError, HTTPException)


def json_response(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def error_response(scope: Scope, error: Json, status: int) -> Response:
    return json_response(in_protocol(scope, error, status), status)


def in_protocol(scope: Scope, error: Json, status: int) -> Json:
    """`error` is in OpenAI's format. Both protocols have /v1/models, where only a header tells their clients apart."""
    path = canonical_path(scope)
    is_anthropics = path.startswith("/v1/messages") or (
        b"anthropic-version" in dict(scope["headers"]) and not path.endswith(("/completions", "/responses"))
    )
    return anthropic_error(error, status) if is_anthropics else error


def add_error_handlers(app: FastAPI) -> None:
    async def handle(request: Request, error: Exception) -> Response:
        if not isinstance(error, EXPECTED):  # Serve logs it too, but may buffer a thousand lines first
            logger.error("A request to %r failed", request.url.path[:100], exc_info=error)
        response = error_response(request.scope, *error_and_status(error))
        response.headers.update(error.headers or {} if isinstance(error, HTTPException) else {})
        response.headers.update(getattr(request.state, "reply_headers", {}))
        return response

    for kind in (*EXPECTED, Exception):
        app.add_exception_handler(kind, handle)


def error_and_status(error: Exception) -> tuple[Json, int]:
    if isinstance(error, RequestError):
        status = 404 if isinstance(error, UnknownModelError) else 403 if error.code == "permission_denied" else 400
        return error_object(error.message, status, error.param, error.code), status
    if isinstance(error, HTTPException):
        code = "rate_limit_exceeded" if error.status_code == 429 else None
        return error_object(error.detail, error.status_code, code=code), error.status_code
    status = 503 if isinstance(error, EngineLostError) else 500
    message = str(error) if isinstance(error, GenerationError) else "The server failed; its log has the cause."
    return error_object(message, status), status
