"""Records one shard's steps, each as a run of phases. Without a recorder, it does nothing."""

from collections.abc import Callable, Iterable
from time import monotonic_ns

from engine_worker.journal import FORWARD, Phase, Share, StepRecord
from engine_worker.scheduling.step import Chunk, Step
from engine_worker.trace import EventTraceRecorder


class StepTrace:
    def __init__(self, recorder: EventTraceRecorder | None, wait_for_device: Callable[[], None]) -> None:
        self._recorder, self._wait_for_device = recorder, wait_for_device
        self.take_collective_wait: Callable[[], int | None] = int  # a shard with no peers waits for none
        self.busy = self.waiting = 0  # nanoseconds inside steps so far
        self._free_since = 0
        self._step: Step | None = None
        self._open: dict[str, list[str]] = {}  # the present phase's spans, with their request ids

    def begin(self, step: Step) -> None:
        if self._recorder is not None:
            self._step, self._began_at = step, monotonic_ns()
            self._shares = [Share(c.request_id, _kind(c), c.start, len(c.tokens)) for c in step.chunks]
            self._phases: list[Phase] = []
            self._counts: dict[str, int] = {}

    def enter(self, name: str, request_ids: Iterable[str] = ()) -> None:
        """Ends the phase before. The requests that are named get a span of this one in their own lanes."""
        if self._step is not None:
            ids = list(dict.fromkeys(request_ids))
            at, is_all = self._switch({name: ids} if ids else {}), ids == [share.request_id for share in self._shares]
            self._phases.append(Phase(name, at, None if is_all else ids))

    def enter_forward(self) -> None:
        """The model's pass, which is `prefill`, `decode` or `verify` to each request."""
        if self._step is not None:
            kinds: dict[str, dict[str, None]] = {}
            for share in self._shares:
                kinds.setdefault(share.kind, {})[share.request_id] = None
            self._phases.append(Phase(FORWARD, self._switch({kind: list(ids) for kind, ids in kinds.items()}), []))

    def count(self, **counts: int) -> None:
        """Figures to show on the present step."""
        if self._step is not None:
            self._counts |= counts

    def end(self) -> None:
        if (step := self._step) is not None and self._recorder is not None:
            now = self._switch({})
            times = step.submitted_at, self._free_since, self._began_at, self.take_collective_wait()
            record = StepRecord(now, step.number, *times, self._shares, self._phases, self._counts)
            self._recorder.journal.add(record)
            waited = record.waited()
            self.busy, self.waiting = self.busy + now - self._began_at - waited, self.waiting + waited
            self._step, self._free_since = None, now

    def _switch(self, spans: dict[str, list[str]]) -> int:
        assert self._recorder is not None
        self._wait_for_device()  # so that a phase lasts as long as the device's work, rather than as queueing it
        for name in reversed(self._open):
            self._recorder.add_event(self._open[name], "finish " + name)
        for name, ids in spans.items():
            self._recorder.add_event(ids, "start " + name)
        self._open = spans
        return monotonic_ns()


def _kind(chunk: Chunk) -> str:
    return "prefill" if not chunk.is_decode else "decode" if len(chunk.tokens) == 1 else "verify"
