"""The `EngineClient` through which an ingress calls one model's engine groups in Serve."""

import asyncio
import time
from contextvars import Context
from typing import Any

from ray.exceptions import RayError, RayTaskError
from ray.serve.handle import DeploymentHandle, DeploymentResponse

from deployments.client.engine_client import (
    Attempt,
    EngineBusyError,
    EngineCrashedError,
    EngineLostError,
    EngineProfile,
    EngineRestartingError,
    model_version,
)
from deployments.cluster.directory import ShardName, call_shards
from deployments.cluster.output_sockets import ReturnAddress
from deployments.cluster.sleep import SleepWatch
from deployments.settings.serve import ServeSettings
from engine_worker.checkpoints.weight_version import WeightVersion
from engine_worker.data import Request
from engine_worker.errors import LoadError, PreparationError, RequestError
from engine_worker.models.architectures.base import Architecture
from engine_worker.scheduling.limits import choose_limits
from engine_worker.scheduling.packing import packing_limits

METRICS_TIMEOUT_S = 30  # long, because a leader responds only between steps
SLEEP_CHECK_S = 0.5
_REPLIES = RequestError, PreparationError, EngineBusyError, EngineCrashedError, EngineRestartingError


class ServeClient:
    def __init__(
        self, settings: ServeSettings, groups: DeploymentHandle, reply_to: ReturnAddress, model: Architecture
    ) -> None:
        self.settings = settings
        self.groups = groups
        self.sleep = SleepWatch(groups.deployment_name)
        self._model = model
        self._reply_to = reply_to
        self._ask_profile = groups.profile
        self._generate = groups.options(stream=True).generate
        # Each accepted attempt updates the profile and the number of engines.
        self._profile: EngineProfile | None = None
        self.engine_count = max(1, settings.replica_range[0])  # with no slot, no request could wake a model
        if not settings.replica_range[0]:
            self._expected_profile()  # no engine starts yet, so this is what refuses limits that cannot hold

    async def profile(self) -> EngineProfile:
        """Returns the last known profile. If there is none yet, waits for an engine, but wakes none."""
        if self._profile is None:
            if await self.sleep.state():
                return self._expected_profile()
            self._profile = await self._reach_an_engine()
        return self._profile

    async def generate(self, request: Request, attempt: Attempt) -> None:
        try:
            await self._call(self._generate, attempt, request, self._reply_to)
        except RayTaskError as error:
            if isinstance(error.cause, _REPLIES):
                raise error.cause from None
            raise
        finally:
            if attempt.is_accepted:
                self._profile = attempt.engine
                self.engine_count = attempt.engine_count

    async def metrics(self) -> dict[str, dict[str, Any]]:
        answers = await self.call_shards("metrics_if_leading", METRICS_TIMEOUT_S)
        return {shard.replica: answer for shard, answer in answers.items() if answer}

    async def stage_weights(self, version: WeightVersion) -> None:
        await self._reach_an_engine()  # only shards can check the weights, so this wakes a model that sleeps
        await self._call_every_group("stage_weights", version)

    async def switch_weights(self, version: WeightVersion) -> None:
        await self._call_every_group("switch_weights", version)

    async def call_shards(self, method: str, timeout_s: float) -> dict[ShardName, Any]:
        return await call_shards(method, timeout_s, deployment=self.groups.deployment_name)

    async def _reach_an_engine(self) -> EngineProfile:
        attempt = Attempt(self.settings.engine_wait_s)
        try:
            return await self._call(self._ask_profile, attempt)
        except Exception as error:
            raise EngineLostError("No engine is running.") from error
        finally:
            attempt.is_over = True

    async def _call_every_group(self, method: str, version: WeightVersion) -> None:
        try:
            await Context().run(self.groups.broadcast, method, version).results_async()
        except RayError as error:
            if isinstance(error, RayTaskError) and isinstance(error.cause, LoadError):
                raise error.cause from None
            raise EngineLostError("A replica was lost during the update.") from error

    def _expected_profile(self) -> EngineProfile:
        """That of an engine with ample memory. One with a shorter context ends or refuses a request by itself."""
        if pooling := self._model.pooling:
            limits = packing_limits(self.settings, pooling.max_length, self._model.positions, step_tokens=1)
        else:
            limits = choose_limits(self.settings, self._model.max_position_embeddings, capacities=[], step_tokens=1)
        return EngineProfile(model_version(self.settings), "", "", limits.max_single_sequence_length)

    async def _call(self, method: DeploymentHandle, attempt: Attempt, *arguments: Any) -> Any:
        # Serve identifies a call by the id of the current HTTP request. An empty context gives this one its own id.
        call = Context().run(method.remote, *arguments, model=model_version(self.settings), attempt=attempt)
        async with asyncio.timeout(None) as limit:
            timer = asyncio.create_task(self._expire_unless_accepted(attempt, limit))
            try:
                # A streamed call carries no tokens, and only ends with its request.
                return await call if isinstance(call, DeploymentResponse) else [_ async for _ in call]
            except asyncio.CancelledError:
                call.cancel()
                raise
            finally:
                timer.cancel()

    async def _expire_unless_accepted(self, attempt: Attempt, limit: asyncio.Timeout) -> None:
        """The wait counts only from the end of a cold start, which may have to download a model or to add a node."""
        deadline = time.monotonic() + attempt.wait_s
        while True:
            await asyncio.sleep(min(SLEEP_CHECK_S, deadline - time.monotonic()))
            if not attempt.is_accepted and await self.sleep.state():
                deadline = time.monotonic() + self.settings.engine_wait_s
            elif attempt.is_accepted:
                return
            elif time.monotonic() >= deadline:
                break
        limit.reschedule(0)  # expire now
