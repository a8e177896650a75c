"""Compares the shards of each group over the same steps, to find one that the others wait for."""

from collections import Counter
from dataclasses import dataclass
from statistics import median

from deployments.observability.traces.recording import Group, Process, Recording, transfers
from engine_worker.trace.records import EMBEDDING, FORWARD, RECEIVE, StepRecord

# Heads and layers do not always divide evenly, so a shard stands out only by this much more work than the others'.
NOTABLE_EXCESS = 0.5
NOTABLE_MS = 5


@dataclass
class ShardLoad:
    name: str
    model: str
    replica: str
    stage: int
    rank: int
    steps: int
    working_ms: float  # computing the model, or being late to start
    waiting_ms: float  # for other ranks and stages
    held_up_ms: float = 0  # its work beyond the median of the others'
    is_waited_for: bool = False


def shard_loads(recording: Recording) -> list[ShardLoad]:
    loads = []
    for replica, group in recording.groups().items():
        group_loads = _group_loads(group, recording.leader(replica))
        loads += group_loads
        for load in group_loads if len(group_loads) > 1 else []:
            usual = median(other.working_ms for other in group_loads if other is not load)
            load.held_up_ms = max(0, round(load.working_ms - usual, 3))
            is_slowest = load is max(group_loads, key=lambda each: each.working_ms)
            load.is_waited_for = is_slowest and load.held_up_ms > max(NOTABLE_EXCESS * usual, NOTABLE_MS)
    return loads


def _group_loads(group: Group, leader: Process | None) -> list[ShardLoad]:
    numbers = set.intersection(*(set(shard.steps) for shard in group.values()))
    sent = {(t.receiver, t.step): t.sent_at - t.sender.offset for t in transfers(group) if t.what == "activations"}
    working, waiting = Counter[Process](), Counter[Process]()
    for number in numbers:
        works = {shard: _work(shard.steps[number], shard.offset) for shard in group.values()}
        for (stage, _), shard in group.items():
            step = shard.steps[number]
            began, duration = works[shard]
            waiting[shard] += step.waited()
            if (waited := step.collective_wait) is None:
                # The host cannot time a GPU's collectives, so assume that each rank waits until the last has begun.
                waited = min(duration, max(works[peer][0] for at, peer in group.items() if at[0] == stage) - began)
                waiting[shard] += waited
            working[shard] += max(0, duration - waited)
            # A late start counts as work, because a shard that is starved of CPU loses much of its time waking up.
            if leader and (stage == 0 or (shard, number) in sent):
                # The leader runs the engine between steps, which must not count against its shard.
                free = (step.began_at if shard is leader else step.free_since) - shard.offset
                ready = max(free, step.submitted_at - leader.offset, sent.get((shard, number), free))
                if stage == 0:  # a GPU may have waited there for the leader's tokens
                    ready = max([ready, *(end - shard.offset for p, end in step.timed_phases() if p.name == RECEIVE)])
                working[shard] += max(0, began - ready)
    return [
        ShardLoad(shard.name, name.model, name.replica, *at, len(numbers), ms(working[shard]), ms(waiting[shard]))
        for at, shard in group.items()
        if (name := shard.shard)
    ]


def _work(step: StepRecord, offset: int) -> tuple[int, int]:
    """When the shard began to compute its part of the model, and for how long."""
    parts = [(phase.at, end) for phase, end in step.timed_phases() if phase.name in (EMBEDDING, FORWARD)]
    return (parts[0][0] if parts else step.at) - offset, sum(end - start for start, end in parts)


def ms(nanoseconds: int) -> float:
    return round(nanoseconds / 1e6, 3)
