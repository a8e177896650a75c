"""Keeps each HTTP request's `traceparent` where the code that runs for the request can find it."""

from contextvars import ContextVar

from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

_headers: ContextVar[Headers] = ContextVar("headers")


class RememberCaller:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        token = _headers.set(Headers(raw=scope.get("headers", [])))
        try:
            await self._app(scope, receive, send)
        finally:
            _headers.reset(token)


def remember_caller(traceparent: str | None) -> None:
    """For a call through a Serve handle, which has no headers. It holds until the current task ends."""
    _headers.set(Headers({"traceparent": traceparent} if traceparent and traceparent.isascii() else {}))


def caller_context() -> Context:
    """Empty if the current request has no valid `traceparent`, and its span then begins a trace."""
    return TraceContextTextMapPropagator().extract(_headers.get(Headers()))
