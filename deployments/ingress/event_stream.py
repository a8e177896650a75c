"""A reply as server-sent events."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress

import msgspec
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from deployments.client.engine_client import GenerationError
from deployments.frontend.request import Json
from deployments.ingress.responses import error_and_status, in_protocol
from deployments.protocols.adapter import Reply
from engine_worker.errors import RequestError

KEEP_ALIVE_S = 10  # a stream is silent for less than twice this; load balancers allow 60
STALLED_READER_S = 60


class EventStream(StreamingResponse):
    """Sends the events that `steps` yields. The caller must close `steps`, which aborts an unfinished request."""

    def __init__(self, reply: Reply, steps: AsyncGenerator[list[Json]]) -> None:
        self._has_named_events = reply.has_named_events
        self._was_silent = False
        super().__init__(self._body(reply, steps), 200, {"Cache-Control": "no-cache"}, "text/event-stream")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope = scope
        await super().__call__(scope, receive, send)

    async def stream_response(self, send: Send) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as limit:
                keep_alive = asyncio.create_task(self._keep_alive(send, limit))
                try:
                    await super().stream_response(send)
                finally:
                    keep_alive.cancel()

    async def _keep_alive(self, send: Send, limit: asyncio.Timeout) -> None:
        """Sends SSE comments while the stream is silent. If one blocks, the client has stalled and is dropped."""
        try:
            while True:
                self._was_silent = True
                await asyncio.sleep(KEEP_ALIVE_S)
                if self._was_silent:
                    async with asyncio.timeout(STALLED_READER_S):
                        await send({"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True})
        except OSError:  # includes TimeoutError
            limit.reschedule(0)  # expire now

    async def _body(self, reply: Reply, steps: AsyncGenerator[list[Json]]) -> AsyncIterator[bytes]:
        try:
            async for events in steps:
                if events:
                    self._was_silent = False
                    yield b"".join(map(self._encode, events))
        except (GenerationError, RequestError) as error:
            yield b"".join(map(self._encode, reply.failure(in_protocol(self._scope, *error_and_status(error)))))
        if not self._has_named_events:
            yield b"data: [DONE]\n\n"

    def _encode(self, event: Json) -> bytes:
        name = b"event: %b\n" % event["type"].encode() if self._has_named_events else b""
        return b"%bdata: %b\n\n" % (name, msgspec.json.encode(event))
