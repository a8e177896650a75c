"""Prepares one model's requests, for HTTP and Python callers alike. Slow work runs off the event loop."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from copy import copy
from dataclasses import replace
from functools import partial
from typing import TypeVar

from deployments.client.engine_client import EngineLostError, EngineProfile, sum_metrics
from deployments.client.resumable import Dispatcher
from deployments.frontend.adapters.catalog import AdapterCatalog
from deployments.frontend.grammar_check import GrammarChecker
from deployments.frontend.grammars import schema_error, trial_grammar
from deployments.frontend.input_processor import InputProcessor
from deployments.frontend.output_processor import OutputProcessor
from deployments.frontend.request import Chat, GenerationRequest, Json
from deployments.frontend.stream import DeltaStream
from deployments.frontend.workers import Load, Workers
from engine_worker.checkpoints.served_adapter import Adapter
from engine_worker.images.decoding import EncodedImage
from engine_worker.trace.recorder import span

Result = TypeVar("Result")


class Frontend:
    """Not thread-safe: use it from one event loop."""

    def __init__(
        self,
        name: str,
        inputs: InputProcessor,
        dispatcher: Dispatcher,
        shows_timings: bool = False,
        adapters: AdapterCatalog | None = None,
    ) -> None:
        self.name = name
        self.inputs = inputs
        self.dispatcher = dispatcher
        self.engine = dispatcher.engine
        self.shows_timings = shows_timings
        self.workers = Workers("text", small_threads=4, large_threads=2)
        self._grammars = GrammarChecker()
        self.adapters = adapters
        self.adapter: Adapter | None = None

    async def for_model(self, name: str | None, tenant: str = "") -> "Frontend":
        """The frontend for a request's `model`. That of an adapter shares everything with its base's but the name."""
        if not (name and self.adapters and (adapter := await self.adapters.find(name, tenant))):
            return self
        own = copy(self)
        own.name, own.adapter = name, adapter
        return own

    async def accept(
        self, request_id: str, request: GenerationRequest, engine: EngineProfile, load: Load
    ) -> DeltaStream:
        """Raises `RequestError` for anything that the engine would refuse."""
        recorder = self.dispatcher.recorder

        def prepare(images: Sequence[EncodedImage]) -> list[OutputProcessor]:
            fetch_span.close()
            with span(recorder, request_id, "tokenization"):
                return self.inputs.prepare(request_id, request, engine.context, images)

        with ExitStack() as fetch_span:
            if urls := self.inputs.image_urls(request.prompt, engine.context):
                fetch_span.enter_context(span(recorder, request_id, "fetching images"))
            processors = await self._with_images(load, prepare, urls)
        if processors and processors[0].request.generation_config.grammar:
            with span(recorder, request_id, "grammar check"):
                await self._check_grammar(processors, load)
        for processor in processors if self.adapter else ():
            processor.request = replace(processor.request, adapter=self.adapter)
        return DeltaStream(processors, engine, self.dispatcher, await self.dispatcher.versions.get())

    async def tokenize(self, prompt: Chat | str, add_special_tokens: bool, load: Load) -> list[int]:
        work = partial(self.inputs.tokenize, prompt, add_special_tokens)
        return await self._with_images(load, work, self.inputs.image_urls(prompt))

    async def metrics(self) -> Json:
        if not (reports := await self.engine.metrics()):
            raise EngineLostError("No engine is running.")
        return sum_metrics(reports)

    async def _with_images(
        self, load: Load, work: Callable[[Sequence[EncodedImage]], Result], urls: list[str]
    ) -> Result:
        return await (self.inputs.image_loader.run(load, work, urls) if urls else self.workers.run(load, work, ()))

    async def _check_grammar(self, processors: list[OutputProcessor], load: Load) -> None:
        format = processors[0].format
        lark = await self.workers.run(load, trial_grammar, format)
        verdict = await self._grammars.check(load.tenant, lark or "")
        if verdict.fault:
            raise schema_error(format, verdict.fault)
        for processor in processors:
            processor.request = replace(processor.request, has_slow_grammar=verdict.is_slow)
