"""Keeps each request on one version of the weights.

A request takes the current version when it is accepted, and every attempt carries it. An engine loads whichever
version its requests need, so ingresses and replicas need not change at the same moment.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from engine_worker.checkpoints.weight_version import WeightVersion
from engine_worker.errors import LoadError, PreparationError


class CurrentVersion:
    """The version that new requests take, kept in this process."""

    _version: WeightVersion | None = None

    async def get(self) -> WeightVersion | None:
        return self._version

    async def put(self, version: WeightVersion) -> None:
        self._version = version


class VersionGate:
    """Lets requests of one version at a time into an engine, and has it load another when it is empty.

    The oldest version goes first. No new request takes an old one, so the newest cannot starve.
    """

    def __init__(self, load: Callable[[WeightVersion | None], Awaitable[None]]) -> None:
        self._load = load
        self._loaded: int | None = _serial(None)  # None if the shards may disagree
        self._has_switched = False
        self._losses = 0
        self._running = 0
        self._waiting = Counter[int]()  # by serial
        self._switch: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def holding(self, version: WeightVersion | None) -> AsyncIterator[None]:
        """The engine has this version throughout the block, unless it loses a shard."""
        await self._wait_for(version)
        self._running += 1
        try:
            yield
        finally:
            self._running -= 1
            if not self._running:
                self._notify()

    async def switch(self, version: WeightVersion | None) -> None:
        """Loads it now, rather than for its first request."""
        await self._wait_for(version)

    def count_loss(self) -> None:
        """A replacement shard starts with the model's first weights."""
        self._losses += 1
        if self._has_switched:
            self._loaded = None

    async def _wait_for(self, version: WeightVersion | None) -> None:
        serial = _serial(version)
        self._waiting[serial] += 1
        try:
            while not ((is_next := serial == min(self._waiting)) and serial == self._loaded):
                if is_next and not self._running and self._switch is None:
                    self._loaded = None  # at once, or a request of the old version could enter before the task starts
                    # A task of its own, since a request that is cancelled must not leave the shards halfway.
                    self._switch = asyncio.create_task(self._run_switch(version))
                    await asyncio.shield(self._switch)
                else:
                    await self._changed.wait()
        finally:
            self._waiting[serial] -= 1
            if not self._waiting[serial]:
                del self._waiting[serial]
                self._notify()

    async def _run_switch(self, version: WeightVersion | None) -> None:
        self._has_switched, losses = True, self._losses
        try:
            await self._load(version)
            if losses == self._losses:
                self._loaded = _serial(version)
        except LoadError as error:
            raise PreparationError(f"The engine could not load the weights for this request: {error.cause}") from error
        finally:
            self._switch = None
            self._notify()

    def _notify(self) -> None:
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()


def _serial(version: WeightVersion | None) -> int:
    return version.serial if version else 0
