"""`MLCEngine` and `AsyncMLCEngine`: the OpenAI API as Python calls, in the form that MLC-LLM gives it."""

import asyncio
import atexit
import gc
import queue
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Coroutine, Iterator
from dataclasses import dataclass
from functools import partial
from os import PathLike, fspath
from types import SimpleNamespace
from typing import Any, Self, TypeVar

from pydantic import BaseModel

from deployments.client.engine_client import EngineLostError
from deployments.embedded.runtime import EmbeddedRuntime
from deployments.frontend.request import Json
from deployments.frontend.weight_updates import update_weights
from deployments.observability.metrics.prometheus import Metrics
from deployments.protocols.adapter import GenerationBody, Reply
from deployments.protocols.openai.reply_types import ChatCompletion, ChatCompletionChunk, Completion
from deployments.protocols.openai.requests import ChatRequest, CompletionRequest
from deployments.protocols.pooling.embeddings import EmbeddingList, EmbeddingRequest
from deployments.protocols.pooling.scores import Reranking, RerankRequest
from deployments.protocols.weight_updates import UpdateWeightsRequest
from deployments.settings.logs import show_logs
from engine_worker.config import EngineConfig
from engine_worker.images.settings import ImageSettings

__all__ = ["AsyncMLCEngine", "EngineConfig", "EngineLostError", "MLCEngine"]

Result = TypeVar("Result")


@dataclass(frozen=True)
class _Route:
    body: type[GenerationBody]
    whole: type[BaseModel]
    chunk: type[BaseModel]


_CHAT = _Route(ChatRequest, ChatCompletion, ChatCompletionChunk)
_COMPLETIONS = _Route(CompletionRequest, Completion, Completion)
_EMBEDDINGS = _Route(EmbeddingRequest, EmbeddingList, EmbeddingList)
_RERANK = _Route(RerankRequest, Reranking, Reranking)


class _Engine(ABC):
    def __init__(
        self,
        model: str | PathLike[str],
        device: Any = "auto",
        *,
        model_lib: str | None = None,
        mode: str | None = None,
        engine_config: EngineConfig | None = None,
        enable_tracing: bool = False,
        image_settings: ImageSettings | None = None,
    ) -> None:
        """`device` is a string or a TVM device. `mode` defaults to `local` unless `engine_config` sets it."""
        settings = engine_config.model_dump(exclude_unset=True) if engine_config else {}
        for name, value in (("model", fspath(model)), ("model_lib", model_lib), ("mode", mode)):
            if value is not None and settings.setdefault(name, value) != value:
                raise ValueError(f"{name} is given twice, as {value!r} and in engine_config as {settings[name]!r}")
        config = EngineConfig.model_validate({"mode": "local"} | settings)
        if config.verbose:
            show_logs()
        self._open_runtime: EmbeddedRuntime | None = EmbeddedRuntime(config, device, enable_tracing, image_settings)
        atexit.register(self.terminate)
        self.engine_config = self._runtime.engine.info.config
        self.chat = SimpleNamespace(completions=SimpleNamespace(create=partial(self._create, _CHAT)))
        self.completions = SimpleNamespace(create=partial(self._create, _COMPLETIONS))
        self.embeddings = SimpleNamespace(create=partial(self._create, _EMBEDDINGS))
        self.rerank = partial(self._create, _RERANK)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.terminate()

    def reset(self) -> None:
        """Aborts every request, and clears the prefix cache and the metrics."""
        self._wait(self._runtime.engine.reset())

    def load_lora_adapter(self, name: str, path: str | PathLike[str], *, load_inplace: bool = False) -> None:
        """Requests may then give `name` as their `model`."""
        self._wait(self._runtime.adapters.load(name, fspath(path), load_inplace))

    def unload_lora_adapter(self, name: str) -> None:
        self._wait(self._runtime.adapters.unload(name))

    def dump_event_trace(self) -> str:
        return self._wait(self._runtime.dump_event_trace())

    def terminate(self) -> None:
        """Stops the engine and frees the model."""
        atexit.unregister(self.terminate)
        if self._open_runtime is not None:
            self._open_runtime.close()
            self._open_runtime = None
            gc.collect()  # the engine has reference cycles

    @property
    def _runtime(self) -> EmbeddedRuntime:
        if self._open_runtime is None:
            raise RuntimeError("The engine has been terminated.")
        return self._open_runtime

    @abstractmethod
    def _create(self, route: _Route, /, **fields: Any) -> Any: ...

    def _accept(self, route: _Route, fields: Json) -> Coroutine[Any, Any, Reply]:
        request_id = fields.pop("request_id", None)
        fields = (fields.pop("extra_body", None) or {}) | fields
        if route in (_CHAT, _COMPLETIONS) and fields.get("max_tokens") is None:
            fields["max_tokens"] = -1  # no limit, on either route
        return self._runtime.accept(route.body, fields, request_id)

    def _update(
        self, model_path: str | PathLike[str], weight_version: str | int | None, revision: str | None
    ) -> Coroutine[Any, Any, str]:
        fields = {"model_path": fspath(model_path), "weight_version": weight_version, "revision": revision}
        body = UpdateWeightsRequest.from_fields(fields)
        return update_weights(self._runtime.frontend, body.model_path, body.weight_version, body.revision)

    def _wait(self, work: Coroutine[Any, Any, Result]) -> Result:
        future = self._runtime.submit(work)
        try:
            return future.result()
        finally:
            future.cancel()  # on Ctrl-C


