"""The records of a trace, which are steps and the events of requests, and the ring buffer that holds them.

Times are nanoseconds of the host's monotonic clock, which setting the date does not move.
"""

import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

import msgspec

ENTRY_OVERHEAD_BYTES = 48  # of a `bytes` object and its slot in the deque

# Names of phases. In the first two a shard only waits for what another shard sends in the third.
RECEIVE, GATHER, SEND = "receive", "gather logits", "send"
FORWARD, EMBEDDING = "forward", "embedding"


class TraceEvent(msgspec.Struct, array_like=True, gc=False):
    """`start x` and `finish x` make a span."""

    at: int
    request_id: str
    event: str
    details: dict[str, Any]


class ChunkRecord(msgspec.Struct, array_like=True, gc=False):
    """One sequence's part of a step."""

    request_id: str
    kind: str
    start: int
    tokens: int


class Phase(msgspec.Struct, array_like=True, gc=False):
    """A part of a step, which lasts until the next phase begins."""

    name: str
    at: int
    request_ids: list[str] | None  # None means all of the step's requests


class StepRecord(msgspec.Struct, array_like=True, gc=False):
    at: int  # its end
    number: int
    submitted_at: int  # on the leader's clock
    free_since: int  # the end of the step before
    began_at: int
    collective_wait: int | None  # None where the device cannot tell
    chunks: list[ChunkRecord]
    phases: list[Phase]
    load: list[int] | None = None  # `LOAD_COUNTERS`, on a shard with experts

    def timed_phases(self) -> Iterator[tuple[Phase, int]]:
        """Each phase with its end time."""
        return zip(self.phases, [*(phase.at for phase in self.phases[1:]), self.at], strict=False)

    def spans_of(self, phase: Phase) -> list[tuple[str, str]]:
        """The request id and name of each span that the phase makes. A request's choices share one."""
        if phase.name == FORWARD:
            return list(dict.fromkeys((chunk.request_id, chunk.kind) for chunk in self.chunks))
        ids = [chunk.request_id for chunk in self.chunks] if phase.request_ids is None else phase.request_ids
        return [(request_id, phase.name) for request_id in dict.fromkeys(ids)]

    def request_ids(self) -> list[str]:
        """A request's id appears once for each of its chunks, and once for each phase that names it."""
        return [each.request_id for each in self.chunks] + [i for each in self.phases for i in each.request_ids or ()]

    def waited(self) -> int:
        """The time spent waiting for other shards."""
        transfers = (end - phase.at for phase, end in self.timed_phases() if phase.name in (RECEIVE, GATHER, SEND))
        return sum(transfers) + (self.collective_wait or 0)


class TraceBuffer:
    """Thread-safe. Entries are kept encoded, so their size is known and the garbage collector has none to visit."""

    def __init__(self, capacity_bytes: int) -> None:
        self._entries: deque[bytes] = deque()
        self._free_bytes = capacity_bytes
        self._lock = threading.Lock()
        self.has_dropped = False

    def add(self, entry: TraceEvent | StepRecord) -> None:
        encoded = msgspec.msgpack.encode(entry)
        with self._lock:
            self._entries.append(encoded)
            self._free_bytes -= len(encoded) + ENTRY_OVERHEAD_BYTES
            while self._free_bytes < 0:
                self._free_bytes += len(self._entries.popleft()) + ENTRY_OVERHEAD_BYTES
                self.has_dropped = True

    def entries(self) -> list[bytes]:
        """Oldest first."""
        with self._lock:
            return list(self._entries)
