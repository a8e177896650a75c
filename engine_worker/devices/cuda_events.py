"""CUDA events, and their times on the host's clock. Importing this needs the `cuda` extra."""

from collections.abc import Sequence
from time import monotonic_ns

from cuda.bindings import runtime

from engine_worker.compiler.cubins import checked


class CudaEvent:
    """Implements `Event`. Whatever the host learns of it narrows down when the GPU reached it."""

    def __init__(self, stream: runtime.cudaStream_t, spare_handles: list[runtime.cudaEvent_t]) -> None:
        self.handle = spare_handles.pop() if spare_handles else checked(runtime.cudaEventCreate())
        self._spare_handles = spare_handles
        self.not_before = monotonic_ns()
        self.not_after: int | None = None
        checked(runtime.cudaEventRecord(self.handle, stream))

    def __del__(self) -> None:
        if hasattr(self, "_spare_handles"):
            self._spare_handles.append(self.handle)

    def wait(self) -> None:
        if self.not_after is None:
            checked(runtime.cudaEventSynchronize(self.handle))
            self.not_after = monotonic_ns()

    def is_done(self) -> bool:
        if self.not_after is None:
            asked_at = monotonic_ns()
            if (reply := runtime.cudaEventQuery(self.handle))[0] == runtime.cudaError_t.cudaErrorNotReady:
                self.not_before = asked_at
                return False
            checked(reply)
            self.not_after = monotonic_ns()
        return True


class EventClock:
    """CUDA gives only the time between two events. This adds such times up, and keeps each sum within the event's
    bounds, so that the two clocks cannot drift apart.
    """

    def __init__(self) -> None:
        self._last: CudaEvent | None = None
        self._time = 0

    def times(self, events: Sequence[CudaEvent]) -> list[int]:
        latest = events[-1].not_after
        assert latest is not None
        times = []
        for event in events:
            last = self._last
            # An idle GPU reaches an event as soon as it is recorded.
            if last is not None and (last.not_after is None or last.not_after > event.not_before):
                self._time += round(1e6 * checked(runtime.cudaEventElapsedTime(last.handle, event.handle)))
            self._time = min(max(self._time, event.not_before), latest)
            self._last = event
            times.append(self._time)
        return times
