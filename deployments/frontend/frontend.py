"""Prepares one model's requests, for HTTP and Python callers alike. Slow work runs off the event loop."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

from deployments.client.engine_client import EngineLostError, EngineProfile, sum_metrics
from deployments.client.resumable import Dispatcher
from deployments.frontend.grammars import check_grammar
from deployments.frontend.input_processor import InputProcessor
from deployments.frontend.output_processor import OutputProcessor
from deployments.frontend.request import Chat, GenerationRequest, Json
from deployments.frontend.stream import DeltaStream
from engine_worker.images.decoding import EncodedImage
from engine_worker.trace.recorder import span

Result = TypeVar("Result")


class Frontend:
    """Not thread-safe: use it from one event loop."""

    def __init__(self, name: str, inputs: InputProcessor, dispatcher: Dispatcher, shows_timings: bool = False) -> None:
        self.name = name
        self.inputs = inputs
        self.dispatcher = dispatcher
        self.engine = dispatcher.engine
        self.shows_timings = shows_timings
        self._text_workers = ThreadPoolExecutor(4, "text")
        self._grammar_workers = ThreadPoolExecutor(2, "schemas")  # so that a slow schema delays no plain request

    async def accept(self, request_id: str, request: GenerationRequest, engine: EngineProfile) -> DeltaStream:
        """Raises `RequestError` for anything that the engine would refuse."""
        recorder = self.dispatcher.recorder

        def prepare(images: Sequence[EncodedImage]) -> list[OutputProcessor]:
            fetch_span.close()
            with span(recorder, request_id, "tokenization"):
                return self.inputs.prepare(request_id, request, engine.context, images)

        with ExitStack() as fetch_span:
            if urls := self.inputs.image_urls(request.prompt, engine.context):
                fetch_span.enter_context(span(recorder, request_id, "fetching images"))
            processors = await self._with_images(prepare, urls)
        if processors and processors[0].request.generation_config.grammar:
            with span(recorder, request_id, "grammar check"):
                await asyncio.wrap_future(self._grammar_workers.submit(check_grammar, processors[0].format))
        return DeltaStream(processors, engine, self.dispatcher)

    async def tokenize(self, prompt: Chat | str, add_special_tokens: bool) -> list[int]:
        work = partial(self.inputs.tokenize, prompt, add_special_tokens)
        return await self._with_images(work, self.inputs.image_urls(prompt))

    async def metrics(self) -> Json:
        if not (reports := await self.engine.metrics()):
            raise EngineLostError("No engine is running.")
        return sum_metrics(reports)

    async def run_in_thread(self, function: Callable[..., Result], *args: Any) -> Result:
        return await asyncio.wrap_future(self._text_workers.submit(function, *args))

    async def _with_images(self, work: Callable[[Sequence[EncodedImage]], Result], urls: list[str]) -> Result:
        return await (self.inputs.image_loader.run(work, urls) if urls else self.run_in_thread(work, ()))
