"""Reads request bodies, within limits of size, time and memory."""

import asyncio

from fastapi import Request
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from deployments.ingress.admission import too_busy

MAX_BODY_BYTES = 4 * 2**20
MAX_ARRIVING_BYTES = 256 * 2**20  # of all the bodies that are on their way in
# A body has this long, and a second more for each so many bytes that have come.
BODY_TIMEOUT_S, SLOWEST_BYTES_PER_S = 20, 2**15


class Bodies:
    """A slow sender takes no place in the queue. It costs only the bytes that it has sent."""

    def __init__(self) -> None:
        self._arriving = 0

    async def read(self, request: Request) -> bytes:
        body, declared = bytearray(), request.headers.get("Content-Length", "")
        _check_size(int(declared) if declared.isdecimal() else 0)
        deadline = asyncio.get_running_loop().time() + BODY_TIMEOUT_S
        try:
            async with asyncio.timeout_at(deadline) as limit:
                async for part in request.stream():
                    body += part
                    self._arriving += len(part)
                    _check_size(len(body))
                    if part and self._arriving > MAX_ARRIVING_BYTES:
                        raise too_busy("The server is receiving too many large requests.")
                    limit.reschedule(deadline + len(body) / SLOWEST_BYTES_PER_S)
        except (TimeoutError, ClientDisconnect):
            raise HTTPException(408, "The request body did not arrive in time.", {"Connection": "close"}) from None
        finally:
            self._arriving -= len(body)
        return bytes(body)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"The request body is larger than the limit of {MAX_BODY_BYTES} bytes.")
