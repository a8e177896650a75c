"""Times our kernels and PyTorch's in one way: as replays of a CUDA graph, between events."""

import statistics
from collections.abc import Callable
from itertools import pairwise
from typing import Protocol, Self, TypeVar


class Event(Protocol):
    """As in PyTorch."""

    def synchronize(self) -> None: ...

    def elapsed_time(self, end: Self) -> float:
        """Milliseconds."""


AnyEvent = TypeVar("AnyEvent", bound=Event)


def time_replays(replay: Callable[[], object], record: Callable[[], AnyEvent], calls: int, repeats: int) -> dict:
    """The median time of one of the graph's calls, and the spread of the replays over that median."""
    events = []
    for _ in range(1 + repeats):  # the first is not timed, and keeps the GPU busy while the next is queued
        replay()
        events.append(record())
    events[-1].synchronize()
    times = [1000 * start.elapsed_time(end) / calls for start, end in pairwise(events)]
    median = statistics.median(times)
    return {"microseconds": round(median, 3), "spread": round((max(times) - min(times)) / median, 3)}
