"""Writes a recording in the Trace Event Format. Times are whole microseconds from the trace's beginning."""

import itertools
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import msgspec

from deployments.cluster.directory import ShardName
from deployments.observability.traces.recording import Process, Recording, Span, transfers
from engine_worker.constants import LOAD_COUNTERS
from engine_worker.trace.records import FORWARD, StepRecord, TraceEvent
from engine_worker.trace.snapshot import prompt_id

Event = dict[str, Any]

EVENTS_AT_ONCE = 2000  # the ingress's streams wait while this many are encoded


def trace_file(recording: Recording) -> Iterator[bytes]:
    """Yields the file's content a part at a time."""
    timeline = _Timeline(recording)
    yield b'{"displayTimeUnit":"ms","otherData":' + msgspec.json.encode(timeline.about()) + b',"traceEvents":['
    events = timeline.events()
    comma = b""
    while batch := list(itertools.islice(events, EVENTS_AT_ONCE)):
        yield comma + msgspec.json.encode(batch)[1:-1]
        comma = b","
    yield b"]}"


class _Timeline:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._origin = min((_first_time(process) - process.offset for process in recording.processes), default=0)
        # Viewers need thread ids to be unique. A shard's lane of steps uses its pid, and other lanes get later numbers.
        self._pids = {process: pid for pid, process in enumerate(recording.processes, start=1)}
        self._next_ids = itertools.count(len(self._pids) + len(recording.missing) + 1)

    def about(self) -> dict[str, Any]:
        recording = self._recording
        return {
            "began": datetime.fromtimestamp((self._origin + recording.wall_clock_offset) / 1e9, UTC).isoformat(),
            "did_not_answer": [str(name) for name in recording.missing],
            "cut_short": [process.name for process in recording.processes if process.is_truncated],
            "clock_offsets_ms": {process.node: process.offset / 1e6 for process in recording.processes},
        }

    def events(self) -> Iterator[Event]:
        for process, pid in self._pids.items():
            yield from _metadata("process", _label(process.shard or process.name), pid, pid)
            if process.shard:
                yield from self._steps(process)
            yield from self._requests(process)
        for pid, name in enumerate(self._recording.missing, start=len(self._pids) + 1):
            yield from _metadata("process", f"{_label(name)} (did not answer)", pid, pid)
            # Viewers hide a process that has no events.
            yield {"name": "did not answer", "ph": "i", "s": "t", "ts": 0, "pid": pid, "tid": pid}
        yield from self._flows()

    def _time(self, process: Process, at: int) -> int:
        return max(0, at - process.offset - self._origin) // 1000

    def _steps(self, process: Process) -> Iterator[Event]:
        pid = self._pids[process]
        drafts = _drafts_by_step(process)
        spans = []
        for step in process.all_steps():
            tokens = _tokens_by_kind(step)
            outcome = {"unfinished": True} if step is process.running_step else drafts[step.number]
            spans.append(Span("", "step", step.began_at, step.at, _step_details(step) | outcome))
            for phase, end in step.timed_phases():
                name = " + ".join(sorted(tokens)) if phase.name == FORWARD else phase.name
                spans.append(Span("", name or phase.name, phase.at, end, {}))
        yield from self._lane(process, pid, "steps", spans, [])
        if any(step.collective_wait for step in process.steps.values()):
            counter = {"name": "waiting in collectives", "ph": "C", "pid": pid, "tid": pid}
            for step in process.steps.values():
                for at, wait in ((step.began_at, step.collective_wait or 0), (step.at, 0)):
                    yield counter | {"ts": self._time(process, at), "args": {"ms": wait / 1e6}}

    def _requests(self, process: Process) -> Iterator[Event]:
        def lane(request_id: str) -> str:
            # Attempts never overlap on an ingress, but an engine may still hold one when it gets the next.
            return request_id if process.shard else prompt_id(request_id)

        spans: dict[str, list[Span]] = defaultdict(list)
        instants: dict[str, list[TraceEvent]] = defaultdict(list)
        for span in itertools.chain(process.spans, process.step_spans(self._recording.is_about)):
            spans[lane(span.request_id)].append(span)
        for event in itertools.chain(process.instants, _interruptions(self._recording, process)):
            instants[lane(event.request_id)].append(event)
        for name in filter(self._recording.is_about, list(spans | instants)):
            yield from self._lane(process, next(self._next_ids), name, spans[name], instants[name])

    def _lane(
        self, process: Process, tid: int, name: str, spans: list[Span], instants: list[TraceEvent]
    ) -> Iterator[Event]:
        where = {"pid": self._pids[process], "tid": tid}
        yield from _metadata("thread", name, **where)
        ends: list[int] = []  # of the spans around this one
        for span in sorted(spans, key=lambda span: (span.start, -span.end)):
            start, end = self._time(process, span.start), self._time(process, span.end)
            while ends and ends[-1] <= start:
                ends.pop()
            # Clip to the enclosing span: a cancelled attempt ends just after its request does.
            ends.append(end := min([end, *ends[-1:]]))
            if end > start:
                yield {"name": span.name, "ph": "X", "ts": start, "dur": end - start, **where, "args": span.details}
        for event in instants:
            at = self._time(process, event.at)
            yield {"name": event.event, "ph": "i", "s": "t", "ts": at, **where, "args": event.details}

    def _flows(self) -> Iterator[Event]:
        """An arrow for each transfer, from the end of the sender's work to the end of the receiver's wait."""
        for group in self._recording.groups().values():
            for each in transfers(group):
                sent_at = self._time(each.sender, each.sent_at)
                received_at = self._time(each.receiver, each.received_at)
                if 0 < sent_at <= received_at:
                    flow = {"name": each.what, "cat": "step", "id": next(self._next_ids)}
                    sender, receiver = self._pids[each.sender], self._pids[each.receiver]
                    yield flow | {"ph": "s", "ts": sent_at - 1, "pid": sender, "tid": sender}
                    yield flow | {"ph": "f", "bp": "e", "ts": received_at - 1, "pid": receiver, "tid": receiver}


