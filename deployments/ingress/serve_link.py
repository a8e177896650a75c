"""The ingress's way to its engine group."""

import asyncio
from collections.abc import Callable
from typing import NoReturn

import ray
from ray.exceptions import RayTaskError
from ray.serve.handle import DeploymentHandle, DeploymentResponse

from deployments.cluster.directory import ask_shards
from deployments.deltas import DeltaReceiver
from deployments.openai.relay import EngineInfo, EngineLostError
from engine_worker.data import Request, RequestStreamOutput
from engine_worker.errors import RequestError

METRICS_TIMEOUT_S = 30  # the leader answers between two steps


class ServeLink:
    def __init__(self, engines: DeploymentHandle) -> None:
        self._describe, self._generate = engines.describe, engines.generate
        self._info: EngineInfo | None = None
        self._receiver = DeltaReceiver(ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address())

    async def describe(self) -> EngineInfo:
        """Waits for an engine, unless it is known."""
        if self._info is None:
            self._info = await self._describe.remote()
        return self._info

    async def generate(self, request: Request) -> None:
        call = self._generate.remote(request, self._receiver.address)
        assert isinstance(call, DeploymentResponse)
        try:
            await call
        except asyncio.CancelledError:
            call.cancel()
            raise
        except Exception as error:
            if isinstance(error, RayTaskError) and isinstance(error.cause, RequestError):
                raise error.cause from None
            self._info = None  # its replacement may have sized itself differently
            raise

    async def json_metrics(self) -> str:
        answers = await ask_shards("json_metrics_if_leading", METRICS_TIMEOUT_S)
        if (metrics := next(filter(None, answers.values()), None)) is None:
            raise EngineLostError("No engine is running.")
        return metrics

    async def pass_on_outputs(self, deliver: Callable[[list[RequestStreamOutput]], None]) -> NoReturn:
        while True:
            deliver(await self._receiver.receive())
