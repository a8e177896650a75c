"""Breaks down one request's latency."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain
from typing import Any

from deployments.cluster.directory import ShardName
from deployments.observability.traces.intervals import Interval, coarsened, time_by_name
from deployments.observability.traces.loads import ms, shard_loads
from deployments.observability.traces.narrowing import by_reply
from deployments.observability.traces.parts import lane, parts
from deployments.observability.traces.recording import Process, Recording
from engine_worker.trace.records import TraceEvent

WATERFALL_RESOLUTION = 200  # spans shorter than the request's duration divided by this may be merged

EARLY_ENDS = {"failed": "It failed.", "refused": "It was refused.", "cancelled": "It was cancelled."}


class Explanation:
    """Its times are on the collector's clock."""

    def __init__(self, recording: Recording) -> None:
        """The recording must be of one request, and have its arrival."""
        self.recording = recording
        self.ingress, self.arrival = ingress, arrival = arrivals(recording)[0]
        self.start = arrival.at - ingress.offset
        self.end = max([arrival.at, *(span.end for span in ingress.spans)]) - ingress.offset
        self.parts = parts(recording, ingress, self.start, self.end)
        self.loads = [load for load in shard_loads(recording) if load.steps]
        slow = (load for load in self.loads if load.is_waited_for)
        slowest = max(slow, key=lambda load: load.held_up_ms, default=None)
        self.waited_for = slowest.name if slowest else None
        self.notes = list(_notes(recording, ingress))
        self.missing = [str(name) for name in _missed(recording, ingress)]


def arrivals(recording: Recording) -> list[tuple[Process, TraceEvent]]:
    return [(each, e) for each in recording.processes for e in each.instants if e.event == "receive request"]


def explain(recording: Recording) -> dict[str, Any] | None:
    """Explains the newest request in the recording, as JSON. None if no ingress has a record of its arrival."""
    if not (arrived := arrivals(recording)):
        return None
    _, arrival = max(arrived, key=lambda pair: pair[1].at - pair[0].offset)
    own = Explanation(by_reply(recording, [arrival.request_id])[arrival.request_id])
    start, end = own.start, own.end
    rows = {process.name: lane(own.recording, process, start, end) for process in own.recording.processes}
    return {
        "id": arrival.request_id,
        "client_id": arrival.details.get("client_id"),
        "started_at": (start + recording.wall_clock_offset) / 1e9,
        "duration_ms": ms(end - start),
        "is_finished": all(span.is_finished for span in own.ingress.spans),
        "parts": [{"name": name, "ms": ms(time)} for name, time in time_by_name(own.parts).items()],
        "lanes": [{"process": name, "spans": _waterfall(row, start, end)} for name, row in rows.items() if row],
        "shards": [asdict(load) for load in own.loads],
        "waited_for": own.waited_for,
        "early_end": _early_end(own.ingress),
        "notes": own.notes + (["Several requests had this id. This is the newest."] if len(arrived) > 1 else []),
        "missing": own.missing,
    }


def _missed(recording: Recording, ingress: Process) -> list[ShardName]:
    """The shards that did not answer, and that the request may have run on."""
    attempts = [span for span in ingress.spans if span.name == "attempt"]
    replicas = {span.details.get("replica") for span in attempts}
    leaders = [(each.shard.replica, event) for each in recording.processes if each.shard for event in each.instants]
    replicas |= {replica for replica, _ in leaders}
    # An attempt names its replica only when it ends, so one that no leader knows of may be on any.
    known = {event.request_id for _, event in leaders}
    could_be_anywhere = any(not span.is_finished and span.request_id not in known for span in attempts)
    shards = [name for name in recording.missing if isinstance(name, ShardName)]
    return [name for name in shards if could_be_anywhere or name.replica in replicas]


def _waterfall(row: list[Interval], start: int, end: int) -> list[dict[str, Any]]:
    if len(row) > WATERFALL_RESOLUTION:
        row = coarsened(row, (end - start) // WATERFALL_RESOLUTION, kept_apart="prefill")
    return [
        {"name": name, "start_ms": ms(since - start), "duration_ms": ms(until - since), "count": spans}
        for name, since, until, _, spans in row
    ]


def _notes(recording: Recording, ingress: Process) -> Iterator[str]:
    counts, sums = Counter[str](), Counter[str]()  # of events, and of the values in their details
    for event in chain(*(process.instants for process in recording.processes if process.shard)):
        counts[event.event] += 1
        sums.update({f"{event.event}: {name}": value for name, value in event.details.items()})
    if cached := sums["cache hit: tokens"]:
        yield f"Tokens found in the prefix cache: {cached}."
    if counts["preempt"]:
        yield f"Preemptions for lack of KV cache: {counts['preempt']}."
    if drafted := sums["request left engine: drafted"]:
        yield f"Drafted tokens accepted: {sums['request left engine: accepted']} of {drafted}."
    attempts = [span for span in ingress.spans if span.name == "attempt" and span.details.get("replica")]
    lost = Counter[str]()
    for attempt in attempts:
        if attempt.details["ending"] == "lost":
            lost[attempt.details["replica"]] += attempt.details["steps"]
    for replica, steps in lost.items():
        yield f"Replica {replica} was lost after {steps} of this request's steps, and its shards' records with it."
    if not _early_end(ingress) and not any(span.name in ("generate", "attempt") for span in ingress.spans):
        yield "It has not been sent to an engine: it was refused, or is still being prepared."


def _early_end(ingress: Process) -> str | None:
    """Why the request did not finish, if it has ended another way."""
    for event in ingress.instants:
        if event.event == "request ended early":
            return f"{EARLY_ENDS[event.details['state']]} {event.details['reason']}"
    return None