def _first_time(process: Process) -> int:
    """Spans of requests are cut off where the queried period begins. Steps are kept whole."""
    of_requests = [*(span.start for span in process.spans), *(event.at for event in process.instants), process.now]
    return min([max(process.since, min(of_requests)), *(step.began_at for step in process.all_steps())])


def _interruptions(recording: Recording, ingress: Process) -> Iterator[TraceEvent]:
    """Where a prompt lost its engine, and the attempt with which it went on, if one did."""
    interrupted: set[str] = set()
    for span in (span for span in ingress.spans if span.name == "attempt"):
        prompt = prompt_id(span.request_id)
        if prompt in interrupted and _has_run(recording, span):
            interrupted.remove(prompt)
            yield TraceEvent(span.start, span.request_id, "resume", {})
        if span.is_lost:
            interrupted.add(prompt)
            yield TraceEvent(span.end, span.request_id, "interrupt", {})


def _has_run(recording: Recording, attempt: Span) -> bool:
    if attempt.is_finished:
        return bool(attempt.details["steps"])
    return any(
        span.request_id == attempt.request_id for each in recording.processes if each.shard for span in each.spans
    )


def _drafts_by_step(leader: Process) -> dict[int, Counter[str]]:
    """The counts of drafted and accepted tokens, which the engine records just after each step."""
    steps = list(leader.steps.values())
    drafts = defaultdict[int, Counter[str]](Counter)
    for event in leader.instants:
        if event.event == "draft verification" and (done := bisect_right(steps, event.at, key=lambda step: step.at)):
            drafts[steps[done - 1].number].update(event.details)
    return drafts


def _tokens_by_kind(step: StepRecord) -> Counter[str]:
    tokens = Counter[str]()
    for chunk in step.chunks:
        tokens[chunk.kind] += chunk.tokens
    return tokens


def _step_details(step: StepRecord) -> dict[str, Any]:
    tokens = {f"{kind}_tokens": count for kind, count in _tokens_by_kind(step).items()}
    waited = {} if step.collective_wait is None else {"collective_wait_ms": step.collective_wait / 1e6}
    load = dict(zip(LOAD_COUNTERS, step.load, strict=True)) if step.load else {}
    return {"number": step.number, "batch_size": len(step.chunks), **tokens, **waited, **load}


def _label(name: str | ShardName) -> str:
    return f"{name.model} {name}" if isinstance(name, ShardName) else name


def _metadata(kind: str, name: str, pid: int, tid: int) -> Iterator[Event]:
    """Names a process or a thread, and has viewers sort it by its number."""
    yield {"name": f"{kind}_name", "ph": "M", "ts": 0, "pid": pid, "tid": tid, "args": {"name": name}}
    yield {"name": f"{kind}_sort_index", "ph": "M", "ts": 0, "pid": pid, "tid": tid, "args": {"sort_index": tid}}
