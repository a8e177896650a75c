"""Records one shard's steps, each as a series of phases. Without a recorder, it does nothing.

Reading the weights flushes the CPU's caches, so code that runs once a step costs many times what it would in a loop.
A step therefore only marks its phases with the device's events, and several steps' records are written together later.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from engine_worker.devices.device import Device, Event
from engine_worker.executor.load_counters import LoadCounters
from engine_worker.scheduling.step import Chunk, Step
from engine_worker.trace import EventTraceRecorder
from engine_worker.trace.records import FORWARD, ChunkRecord, Phase, StepRecord


class _Marked(NamedTuple):
    """A step whose times are not known yet."""

    step: Step
    phases: list[Phase]
    events: list[Event]  # its beginning, each phase's, and its end
    collective_wait: int | None
    load: np.ndarray | None  # filled once it has ended


class StepTrace:
    def __init__(self, recorder: EventTraceRecorder | None, device: Device) -> None:
        self._recorder = recorder
        self._device = device
        self.take_collective_wait: Callable[[], int | None] = int  # a shard with no peers waits for none
        self._busy = self._waiting = self._free_since = 0
        self._step: Step | None = None
        self._marked: deque[_Marked] = deque()

    def begin(self, step: Step) -> None:
        if self._recorder is not None:
            self._step = step
            self._events = [self._device.record()]
            self._phases: list[Phase] = []
            self._load: np.ndarray | None = None

    def enter(self, name: str, request_ids: list[str] | None = None) -> None:
        """Ends the previous phase and starts this one. The given requests also get it as a span in their own lanes."""
        if self._step is not None:
            self._events.append(self._device.record())
            self._phases.append(Phase(name, 0, request_ids or []))

    def enter_forward(self) -> None:
        """Starts the forward pass, which each request's lane shows as `prefill`, `decode` or `verify`."""
        self.enter(FORWARD)

    def count_load(self, counters: LoadCounters) -> None:
        if self._step is not None:
            self._load = counters.download()

    def end(self, event: Event) -> None:
        if self._step is not None:
            events = [*self._events, event]
            self._marked.append(_Marked(self._step, self._phases, events, self.take_collective_wait(), self._load))
            self._step = None

    def collect(self) -> None:
        """Records the steps that the device has finished. It never waits."""
        while self._recorder is not None and self._marked and self._marked[0].events[-1].is_done():
            step, phases, events, wait, load = self._marked.popleft()
            measured = self._device.times(events), wait, None if load is None else load.tolist()
            self._recorder.defer(partial(self._write, self._recorder, step, phases, *measured))

    def seconds(self) -> tuple[float, float]:
        """The time spent in steps so far: (computing, waiting for other shards). Thread-safe."""
        if self._recorder is not None:
            self._recorder.flush()
        return self._busy / 1e9, self._waiting / 1e9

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
        chunks = [ChunkRecord(chunk.request_id, _kind(chunk), chunk.start, len(chunk.tokens)) for chunk in step.chunks]
        record = StepRecord(ended, step.number, step.submitted_at, self._free_since, began, wait, chunks, phases, load)
        ids = [chunk.request_id for chunk in chunks]
        for phase in phases:
            if phase.request_ids and phase.request_ids == ids:
                phase.request_ids = None  # means all of the step's requests, and takes less memory
        recorder.steps.add(record)
        waited = record.waited()
        self._busy += ended - began - waited
        self._waiting += waited
        self._free_since = ended


def _kind(chunk: Chunk) -> str:
    return "prefill" if not chunk.is_decode else "decode" if len(chunk.tokens) == 1 else "verify"
