"""Refines the states of open requests with what the engines hold. An ingress sees only their outputs."""

from collections.abc import Iterable, Mapping

from engine_worker.data.occupancy import Occupancy
from engine_worker.trace.snapshot import reply_id

# The states that each of the two gauges counts.
LEVELS = {"running": ("prefilling", "running"), "waiting": ("waiting", "preempted", "interrupted")}


def refined(states: Mapping[str, str], occupancies: Iterable[Occupancy]) -> dict[str, str]:
    """`states` is by reply id."""
    running: set[str] = set()
    preempted: set[str] = set()
    for engine in occupancies:
        running.update(map(reply_id, engine.running))
        preempted.update(map(reply_id, engine.preempted))

    def state_of(id_: str, state: str) -> str:
        if id_ in running:
            return "running" if state == "running" else "prefilling"
        return "preempted" if id_ in preempted else state

    return {id_: state_of(id_, state) for id_, state in states.items()}
