"""Sends a reply's requests to an engine, and passes the engine's outputs back to it."""

import asyncio
import hashlib
import logging
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Protocol, Self

from deployments.openai.answer import GenerationError
from deployments.openai.pieces import Piece
from deployments.openai.replies import Reply
from engine_worker.config import EngineConfig
from engine_worker.data import Request, RequestStreamOutput
from engine_worker.errors import RequestError
from engine_worker.trace import EventTraceRecorder, span

logger = logging.getLogger(__name__)


class EngineLostError(GenerationError):
    """Sending the request again may well work."""


@dataclass(frozen=True)
class EngineInfo:
    config: EngineConfig  # with every limit filled in
    fingerprint: str

    @classmethod
    def of(cls, config: EngineConfig, shard_fingerprints: list[str]) -> Self:
        return cls(config, f"fp_{hashlib.sha256(' '.join(shard_fingerprints).encode()).hexdigest()[:16]}")

    @property
    def context(self) -> int:
        assert self.config.max_single_sequence_length is not None
        return self.config.max_single_sequence_length


class EngineLink(Protocol):
    """An engine, wherever it runs. Its outputs are to be given to `Relay.deliver`."""

    async def describe(self) -> EngineInfo: ...

    async def generate(self, request: Request) -> None:
        """Lasts as long as the request, and aborts it if cancelled."""

    async def json_metrics(self) -> str: ...


@dataclass
class Job:
    reply: Reply
    inbox: asyncio.Queue[RequestStreamOutput | Exception | None] = field(default_factory=asyncio.Queue)

    def abort(self) -> None:
        """Ends each choice with the finish reason `abort`."""
        self.inbox.put_nowait(None)


class Relay:
    def __init__(self, engine: EngineLink, recorder: EventTraceRecorder | None) -> None:
        self._engine, self._recorder = engine, recorder
        self._jobs: dict[str, Job] = {}
        self._calls: set[asyncio.Task[None]] = set()

    def deliver(self, outputs: list[RequestStreamOutput]) -> None:
        for output in outputs:
            if job := self._jobs.get(output.request_id):
                job.inbox.put_nowait(output)

    async def run(self, job: Job) -> AsyncGenerator[list[Piece]]:
        """Yields each step's text. Closing the generator early aborts what is left."""
        waiting = {answer.request.id: answer for answer in job.reply.answers}
        calls = {request_id: self._start(answer.request, job) for request_id, answer in waiting.items()}
        try:
            with span(self._recorder, list(calls), "generate"):
                while waiting:
                    if (output := await job.inbox.get()) is None:
                        yield [piece for answer in waiting.values() for piece in answer.abort()]
                        return
                    if isinstance(output, Exception):
                        raise output
                    answer = waiting[output.request_id]
                    if output.is_last:
                        del waiting[output.request_id]
                    with span(self._recorder, output.request_id, "detokenization"):
                        pieces = answer.read(output)
                    if pieces:
                        yield pieces
        finally:
            for request_id, call in calls.items():
                del self._jobs[request_id]
                if request_id in waiting:
                    call.cancel()

    def _start(self, request: Request, job: Job) -> asyncio.Task[None]:
        async def generate() -> None:
            try:
                await self._engine.generate(request)
            except RequestError as error:
                job.inbox.put_nowait(error)
            except Exception as error:
                logger.error("Request %s failed: %s", request.id, error)
                job.inbox.put_nowait(EngineLostError("The engine stopped before it finished this request."))

        self._jobs[request.id] = job
        self._calls.add(call := asyncio.create_task(generate()))
        call.add_done_callback(self._calls.discard)
        return call
