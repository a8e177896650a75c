"""The event trace of one process."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import tvm_ffi

import engine_worker.native  # noqa: F401


@tvm_ffi.register_object("shardserve.EventTraceRecorder")
class EventTraceRecorder(tvm_ffi.Object):
    """A thread-safe log that keeps the newest `capacity` events."""

    def __init__(self, capacity: int = 100_000) -> None:
        self.__ffi_init__(capacity)

    def add_event(self, request_id: str | Sequence[str], event: str) -> None:
        """Records one event, with one timestamp, for each request. `start x` and `finish x` make a span."""
        self._add_event([request_id] if isinstance(request_id, str) else request_id, event)

    def dump_json(self) -> str:
        """Chrome trace events: requests in first-seen order, each in time order."""
        return str(self._dump_json())


def mark(recorder: EventTraceRecorder | None, request_id: str | Sequence[str], event: str) -> None:
    """Records an event, unless tracing is off."""
    if recorder is not None and request_id:
        recorder.add_event(request_id, event)


@contextmanager
def span(recorder: EventTraceRecorder | None, request_id: str | Sequence[str], name: str) -> Iterator[None]:
    mark(recorder, request_id, f"start {name}")
    try:
        yield
    finally:
        mark(recorder, request_id, f"finish {name}")
