"""Decompresses a request body as it arrives, a little at a time, so that its size is checked before it is all made."""

import asyncio
import zlib
from collections.abc import AsyncIterator

from starlette.exceptions import HTTPException

STEP_BYTES = 2**18
GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


def decoded(parts: AsyncIterator[bytes], content_encodings: list[str]) -> AsyncIterator[bytes]:
    """`content_encodings` are the values of the Content-Encoding headers."""
    listed = ",".join(content_encodings)
    names = [name for name in listed.lower().replace(",", " ").split() if name != "identity"]
    if not names:
        return parts
    if names in (["gzip"], ["x-gzip"], ["deflate"]):
        return _inflated(parts, names[0])
    message = f"The Content-Encoding {listed[:40]!r} is not supported. Use gzip, deflate or none."
    raise HTTPException(415, message, {"Accept-Encoding": "gzip, deflate"})


async def _inflated(parts: AsyncIterator[bytes], name: str) -> AsyncIterator[bytes]:
    def invalid(cause: object) -> HTTPException:
        return HTTPException(400, f"The request body is not valid {name}, which its Content-Encoding names: {cause}.")

    inflater = zlib.decompressobj(GZIP_OR_ZLIB)
    async for part in parts:
        while part:
            try:
                piece = inflater.decompress(part, STEP_BYTES)
            except zlib.error as error:
                raise invalid(error) from None
            if inflater.unused_data:
                raise invalid("more bytes follow its end")
            yield piece
            part = inflater.unconsumed_tail
            await asyncio.sleep(0)  # other requests run between two steps
    if not inflater.eof:
        raise invalid("it is cut short")
