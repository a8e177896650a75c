"""Explains requests after they have ended, several at a time, and hands their spans to the SDK.

No request waits for any of this. When there is more than it can explain, a request's span goes out without children.
"""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar

from fastapi import FastAPI

from deployments.observability.metrics.request_log import RequestLog, RequestRecord
from deployments.observability.otlp.caller import RememberCaller, caller_context
from deployments.observability.otlp.provider import tracer_provider
from deployments.observability.otlp.spans import RequestSpan
from deployments.observability.traces.explanation import Explanation, arrivals
from deployments.observability.traces.narrowing import by_reply
from deployments.observability.traces.recording import Recording
from engine_worker.trace.snapshot import TraceQuery

logger = logging.getLogger(__name__)

PERIOD_S = 2  # each round calls every shard
MAX_WAITING = 1024
MAX_ROUND = 256
REST_FACTOR = 4  # explaining holds the GIL, which streams need, so it rests this many times as long as it worked
AGE_MARGIN_S = 10  # for the query's way to a shard
CLOSING_S = 2  # for the last explanations, and again for the collector

Result = TypeVar("Result")
Collect = Callable[[TraceQuery], Awaitable[Recording]]


class RequestExporter:
    """Not thread-safe: use it from one event loop."""

    def __init__(self, variables: dict[str, str], collect: Collect | None) -> None:
        """`collect` is None if tracing is off."""
        self._provider = tracer_provider(variables)
        self._tracer = self._provider.get_tracer("shardserve")
        self._collect = collect
        self._waiting: deque[RequestSpan] = deque()
        self._has_work, self._is_closing = asyncio.Event(), asyncio.Event()
        self._worker = asyncio.create_task(self._work())

    def attach(self, app: FastAPI, logs: list[RequestLog]) -> None:
        """Exports the requests that `app` serves and these logs record, until it shuts down."""
        app.add_middleware(RememberCaller)
        app.router.add_event_handler("shutdown", self.close)
        self.watch(logs)

    def watch(self, logs: list[RequestLog]) -> None:
        for log in logs:
            log.on_close = self._export

    def _export(self, record: RequestRecord) -> None:
        """Runs in the request's own context, as the request ends."""
        span = RequestSpan(self._tracer, caller_context(), record)
        if self._collect and span.is_sampled and record.state != "refused" and len(self._waiting) < MAX_WAITING:
            self._waiting.append(span)
            self._has_work.set()
        else:
            span.end()

    async def close(self) -> None:
        """Sends what it can in a few seconds. Later requests are not explained, and may not be sent."""
        self._is_closing.set()
        self._has_work.set()
        await asyncio.wait([self._worker], timeout=CLOSING_S)
        self._worker.cancel()
        self._collect = None
        while self._waiting:
            self._waiting.popleft().end()
        # The SDK's flush has no time limit, and the event loop's own threads would hold up the process's exit.
        (flushing := threading.Thread(target=self._provider.force_flush, daemon=True)).start()
        await asyncio.to_thread(flushing.join, CLOSING_S)

    async def _work(self) -> None:
        while self._waiting or not self._is_closing.is_set():
            await self._has_work.wait()
            await self._rest(PERIOD_S)
            spans = list(islice(self._waiting, MAX_ROUND))
            try:
                await self._explain(spans)
            except Exception:
                logger.exception("Some requests' spans go out without their explanations")
            for _ in spans:
                self._waiting.popleft().end()
            if not self._waiting and not self._is_closing.is_set():
                self._has_work.clear()

    async def _explain(self, spans: list[RequestSpan]) -> None:
        if not (spans and self._collect):
            return
        age_s = (time.time_ns() - min(span.began_at for span in spans)) / 1e9
        recording = await self._collect(TraceQuery(tuple(span.id for span in spans), max_age_s=age_s + AGE_MARGIN_S))
        on_record = [event.request_id for _, event in arrivals(recording)]
        recordings = await self._in_thread(by_reply, recording, on_record)
        for span in spans:
            if own := recordings.pop(span.id, None):
                span.add(await self._in_thread(Explanation, own))

    async def _in_thread(self, function: Callable[..., Result], *arguments: Any) -> Result:
        def timed() -> tuple[Result, float]:
            began = time.thread_time()
            return function(*arguments), time.thread_time() - began

        result, cpu_s = await asyncio.to_thread(timed)
        await self._rest(REST_FACTOR * cpu_s)
        return result

    async def _rest(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._is_closing.wait(), seconds)
