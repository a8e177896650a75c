"""Records one shard's steps, each as a series of phases. Without a recorder, it does nothing.

Reading the weights flushes the CPU's caches, so code that runs once a step costs many times what it would in a loop.
A step therefore only marks its phases with the device's events, and several steps' records are written together later.
"""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from engine_worker.devices.device import Device, Event
from engine_worker.executor.load_counters import LoadCounters
from engine_worker.scheduling.step import Chunk, Step
from engine_worker.trace import EventTraceRecorder
from engine_worker.trace.records import FORWARD, ChunkRecord, Phase, StepRecord


@dataclass(slots=True)
class _Marked:
    """A step whose times on the device are not known yet. Until they are, it has those of the host."""

    step: Step
    began_at: int
    phases: list[Phase]
    events: list[Event]  # its beginning, each phase's, and its end
    collective_wait: int | None = None
    load: np.ndarray | None = None  # filled once it has ended


class StepTrace:
    def __init__(self, recorder: EventTraceRecorder | None, device: Device) -> None:
        self._recorder = recorder
        self._device = device
        self.take_collective_wait: Callable[[], int | None] = int  # a shard with no peers waits for none
        self._totals = (0, 0, 0)  # time computing, time waiting, and the last step's end; replaced as one
        self._current: _Marked | None = None
        self._marked: deque[_Marked] = deque()
        if recorder is not None:
            recorder.running_step = self._running

    def begin(self, step: Step) -> None:
        if self._recorder is not None:
            self._current = _Marked(step, time.monotonic_ns(), [], [self._device.record()])

    def enter(self, name: str, request_ids: list[str] | None = None) -> None:
        """Ends the previous phase and starts this one. The given requests also get it as a span in their own lanes."""
        if (current := self._current) is not None:
            current.events.append(self._device.record())
            current.phases.append(Phase(name, time.monotonic_ns(), request_ids or []))

    def enter_forward(self) -> None:
        """Starts the forward pass, which each request's lane shows as `prefill`, `decode` or `verify`."""
        self.enter(FORWARD)

    def count_load(self, counters: LoadCounters) -> None:
        if self._current is not None:
            self._current.load = counters.download()

    def end(self, event: Event) -> None:
        if (current := self._current) is not None:
            current.events.append(event)
            current.collective_wait = self.take_collective_wait()
            self._marked.append(current)
            self._current = None

    def abandon(self) -> None:
        """Forgets a step that has failed, which would otherwise be shown as running for ever."""
        self._current = None

    def collect(self) -> None:
        """Records the steps that the device has finished. It never waits."""
        while self._recorder is not None and self._marked and self._marked[0].events[-1].is_done():
            done = self._marked[0]
            measured = self._device.times(done.events), done.collective_wait
            load = None if done.load is None else done.load.tolist()
            self._recorder.defer(partial(self._write, self._recorder, done.step, done.phases, *measured, load))
            self._marked.popleft()  # only now, so that a reader always finds the step in one place or the other

    def seconds(self) -> tuple[float, float]:
        """The time spent in steps so far, the running one too: (computing, waiting for other shards). Thread-safe."""
        running = self._running()
        busy, waiting, free_since = self._totals
        if running and running.free_since == free_since:  # or else it has just been counted
            waiting += (waited := running.waited())
            busy += running.at - running.began_at - waited
        return busy / 1e9, waiting / 1e9

    def _running(self) -> StepRecord | None:
        """The oldest step that is not on record yet, as if it ended now. Thread-safe."""
        if self._recorder is None:
            return None
        self._recorder.flush()
        free_since = self._totals[2]
        current = self._current
        if (marked := next(iter(self._marked.copy()), current)) is None:
            return None
        phases = marked.phases.copy()
        if self._device.is_asynchronous and FORWARD in (names := [phase.name for phase in phases]):
            del phases[names.index(FORWARD) + 1 :]  # the host is ahead of the device, and the pass takes longest
        phases = [Phase(phase.name, max(phase.at, free_since), phase.request_ids) for phase in phases]
        step, began = marked.step, max(marked.began_at, free_since)
        now = time.monotonic_ns()
        return StepRecord(now, step.number, step.submitted_at, free_since, began, None, _chunks(step), phases)

    def _write(
        self,
        recorder: EventTraceRecorder,
        step: Step,
        phases: list[Phase],
        times: list[int],
        wait: int | None,
        load: list[int] | None,
    ) -> None:
        began, *starts, ended = times
        for phase, start in zip(phases, starts, strict=True):
            phase.at = start
        busy, waiting, free_since = self._totals
        record = StepRecord(ended, step.number, step.submitted_at, free_since, began, wait, _chunks(step), phases, load)
        ids = [chunk.request_id for chunk in step.chunks]
        for phase in phases:
            if phase.request_ids and phase.request_ids == ids:
                phase.request_ids = None  # means all of the step's requests, and takes less memory
        recorder.steps.add(record)
        waited = record.waited()
        self._totals = busy + ended - began - waited, waiting + waited, ended


def _chunks(step: Step) -> list[ChunkRecord]:
    return [ChunkRecord(chunk.request_id, _kind(chunk), chunk.start, len(chunk.tokens)) for chunk in step.chunks]


def _kind(chunk: Chunk) -> str:
    return "prefill" if not chunk.is_decode else "decode" if len(chunk.tokens) == 1 else "verify"