class MLCEngine(_Engine):
    def abort(self, request_id: str) -> None:
        self._wait(self._runtime.abort(request_id))

    def metrics(self) -> Metrics:
        return self._wait(self._runtime.metrics())

    def update_weights(
        self, model_path: str | PathLike[str], *, weight_version: str | int | None = None, revision: str | None = None
    ) -> str:
        """Loads other weights of the same model once the running requests have ended. Returns the version's name."""
        return self._wait(self._update(model_path, weight_version, revision))

    def _create(self, route: _Route, /, **fields: Any) -> Any:
        reply = self._wait(self._accept(route, fields))
        if reply.is_streamed:
            return self._stream(route, reply)
        return route.whole.model_validate(self._wait(self._runtime.whole(reply)))

    def _stream(self, route: _Route, reply: Reply) -> Iterator[BaseModel]:
        chunks: queue.SimpleQueue[Json | None] = queue.SimpleQueue()
        running = self._runtime.submit(self._runtime.stream(reply, chunks.put))
        running.add_done_callback(lambda _: chunks.put(None))
        try:
            while chunk := chunks.get():
                yield route.chunk.model_validate(chunk)
            running.result()
        finally:
            running.cancel()


class AsyncMLCEngine(_Engine):
    async def abort(self, request_id: str) -> None:
        await self._run(self._runtime.abort(request_id))

    async def metrics(self) -> Metrics:
        return await self._run(self._runtime.metrics())

    async def update_weights(
        self, model_path: str | PathLike[str], *, weight_version: str | int | None = None, revision: str | None = None
    ) -> str:
        return await self._run(self._update(model_path, weight_version, revision))

    async def _create(self, route: _Route, /, **fields: Any) -> Any:
        reply = await self._run(self._accept(route, fields))
        if reply.is_streamed:
            return self._stream(route, reply)
        return route.whole.model_validate(await self._run(self._runtime.whole(reply)))

    async def _stream(self, route: _Route, reply: Reply) -> AsyncIterator[BaseModel]:
        chunks: asyncio.Queue[Json | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        streaming = self._runtime.stream(reply, lambda chunk: loop.call_soon_threadsafe(chunks.put_nowait, chunk))
        running = self._run(streaming)
        running.add_done_callback(lambda _: chunks.put_nowait(None))
        try:
            while chunk := await chunks.get():
                yield route.chunk.model_validate(chunk)
            running.result()
        finally:
            running.cancel()

    def _run(self, work: Coroutine[Any, Any, Result]) -> asyncio.Future[Result]:
        return asyncio.wrap_future(self._runtime.submit(work))
