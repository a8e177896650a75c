"""The one store of a process's trace. The timeline and MLC-LLM's dump are views of its snapshots."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec

from engine_worker.trace.mlc_view import CUSTOM, DEFAULT_CAPACITY, mlc_events, mlc_query
from engine_worker.trace.records import StepRecord, TraceBuffer, TraceEvent
from engine_worker.trace.snapshot import TraceQuery, TraceSnapshot, take_snapshot

BYTES_PER_EVENT = 160  # enough for a request id of 80 characters
MAX_DEFERRED = 16
# These come with every token, so they have a buffer of their own, where they cannot evict other events.
PER_TOKEN_EVENTS = {"detokenization", "proposal decode", "draft verification"}


class EventTraceRecorder:
    """Thread-safe. `dump_json` gives the newest `capacity` events."""

    def __init__(self, capacity: int = DEFAULT_CAPACITY) -> None:
        if capacity < 1:
            raise ValueError("a recorder needs room for at least one event")
        self._capacity = capacity
        size = max(capacity, DEFAULT_CAPACITY) * BYTES_PER_EVENT
        self.events, self.token_events, self.steps = (TraceBuffer(size) for _ in range(3))
        self.running_step: Callable[[], StepRecord | None] = lambda: None  # a shard's `StepTrace` sets it
        self._deferred: deque[Callable[[], None]] = deque()
        self._flushing = threading.Lock()

    def add_event(self, request_id: str | Sequence[str], event: str) -> None:
        """Records one event, with one timestamp, for each request. `start x` and `finish x` make a span."""
        record(self, request_id, event, **{CUSTOM: True})

    def dump_json(self) -> str:
        """In MLC-LLM's format."""
        return msgspec.json.encode(mlc_events(self.snapshot(mlc_query(self._capacity)), self._capacity)).decode()

    def snapshot(self, query: TraceQuery, node: str = "") -> TraceSnapshot:
        running = self.running_step()  # first, so that a step that ends meanwhile is not missed
        self.flush()
        return take_snapshot(self.events, self.token_events, self.steps, running, query, node)

    def defer(self, write: Callable[[], None]) -> None:
        """Calls `write` later, in a batch, and before anything is read."""
        self._deferred.append(write)
        if len(self._deferred) >= MAX_DEFERRED:
            self.flush()

    def flush(self) -> None:
        with self._flushing:
            while self._deferred:
                self._deferred.popleft()()


def record(recorder: EventTraceRecorder | None, request_id: str | Sequence[str], event: str, **details: Any) -> None:
    """Does nothing if tracing is off."""
    if recorder is not None:
        now = time.monotonic_ns()
        is_per_token = event.removeprefix("start ").removeprefix("finish ") in PER_TOKEN_EVENTS
        for each in [request_id] if isinstance(request_id, str) else request_id:
            (recorder.token_events if is_per_token else recorder.events).add(TraceEvent(now, each, event, details))


@contextmanager
def span(recorder: EventTraceRecorder | None, request_id: str | Sequence[str], name: str) -> Iterator[None]:
    record(recorder, request_id, f"start {name}")
    try:
        yield
    finally:
        record(recorder, request_id, f"finish {name}")
