"""One copy of the model, which answers request bodies as the server would."""

import asyncio
import logging
import queue
from collections.abc import Generator, Iterable
from concurrent.futures import Future
from contextlib import closing

import msgspec

from deployments.batch.format import Answer, BatchRequest
from deployments.client.engine_client import EngineLostError
from deployments.embedded.runtime import EmbeddedRuntime
from deployments.ingress.responses import EXPECTED, error_and_status
from deployments.protocols.adapter import GenerationBody
from deployments.protocols.openai.requests import ChatRequest, CompletionRequest
from deployments.protocols.openai.responses_request import ResponsesRequest
from deployments.protocols.pooling.embeddings import EmbeddingRequest
from deployments.protocols.pooling.scores import RerankRequest, ScoreRequest
from deployments.settings.serve import ServeSettings
from engine_worker.errors import RequestError

logger = logging.getLogger(__name__)

ROUTES: dict[str, type[GenerationBody]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
    "/v1/responses": ResponsesRequest,
    "/v1/embeddings": EmbeddingRequest,
    "/v1/rerank": RerankRequest,
    "/v1/score": ScoreRequest,
}
MAX_WINDOW_BYTES = 2**28  # of the bodies that are under way


class Replica:
    def __init__(self, settings: ServeSettings) -> None:
        self._runtime = EmbeddedRuntime(settings, settings.device, enable_tracing=False)
        self._runtime.frontend.shows_timings = False
        sequences = self._runtime.engine.info.config.max_num_sequence or settings.sequences
        self.window = sequences + max(8, sequences // 4)  # a few wait in the engine, ready for the next free slot
        self._room = asyncio.Semaphore(self.window)

    def submit(self, url: str, body: bytes) -> Future[Answer]:
        """A bad request gets an answer too. Only `EngineLostError` is raised, since it is no request's fault."""
        return self._runtime.submit(self._answer(url, body))

    def close(self) -> None:
        self._runtime.close()

    async def _answer(self, url: str, body: bytes) -> Answer:
        try:
            async with self._room:
                kind = _route(url)
                reply = await kind.accept(body, await self._runtime.frontend_for(body), kind.new_id())
                return Answer(200, msgspec.json.encode(await reply.collect()))
        except EngineLostError:
            raise
        except Exception as error:
            if not isinstance(error, EXPECTED):
                logger.exception("A request to %r failed", url[:100])
            content, status = error_and_status(error)
            return Answer(status, msgspec.json.encode(content))


def answer_here(settings: ServeSettings, requests: Iterable[BatchRequest]) -> Generator[tuple[int, Answer]]:
    """Yields line numbers and answers as they come. Each request that ends makes room for the next."""
    running: dict[Future[Answer], tuple[int, int]] = {}
    ended: queue.SimpleQueue[Future[Answer]] = queue.SimpleQueue()
    held = 0

    def next_answer() -> tuple[int, Answer]:
        nonlocal held
        number, size = running.pop(future := ended.get())
        held -= size
        return number, future.result()

    with closing(Replica(settings)) as replica:
        try:
            for request in requests:
                running[future := replica.submit(request.url, request.body)] = request.number, len(request.body)
                future.add_done_callback(ended.put)
                held += len(request.body)
                while len(running) >= replica.window or held > MAX_WINDOW_BYTES:
                    yield next_answer()
            while running:
                yield next_answer()
        finally:
            for future in running:
                future.cancel()


def _route(url: str) -> type[GenerationBody]:
    """Azure's batch files leave out `/v1`."""
    if kind := ROUTES.get("/v1/" + url.strip("/").removeprefix("v1/")):
        return kind
    raise RequestError(f"The url {url[:100]!r} is not one of {', '.join(ROUTES)}.", "url", "invalid_url")
