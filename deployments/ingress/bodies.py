"""Reads request bodies, within limits of size, time and memory."""

import asyncio
from collections.abc import AsyncIterator

from fastapi import Request
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from deployments.ingress.api_key import tenant_of
from deployments.ingress.content_encoding import decoded
from deployments.ingress.shared_limit import SharedLimit, too_busy
from deployments.protocols.body import data_url_bytes

MAX_BODY_BYTES = 4 * 2**20  # not counting data URLs
MAX_ARRIVING_BYTES = 256 * 2**20  # the total over all bodies that are still being received
SMALL_BODY_BYTES = 2**16  # a body up to this size is exempt from MAX_ARRIVING_BYTES
BODY_TIMEOUT_S = 20  # a body's initial deadline, and also its longest pause
SLOWEST_BYTES_PER_S = 2**15  # each time this many bytes arrive, the deadline moves by a second


class BodyReader:
    """Reads a body before its request takes a queue slot, so a slow sender costs only the bytes it has sent."""

    def __init__(self, max_image_bytes: int = 0) -> None:
        self._arriving = SharedLimit()
        self._largest = MAX_BODY_BYTES + max_image_bytes * 4 // 3  # images arrive as base64

    async def read(self, request: Request) -> bytes:
        body, tenant = bytearray(), tenant_of(request.scope)
        declared = request.headers.get("Content-Length", "")
        _check_size(int(declared) if declared.isdecimal() else 0, self._largest)
        try:
            async with asyncio.timeout(BODY_TIMEOUT_S) as limit:
                async for part in decoded(self._as_sent(request, limit), request.headers.getlist("Content-Encoding")):
                    body += part
                    self._arriving.add(tenant, len(part))
                    _check_size(len(body), self._largest)
                    if (
                        part
                        and len(body) > SMALL_BODY_BYTES
                        and not self._arriving.has_room(tenant, MAX_ARRIVING_BYTES)
                    ):
                        raise too_busy("The server is receiving too many large requests.")
        except (TimeoutError, ClientDisconnect):
            raise HTTPException(408, "The request body did not arrive in time.", {"Connection": "close"}) from None
        finally:
            self._arriving.add(tenant, -len(body))
        self.check(body)
        return bytes(body)

    def check(self, body: bytes | bytearray) -> None:
        _check_size(len(body), self._largest)
        if len(body) > MAX_BODY_BYTES:
            _check_size(len(body) - data_url_bytes(body), MAX_BODY_BYTES, "The request body, without its images,")

    async def _as_sent(self, request: Request, limit: asyncio.Timeout) -> AsyncIterator[bytes]:
        """Only bytes that were sent earn time. They are limited too, since any number can decompress to nothing."""
        now = asyncio.get_running_loop().time
        deadline, size = now() + BODY_TIMEOUT_S, 0
        async for part in request.stream():
            _check_size(size := size + len(part), self._largest)
            limit.reschedule(min(deadline + size / SLOWEST_BYTES_PER_S, now() + BODY_TIMEOUT_S))
            yield part


def _check_size(size: int, limit: int, what: str = "The request body") -> None:
    if size > limit:
        raise HTTPException(413, f"{what} is larger than the limit of {limit} bytes.")
