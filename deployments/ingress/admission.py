"""Admission control: bounds the requests that one ingress holds for one model, and what they bring with them."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from starlette.exceptions import HTTPException

from deployments.client.engine_client import EngineLostError
from deployments.frontend.input_processor import MAX_ECHOED_LOGPROBS
from deployments.frontend.stream import DeltaStream
from deployments.ingress.shared_limit import SharedLimit, too_busy
from deployments.ingress.tenants import Tenant
from deployments.protocols.body import data_url_bytes
from deployments.settings.api import ApiSettings

ERROR_FLUSH_S = 1  # how long streams get to send their error at shutdown
MAX_TEXT_BYTES = 256 * 2**20
FURTHER_CHOICES = 4  # for each slot, on average


class Admission:
    """A request has one slot, however many choices it has. It is refused for what others hold, never for its own."""

    def __init__(self, settings: ApiSettings, running: Callable[[], int]) -> None:
        """`running` returns how many sequences the engines can run at once."""
        self.settings = settings
        self._running = running
        self._streams: set[DeltaStream] = set()
        self._slots = SharedLimit()
        self._limits: dict[str, SharedLimit] = defaultdict(SharedLimit)
        self.refused = 0
        self.is_open = True

    @property
    def held(self) -> int:
        return self._slots.total

    @property
    def max_slots(self) -> int:
        return math.ceil((self._running() + self.settings.max_queued_requests) / self.settings.ingress_replicas)

    def has_room(self, tenant: Tenant) -> bool:
        return self._slots.has_room(tenant, self.max_slots)

    def check(self, tenant: Tenant) -> None:
        if not self.is_open:
            raise HTTPException(503, "The server is shutting down.")
        if not self.has_room(tenant):
            raise self._refusal("The server's queue is full.")

    @contextmanager
    def slot(self, tenant: Tenant, body: bytes) -> Iterator[None]:
        self.check(tenant)
        images = data_url_bytes(body)
        with (
            self._holding(tenant, "large requests", len(body) - images, MAX_TEXT_BYTES),
            # The raw body and the parsed one each hold a copy.
            self._holding(tenant, "image files", 2 * images, self.settings.max_held_image_bytes),
            self._slots.holding(tenant, 1),
        ):
            yield

    @contextmanager
    def running(self, tenant: Tenant, stream: DeltaStream) -> Iterator[None]:
        """A tiny PNG can make megabytes of crops, which are kept so that its request can resume."""
        requests = [processor.request for processor in stream.processors.values()]
        if any(request.owner.is_flex for request in requests) and self.held - 1 >= self.max_slots / 2:
            raise self._refusal("The server has no spare capacity for flex requests.")
        crops = sum(request.image_bytes for request in requests)
        echoed = sum(processor.echoed_logprobs for processor in stream.processors.values())
        with (
            self._holding(tenant, "batches", max(0, stream.choices - 1), FURTHER_CHOICES * self.max_slots),
            self._holding(tenant, "images", crops, self.settings.max_held_image_bytes),
            self._holding(tenant, "echoed logprobs", echoed, MAX_ECHOED_LOGPROBS),
        ):
            self._streams.add(stream)
            try:
                yield
            finally:
                self._streams.remove(stream)

    async def drain(self, grace_s: float) -> None:
        """Refuses new requests, and fails those that outlast the grace period."""
        self.is_open = False
        await self._wait_until_idle(grace_s)
        for stream in self._streams:
            stream.fail(EngineLostError("The server shut down before it finished this request."))
        await self._wait_until_idle(ERROR_FLUSH_S)

    def _holding(self, tenant: Tenant, what: str, amount: int, limit: int) -> AbstractContextManager[None]:
        """A request that needs no more than one slot's part of the limit is always let in."""
        if amount > limit / self.max_slots and not self._limits[what].has_room(tenant, limit):
            raise self._refusal(f"The server's queue has no room for more {what}.")
        return self._limits[what].holding(tenant, amount)

    def _refusal(self, message: str) -> HTTPException:
        self.refused += 1
        return too_busy(message)

    async def _wait_until_idle(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while self.held and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
