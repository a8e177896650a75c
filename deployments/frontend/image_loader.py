"""Fetches and decodes requests' images, few enough at a time that their memory is bounded."""

import asyncio
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

from deployments.client.engine_client import EngineLostError
from deployments.frontend.helpers import HelperCrashError, HelperTimeoutError, Limits, in_helper
from deployments.frontend.workers import Load, Workers
from engine_worker.errors import RequestError
from engine_worker.images.decoding import EncodedImage, open_images
from engine_worker.images.files import ImageFiles
from engine_worker.images.settings import ImageSettings

Result = TypeVar("Result")

FETCHING_REQUESTS = 16  # for each tenant
DECODING_REQUESTS = 2  # of small images, and as many of large ones
PIXELS_A_BYTE = 32  # decoding this many takes about as long as tokenizing a byte
DECODER_S, DECODER_BYTES, DECODER_BYTES_A_PIXEL = 30, 2**30, 20


def in_decoder(pixels: int, function: Callable[..., Result], *args: Any) -> Result:
    """Calls a function that reads an image's file in a helper process, with memory for an image of this size."""
    limits = Limits(DECODER_S, DECODER_BYTES + DECODER_BYTES_A_PIXEL * pixels)
    try:
        return in_helper(limits, function, *args)
    except HelperTimeoutError:
        cause = f"it takes more than {DECODER_S} s to decode"
    except HelperCrashError:
        cause = "it crashes its decoder, or takes too much memory"
    raise RequestError(f"An image cannot be used: {cause}.", "messages", "invalid_image")


class ImageLoader:
    """Use it from one event loop. It has its own threads, so that requests without images never wait for it."""

    def __init__(self, settings: ImageSettings) -> None:
        self._settings = settings
        self._fetching_for: dict[str, asyncio.Semaphore] = {}
        self._workers = Workers("images", DECODING_REQUESTS, DECODING_REQUESTS)

    async def run(self, load: Load, work: Callable[[Sequence[EncodedImage]], Result], urls: Sequence[str]) -> Result:
        """Calls `work` off the loop, where it may decode the images one by one."""
        try:
            return await self._run(load, work, urls)
        except RequestError as error:
            # The traceback holds files and pixels in reference cycles, which the garbage collector frees much later.
            traceback.clear_frames(error.__traceback__)
            error.__context__ = None
            raise

    async def _run(self, load: Load, work: Callable[[Sequence[EncodedImage]], Result], urls: Sequence[str]) -> Result:
        files = ImageFiles(urls, self._settings)

        def open_files() -> list[EncodedImage]:
            return in_decoder(0, open_images, files.read(), self._settings.max_image_pixels)

        with ExitStack() as stack:
            if files.needs_fetching:
                # It is given back only after decoding, since the files take memory until then.
                stack.callback((await self._turn_to_fetch(load.tenant)).release)
                await files.fetch()
            images = await self._workers.run(load, open_files)
            pixels = sum(image.size[0] * image.size[1] for image in images)
            return await self._workers.run(Load(load.tenant, load.size + pixels // PIXELS_A_BYTE), work, images)

    async def _turn_to_fetch(self, tenant: str) -> asyncio.Semaphore:
        """Each tenant has turns of its own, since a slow host holds one for the whole timeout."""
        turns = self._fetching_for.setdefault(tenant, asyncio.Semaphore(FETCHING_REQUESTS))
        try:
            async with asyncio.timeout(self._settings.image_fetch_timeout_s):
                await turns.acquire()
        except TimeoutError:
            raise EngineLostError("The server is fetching too many images. Try again, or send data URLs.") from None
        return turns
