"""Sends requests to an engine group, and passes its deltas to whoever waits for them."""

import asyncio
import logging
from collections.abc import AsyncGenerator

import ray
from ray.serve.handle import DeploymentHandle, DeploymentResponse

from deployments.cluster.group import EngineInfo
from deployments.deltas import DeltaReceiver
from deployments.openai.answer import Answer, GenerationError, Piece
from engine_worker.data import RequestStreamOutput
from engine_worker.trace import EventTraceRecorder, span

logger = logging.getLogger(__name__)

Inbox = asyncio.Queue[RequestStreamOutput | Exception]


class EngineLostError(GenerationError):
    """Sending the request again may well work."""


class Relay:
    def __init__(self, engines: DeploymentHandle, recorder: EventTraceRecorder | None) -> None:
        self._describe, self._generate, self._recorder = engines.describe, engines.generate, recorder
        self._engine: EngineInfo | None = None
        self._receiver = DeltaReceiver(ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address())
        self._inboxes: dict[str, Inbox] = {}
        self._tasks = {asyncio.create_task(self._sort_deltas())}

    async def describe_engine(self) -> EngineInfo:
        """Waits for one, unless it is known."""
        if self._engine is None:
            self._engine = await self._describe.remote()
        return self._engine

    async def stream(self, answer: Answer) -> AsyncGenerator[list[Piece]]:
        """Yields each step's text. Closing the generator early aborts the request."""
        request_id = answer.request.id
        inbox = self._inboxes[request_id] = Inbox()
        call = self._generate.remote(answer.request, self._receiver.address)
        assert isinstance(call, DeploymentResponse)
        watcher = asyncio.create_task(_report_failure(call, inbox))
        self._tasks.add(watcher)
        watcher.add_done_callback(self._tasks.discard)
        try:
            with span(self._recorder, request_id, "generate"):
                while not answer.is_complete:
                    output = await inbox.get()
                    if isinstance(output, Exception):
                        logger.error("Request %s failed: %s", request_id, output)
                        self._engine = None  # its replacement may have sized itself differently
                        raise EngineLostError("The engine stopped before it finished this request.") from output
                    with span(self._recorder, request_id, "detokenization"):
                        pieces = answer.read(output)
                    if pieces:
                        yield pieces
        finally:
            del self._inboxes[request_id]
            if not answer.engine_has_finished:
                call.cancel()

    async def _sort_deltas(self) -> None:
        while True:
            for output in await self._receiver.receive():
                if inbox := self._inboxes.get(output.request_id):
                    inbox.put_nowait(output)


async def _report_failure(call: DeploymentResponse, inbox: Inbox) -> None:
    try:
        await call
    except Exception as error:
        inbox.put_nowait(error)
