"""Attributes each moment of one request to the most specific activity at that time, on the collector's clock."""

from collections.abc import Iterable, Iterator
from itertools import chain

from deployments.observability.traces.intervals import Interval, flattened
from deployments.observability.traces.recording import Process, Recording, Span
from engine_worker.trace.snapshot import prompt_id

# Precedence of intervals, lowest first. Among a batch's prompts, one being computed outranks one that is waiting.
REQUEST, PAUSE, ATTEMPT, TRANSIT, ENGINE, QUEUE, STEP, PHASE = range(8)


def parts(recording: Recording, ingress: Process, start: int, end: int) -> list[Interval]:
    """Disjoint intervals that fill the request's time. The recording must be of that request alone."""
    return _within(start, end, chain([Interval("ingress", start, end, REQUEST)], _intervals(recording, ingress)))


def lane(recording: Recording, process: Process, start: int, end: int) -> list[Interval]:
    """What one process did for the request."""
    return _within(start, end, _lane(recording, process))


def _within(start: int, end: int, intervals: Iterable[Interval]) -> list[Interval]:
    return flattened(Interval(name, max(start, a), min(end, b), rank) for name, a, b, rank, _ in intervals)


def _intervals(recording: Recording, ingress: Process) -> Iterator[Interval]:
    leaders = [leader for replica in recording.groups() if (leader := recording.leader(replica))]
    events = [(leader, event) for leader in leaders for event in leader.instants]
    times = {(event.request_id, event.event): event.at - leader.offset for leader, event in events}
    steps_since = {event.request_id: leader.steps_since - leader.offset for leader, event in events}
    last_attempts: dict[str, Span] = {}  # each prompt's latest attempt
    for span in ingress.spans:
        start, end = span.start - ingress.offset, span.end - ingress.offset
        if span.name == "attempt":
            if last := last_attempts.get(prompt := prompt_id(span.request_id)):
                was_set_aside = last.details.get("ending") == "set_aside"
                pause = "waiting for the client" if was_set_aside else "waiting for an engine"
                yield Interval(pause, last.end - ingress.offset, start, PAUSE)
            last_attempts[prompt] = span
            yield Interval(_unrecorded_label(span), start, end, ATTEMPT)
            left_at = times.get((span.request_id, "request left engine"), end)
            yield Interval("delivery", left_at, end, TRANSIT)
            # After a loss, the router holds the next attempt until there is a replica.
            label = "waiting for an engine" if last and last.is_lost else "reaching the engine"
            if (added_at := times.get((span.request_id, "request added to engine"))) is not None:
                yield Interval(label, start, added_at, TRANSIT)
                if not span.is_lost:  # or a leader that outlived another shard would call the hang a pause
                    yield Interval("not on record", added_at, left_at, TRANSIT)
                    yield Interval("between steps", max(added_at, steps_since[span.request_id]), left_at, ENGINE)
            elif not span.is_finished and any(leader.is_stepping for leader in leaders):
                yield Interval(label, start, end, TRANSIT)  # an engine takes requests only between steps
        elif span.name != "generate":
            yield Interval(span.name, start, end, PHASE)
    open_attempts = {span.request_id: span.end - ingress.offset for span in ingress.spans if not span.is_finished}
    for leader in leaders:
        yield from _between_steps(leader)
        yield from _steps(recording, leader, open_attempts)
    for shard in recording.processes:
        yield from _phases(recording, shard)


def _unrecorded_label(attempt: Span) -> str:
    """The label for the part of an attempt that no engine has a record of."""
    if attempt.details.get("replica") is None:
        return "waiting for an engine"
    return "on a lost replica" if attempt.details["ending"] == "lost" else "not on record"


def _steps(recording: Recording, leader: Process, open_attempts: dict[str, int]) -> Iterator[Interval]:
    """The request's steps, each from when the leader submitted it until the leader had its result."""
    assert leader.shard is not None
    steps = [(step, step.at - leader.offset) for step in leader.all_steps()]
    # In a pipeline, the first stage works on steps that the leader has not begun.
    if first := recording.groups()[leader.shard.replica].get((0, 0)):
        known_until = max([leader.steps_since, *(step.submitted_at for step, _ in steps)])
        for step in (step for step in first.all_steps() if step.submitted_at > known_until):
            steps += [(step, open_attempts[id_]) for id_ in set(step.request_ids()) if id_ in open_attempts]
    for step, end in steps:
        if kinds := {chunk.kind for chunk in step.chunks if recording.is_about(chunk.request_id)}:
            name = "prefill" if "prefill" in kinds else max(kinds)
            if name != "prefill" and any(chunk.kind == "prefill" for chunk in step.chunks):
                name += " beside others' prefill"
            yield Interval(name, step.submitted_at - leader.offset, end, STEP)


def _phases(recording: Recording, shard: Process) -> Iterator[Interval]:
    """The phases of steps, other than the forward pass, that run for particular requests."""
    for step in shard.all_steps():
        for phase, end in step.timed_phases():
            if ids := step.request_ids() if phase.request_ids is None else phase.request_ids:
                name = phase.name if any(map(recording.is_about, ids)) else f"others' {phase.name}"
                yield Interval(name, phase.at - shard.offset, end - shard.offset, PHASE)


def _between_steps(process: Process) -> Iterator[Interval]:
    """Waiting in the queue, and drafting."""
    for span in process.spans:
        name = "preempted" if span.details.get("after_preemption") else span.name
        yield Interval(name, span.start - process.offset, span.end - process.offset, QUEUE)


def _lane(recording: Recording, process: Process) -> Iterator[Interval]:
    offset = process.offset
    if process.shard:
        yield from _between_steps(process)
        for span in process.step_spans(recording.is_about):
            yield Interval(span.name, span.start - offset, span.end - offset, STEP)
        return
    for span in process.spans:
        if span.name != "attempt":
            yield Interval(span.name, span.start - offset, span.end - offset, REQUEST)
        elif span.details.get("ending") == "lost":
            yield Interval(_unrecorded_label(span), span.start - offset, span.end - offset, ATTEMPT)
