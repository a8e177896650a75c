"""Runs an accepted request's prompts on the engines, and streams their deltas."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from typing import Protocol

from deployments.client.engine_client import Attempt, EngineProfile, GenerationError
from deployments.client.produced import ProducedTokens
from deployments.client.resumable import Dispatcher, ResumableRequest
from deployments.frontend.delta import Delta
from deployments.frontend.output_processor import OutputProcessor
from engine_worker.checkpoints.weight_version import WeightVersion
from engine_worker.data.output import RequestOutput
from engine_worker.trace.recorder import span

MAX_UNREAD_STEPS = 512  # for each prompt


class StreamObserver(Protocol):
    def on_send(self, processors: list[OutputProcessor]) -> None: ...

    def on_output(self, processor: OutputProcessor, output: RequestOutput, replica: str | None) -> None:
        """Called on arrival, so that a slow reader is not measured as a slow engine."""

    def on_crash(self) -> None: ...

    def on_finish(self) -> None: ...

    def on_error(self, error: Exception) -> None: ...


class DeltaStream:
    """Implements `OutputSink`. Nothing runs until `deltas` is read."""

    def __init__(
        self,
        processors: list[OutputProcessor],
        engine: EngineProfile,
        dispatcher: Dispatcher,
        version: WeightVersion | None,
    ) -> None:
        self.processors = {processor.request.id: processor for processor in processors}
        self.configs = [processor.request.generation_config for processor in processors]
        self.choices = sum(config.n for config in self.configs)
        self.fingerprint = engine.fingerprint  # of the latest engine to give an output
        self.version = version
        self.observer: StreamObserver | None = None
        self.meters: list[Callable[[int], None]] = []  # each is told how many tokens have come
        self._context = engine.context  # the context length that the prompts were checked against
        self._dispatcher = dispatcher
        self._has_been_full = False
        self.unread: asyncio.Queue[tuple[str, RequestOutput] | Exception | None] = asyncio.Queue()

    @property
    def usage(self) -> Counter[str]:
        return sum((processor.usage for processor in self.processors.values()), Counter())

    def provenance(self, suffix: str = "") -> dict[str, str]:
        """The fields of a reply that say what computed it."""
        if (version := self.version) is None:
            return {"system_fingerprint": self.fingerprint + suffix}
        return {
            "system_fingerprint": f"{self.fingerprint}_{version.digest[:8]}{suffix}",
            "weight_version": version.name,
        }

    async def deltas(self) -> AsyncGenerator[list[Delta]]:
        """Yields the deltas of each step. Closing the generator early aborts the unfinished prompts."""
        recorder = self._dispatcher.recorder
        running = {
            id_: asyncio.create_task(self._resumable(processor).run()) for id_, processor in self.processors.items()
        }
        if self.observer:
            self.observer.on_send(list(self.processors.values()))
        try:
            with span(recorder, list(running), "generate"):
                while running:
                    item = await self.unread.get()
                    self.unread.task_done()
                    if item is None:
                        yield [delta for id_ in running for delta in self.processors[id_].abort()]
                        return
                    if isinstance(item, Exception):
                        raise item
                    request_id, output = item
                    if output.is_last:
                        del running[request_id]  # let the task end by itself: cancelling would trace it as abandoned
                    with span(recorder, request_id, "detokenization"):
                        deltas = self.processors[request_id].process(output)
                    if deltas:
                        yield deltas
            if self.observer:
                self.observer.on_finish()
        except Exception as error:
            if self.observer:
                self.observer.on_error(error)
            raise
        finally:
            for task in running.values():
                task.cancel()

    def abort(self) -> None:
        """Ends each choice with the finish reason `abort`."""
        self.unread.put_nowait(None)

    def fail(self, error: Exception) -> None:
        self.unread.put_nowait(error)

    @property
    def is_full(self) -> bool:
        return self.unread.qsize() >= MAX_UNREAD_STEPS * len(self.processors)

    async def wait_until_read(self) -> None:
        await self.unread.join()
        # To load old weights again, an engine holds up all its other requests, and no slow reader may cause that.
        if self._has_been_full and self.version != await self._dispatcher.versions.get():
            raise GenerationError("The weights were updated while this stream was paused, since it was not being read.")

    def put(self, request_id: str, output: RequestOutput, attempt: Attempt) -> None:
        self.fingerprint = attempt.engine.fingerprint if attempt.engine else self.fingerprint
        if self.observer:
            self.observer.on_output(self.processors[request_id], output, attempt.replica)
        for meter in self.meters:  # first, so that one can fail the stream at its last output too
            meter(sum(len(choice.token_ids) for choice in output.choices))
        self.unread.put_nowait((request_id, output))
        self._has_been_full |= self.is_full

    def count_crash(self) -> None:
        if self.observer:
            self.observer.on_crash()

    def _resumable(self, processor: OutputProcessor) -> ResumableRequest:
        produced = ProducedTokens(processor.request, processor.usage["prompt_tokens"], self._context)
        return ResumableRequest(produced, self, self._dispatcher)
