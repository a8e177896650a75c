"""The records of every process of an application, decoded."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from deployments.cluster.directory import ShardName
from engine_worker.trace.records import FORWARD, GATHER, RECEIVE, SEND, StepRecord, TraceEvent
from engine_worker.trace.snapshot import TraceSnapshot, decode_event, decode_step, reply_id


@dataclass
class Span:
    request_id: str
    name: str
    start: int
    end: int
    details: dict[str, Any]

    @property
    def is_finished(self) -> bool:
        return "unfinished" not in self.details

    @property
    def is_lost(self) -> bool:
        """Whether it is an attempt whose replica died."""
        return self.details.get("ending") == "lost" and self.details.get("replica") is not None


class Ping(NamedTuple):
    """A reading of another process's clock, between two of our own."""

    asked_at: int
    reading: int
    answered_at: int


@dataclass(eq=False)
class Process:
    """Its times are on its own node's clock, which is `offset` ahead of the collector's."""

    name: str
    shard: ShardName | None
    node: str
    now: int
    since: int = 0
    is_truncated: bool = False
    steps_since: int = 0  # no step after this time is missing
    steps: dict[int, StepRecord] = field(default_factory=dict)  # by number
    running_step: StepRecord | None = None  # kept apart, since it has not sent or received all that it will
    is_stepping: bool = False  # even if not for the requests that were asked about
    spans: list[Span] = field(default_factory=list)
    instants: list[TraceEvent] = field(default_factory=list)
    pings: list[Ping] = field(default_factory=list)
    offset: int = 0

    @classmethod
    def read(cls, name: str | ShardName, snapshot: TraceSnapshot, pings: list[Ping]) -> Self:
        shard = name if isinstance(name, ShardName) else None
        process = cls(str(name), shard, snapshot.node, snapshot.now, snapshot.since, snapshot.is_truncated, pings=pings)
        process.steps_since = max(snapshot.since, snapshot.dropped_until)
        process.steps = {step.number: step for step in map(decode_step, snapshot.steps)}
        process.running_step, process.is_stepping = snapshot.running_step, snapshot.is_stepping
        started: dict[tuple[str, str], Span] = {}
        for entry in map(decode_event, snapshot.events):
            edge, _, what = entry.event.partition(" ")
            if edge == "start":
                span = Span(entry.request_id, what, entry.at, snapshot.now, entry.details | {"unfinished": True})
                process.spans.append(started.setdefault((entry.request_id, what), span))
            elif edge != "finish":
                process.instants.append(entry)
            elif begun := started.pop((entry.request_id, what), None):  # unless the buffer has dropped its start
                del begun.details["unfinished"]
                begun.end = entry.at
                begun.details |= entry.details
        return process

    def all_steps(self) -> list[StepRecord]:
        return [*self.steps.values(), *filter(None, [self.running_step])]

    def step_spans(self, is_wanted: Callable[[str], bool]) -> Iterator[Span]:
        """The phases of steps, as spans of their requests."""
        for step in self.all_steps():
            for span in _request_spans(step, is_wanted):
                if step is self.running_step and span.end == step.at:
                    span.details["unfinished"] = True
                yield span


Group = dict[tuple[int, int], Process]  # by stage and rank


@dataclass
class Recording:
    node: str  # the collector's
    wall_clock_offset: int  # the collector's wall clock minus its monotonic clock
    processes: list[Process]
    missing: list[str | ShardName] = field(default_factory=list)  # those that did not answer
    reply_ids: tuple[str, ...] = ()  # empty means all requests
    starting: list[ShardName] = field(default_factory=list)  # silent too, but they have nothing on record yet

    def is_about(self, request_id: str) -> bool:
        return not self.reply_ids or reply_id(request_id) in self.reply_ids

    def groups(self) -> dict[str, Group]:
        """The shards of each replica."""
        groups: dict[str, Group] = defaultdict(dict)
        for process in self.processes:
            if shard := process.shard:
                groups[shard.replica][shard.stage, shard.rank] = process
        return groups

    def leader(self, replica: str) -> Process | None:
        names = [*self.missing, *self.starting, *(process.shard for process in self.processes)]
        stages = [name.stage for name in names if isinstance(name, ShardName) and name.replica == replica]
        return self.groups()[replica].get((max(stages, default=0), 0))


def _request_spans(step: StepRecord, is_wanted: Callable[[str], bool]) -> Iterator[Span]:
    """A request's choices share one span."""
    for phase, end in step.timed_phases():
        if phase.name == FORWARD:
            passes: dict[tuple[str, str], dict[str, Any]] = {}
            for chunk in (chunk for chunk in step.chunks if is_wanted(chunk.request_id)):
                details = passes.setdefault((chunk.request_id, chunk.kind), {"step": step.number, "tokens": 0})
                details["tokens"] += chunk.tokens
                if chunk.kind == "prefill":
                    details.setdefault("from_token", chunk.start)
            yield from (Span(id_, kind, phase.at, end, details) for (id_, kind), details in passes.items())
        else:
            yield from (Span(id_, name, phase.at, end, {}) for id_, name in step.spans_of(phase) if is_wanted(id_))


class Transfer(NamedTuple):
    step: int
    what: str
    sender: Process
    sent_at: int
    receiver: Process
    received_at: int


def transfers(group: Group) -> Iterator[Transfer]:
    """The transfers between shards that both sides recorded. Each time is on its own process's clock."""
    for (stage, rank), receiver in group.items():
        sources = {
            RECEIVE: ("activations", [each for coord, each in group.items() if coord == (stage - 1, rank)]),
            GATHER: ("logits", [each for coord, each in group.items() if coord[0] == stage and each is not receiver]),
        }
        for number, step in receiver.steps.items():
            for phase, end in step.timed_phases():
                what, senders = sources.get(phase.name, ("", []))
                for sender in senders:
                    if (sent := sender.steps.get(number)) and sent.phases and sent.phases[-1].name == SEND:
                        yield Transfer(number, what, sender, sent.phases[-1].at, receiver, end)
