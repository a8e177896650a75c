"""The Serve replica that owns one group of shards."""

import asyncio
import json
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any, NoReturn

from ray import serve

from deployments.client.engine_client import (
    Attempt,
    EngineBusyError,
    EngineCrashedError,
    EngineProfile,
    EngineRestartingError,
    model_version,
)
from deployments.client.versions import VersionGate
from deployments.cluster.group import ShardGroup, cancellable
from deployments.cluster.neighbours import Neighbours
from deployments.cluster.output_sockets import ReturnAddress
from deployments.cluster.ray_compat import own_deployments
from deployments.cluster.shared_version import SharedVersion
from deployments.settings.logs import show_logs
from deployments.settings.serve import ServeSettings
from engine_worker.checkpoints.weight_version import WeightVersion
from engine_worker.data import Request
from engine_worker.errors import LoadError, PreparationError, RequestError

logger = logging.getLogger(__name__)

HOLD_S = 2  # how long a request waits here during a repair, before it is routed again
NOTICE_TIMEOUT_S = 10  # for the watchdog to confirm a fault that a request has met first


class EngineGroup(ShardGroup):
    """The arguments `model` and `attempt` are for `EngineRouter`, which reads them before a call gets here."""

    _quarantined: str | None = None  # the id of the quarantined request that is running

    async def __init__(self, settings: ServeSettings, has_neighbours: bool = False) -> None:  # type: ignore[misc]
        """Serve awaits this. The group of a service that is bound into a user's application `has_neighbours`."""
        show_logs()
        self._name = serve.get_replica_context().replica_id.unique_id
        if has_neighbours:
            others = Neighbours.among(await own_deployments())
            await self.start(settings.beside(others.groups - settings.replica_range[1]), self._name, others.cpus)
        else:
            await self.start(settings, self._name)
        self._has_engine = asyncio.Event()
        self._open()
        self._gate = VersionGate(partial(self._across_repairs, self.load_weights))
        self._keeper = asyncio.create_task(self._repair_or_exit())
        if settings.allow_weight_updates:
            await self._catch_up(SharedVersion(serve.get_replica_context().deployment, model_version(settings)))

    async def record_replica_metadata(self) -> dict[str, Any]:
        """Serve passes this to every router, as the replica's `replica_metadata`."""
        return asdict(self.info.profile)

    async def profile(self, *, model: str, attempt: Attempt) -> EngineProfile:
        return self.info.profile

    async def json_metrics(self) -> str:
        return json.dumps(await self.metrics())

    async def stage_weights(self, version: WeightVersion | None) -> None:
        await self._across_repairs(super().stage_weights, version)

    async def switch_weights(self, version: WeightVersion) -> None:
        await self._gate.switch(version)

    async def generate(
        self, request: Request, reply_to: ReturnAddress, *, model: str, attempt: Attempt
    ) -> AsyncIterator[None]:
        """Ends only with the request, so that Serve can count and drain it. Runs one quarantined request at a time.

        It is a generator because, over gRPC, a router learns that a unary call was accepted only when it returns.
        """
        await self._wait_for_engine(attempt)
        if attempt.is_quarantined:
            if self._quarantined is not None:
                raise EngineBusyError
            self._quarantined = request.id
        try:
            async with self._gate.holding(attempt.version):
                await self._run(request, reply_to)
        finally:
            if self._quarantined == request.id:
                self._quarantined = None
        yield

    async def _catch_up(self, current: SharedVersion) -> None:
        """It starts even if that version's files are gone, since otherwise no later update could reach it."""
        try:
            await self._gate.switch(await current.get())
        except PreparationError as error:
            logger.error("This group cannot serve until the next update: %s", error.__cause__)

    async def _across_repairs(
        self, work: Callable[[WeightVersion | None], Awaitable[None]], version: WeightVersion | None
    ) -> None:
        """If a shard is lost meanwhile, begins again after the repair."""
        while True:
            await self._has_engine.wait()
            crash = self._crash
            try:
                return await work(version)
            except Exception as error:
                await asyncio.wait([crash], timeout=0 if isinstance(error, LoadError) else NOTICE_TIMEOUT_S)
                if not crash.done():
                    raise

    async def _wait_for_engine(self, attempt: Attempt) -> None:
        """During a repair, turns a request away. One that comes back has found no better replica, and is held."""
        if not self._has_engine.is_set() and self._name in attempt.lost:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_engine.wait(), min(HOLD_S, attempt.wait_s))
        if not self._has_engine.is_set():
            raise EngineRestartingError

    async def _run(self, request: Request, reply_to: ReturnAddress) -> None:
        crash: asyncio.Future[Any] = self._crash
        call = asyncio.create_task(cancellable(self.leader.generate.remote(request, reply_to)))
        try:
            await asyncio.wait([call, crash], return_when=asyncio.FIRST_COMPLETED)
            if not call.done() or _is_engine_fault(call.exception()):
                # Otherwise the next attempt could reach the same dead engine, and count as a second crash.
                await asyncio.wait([crash], timeout=NOTICE_TIMEOUT_S)
                if crash.done():
                    raise EngineCrashedError(crash.result())
            await call
        finally:
            call.cancel()

    def _open(self) -> None:
        self._crash: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._has_engine.set()

    async def _repair_or_exit(self) -> NoReturn:
        """Exits if a repair fails, because Serve replaces a dead replica sooner than an unhealthy one."""
        try:
            while True:
                spares = asyncio.create_task(self.start_spares())
                loss = await self.next_loss()
                spares.cancel()
                logger.error("This group has lost its engine: %s", loss)
                self._has_engine.clear()
                self._gate.count_loss()
                self._crash.set_result(f"replica {self._name} has lost a shard")
                await self.repair(loss)
                self._open()
        except Exception as error:
            await self.stop(f"it cannot be repaired: {str(error) or type(error).__name__}")
        finally:
            os._exit(1)


def _is_engine_fault(error: BaseException | None) -> bool:
    return error is not None and not isinstance(getattr(error, "cause", None), RequestError | PreparationError)
