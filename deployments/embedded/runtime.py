"""A `Frontend` and its engine, on an event loop of their own, for callers on any thread or loop."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import aclosing, contextmanager
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import pydantic_core

from deployments.client.resumable import Dispatcher
from deployments.embedded.clients import InprocClient, SubprocessClient
from deployments.frontend.adapters.catalog import AdapterCatalog
from deployments.frontend.adapters.loaded import LoadedAdapters
from deployments.frontend.frontend import Frontend
from deployments.frontend.input_processor import InputProcessor
from deployments.frontend.request import Json
from deployments.ingress.registry import model_field
from deployments.observability.metrics.prometheus import Metrics
from deployments.protocols.adapter import GenerationBody, Reply
from deployments.protocols.body import body_load
from deployments.settings.serve import ServeSettings
from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.config import EngineConfig
from engine_worker.data.output import RequestOutput
from engine_worker.devices.selection import device_name
from engine_worker.errors import RequestError
from engine_worker.images.settings import ImageSettings
from engine_worker.trace import EventTraceRecorder
from engine_worker.trace.mlc_view import merged_mlc_trace, mlc_query

Result = TypeVar("Result")


class EmbeddedRuntime:
    """Run its coroutines through `submit`, which puts them on the runtime's own event loop."""

    def __init__(
        self, config: EngineConfig, device: Any, enable_tracing: bool, image_settings: ImageSettings | None = None
    ) -> None:
        """If `config` is a `ServeSettings`, its template, name and CPUs apply too."""
        given = config.model_dump(exclude_unset=True) | (image_settings.model_dump() if image_settings else {})
        given |= {"device": device_name(device).removesuffix(":0"), "enable_tracing": enable_tracing}
        settings = ServeSettings(**given)
        self._recorder = EventTraceRecorder() if enable_tracing else None
        checkpoint = find_checkpoint(settings)
        settings = settings.model_copy(update=checkpoint.default_layout(settings))
        settings = settings.model_copy(update=settings.pinned_lora(settings, checkpoint.model))
        inputs = InputProcessor(checkpoint, settings.chat_template, settings, settings.splits_special_tokens)
        self.engine = self._open_engine(settings)
        # Nothing replaces this engine, so there is nothing to wait for if it stops.
        dispatcher = Dispatcher(self.engine, 0, self._recorder)
        name, adapters = (
            settings.served_model_name or settings.model,
            settings.adapter_catalog(checkpoint.model, LoadedAdapters()),
        )
        self.frontend = Frontend(name, inputs, dispatcher, shows_timings=True, adapters=adapters)
        self._readers: set[asyncio.Task[Any]] = set()
        self._replies: WeakValueDictionary[str, Reply] = WeakValueDictionary()
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._run_loop, name="requests", daemon=True)
        self._thread.start()

    def submit(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def accept(self, kind: type[GenerationBody], fields: Json, request_id: str | None) -> Reply:
        try:
            content = pydantic_core.to_json(fields)
        except ValueError as error:
            raise RequestError(f"The request cannot be written as JSON: {error}") from None
        reply = await kind.accept(content, await self.frontend_for(content), kind.new_id())
        reply.id = request_id or reply.id
        if self._replies.setdefault(reply.id, reply) is not reply:
            raise RequestError(f"A request with the id {request_id!r} is still running.", "request_id")
        return reply

    async def frontend_for(self, body: bytes) -> Frontend:
        """Without adapters, the body's `model` is ignored."""
        if self.frontend.adapters is None:
            return self.frontend
        return await self.frontend.for_model(await self.frontend.workers.run(body_load("", body), model_field, body))

    @property
    def adapters(self) -> AdapterCatalog:
        if self.frontend.adapters is None:
            raise RequestError("The engine has no room for adapters. Make it with EngineConfig(enable_lora=True).")
        return self.frontend.adapters

    async def whole(self, reply: Reply) -> Json:
        with self._reading(reply):
            return await reply.collect()

    async def stream(self, reply: Reply, emit: Callable[[Json], object]) -> None:
        with self._reading(reply):
            async with aclosing(reply.events()) as steps:
                async for chunks in steps:
                    for chunk in chunks:
                        emit(chunk)

    async def abort(self, request_id: str) -> None:
        if reply := self._replies.pop(request_id, None):
            reply.stream.abort()

    async def metrics(self) -> Metrics:
        return Metrics(await self.frontend.metrics())

    async def dump_event_trace(self) -> str:
        if self._recorder is None:
            raise RequestError("Tracing is off. Make the engine with enable_tracing=True.")
        snapshots = {"engine": self._recorder.snapshot(mlc_query()), **await self.engine.snapshots(mlc_query())}
        return merged_mlc_trace(snapshots).decode()

    def close(self) -> None:
        """Running requests end with the finish reason `abort`."""
        self.submit(self._abort_all()).result()
        self.engine.close()
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def _open_engine(self, settings: ServeSettings) -> InprocClient | SubprocessClient:
        if settings.shards == 1:
            return InprocClient(settings, self._deliver, self._recorder)
        return SubprocessClient(settings.pinned(), self._deliver)

    def _deliver(self, outputs: list[RequestOutput]) -> None:
        self._loop.call_soon_threadsafe(self.frontend.dispatcher.deliver, outputs)

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closing.wait())

    async def _abort_all(self) -> None:
        for request_id in list(self._replies):
            await self.abort(request_id)
        await asyncio.gather(*self._readers, return_exceptions=True)

    @contextmanager
    def _reading(self, reply: Reply) -> Iterator[None]:
        reader = asyncio.current_task()
        assert reader is not None
        self._readers.add(reader)
        try:
            yield
        finally:
            self._readers.remove(reader)
            if self._replies.get(reply.id) is reply:
                del self._replies[reply.id]
