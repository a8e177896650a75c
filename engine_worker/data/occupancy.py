"""What an engine holds at one moment. It can be read during a step, which the engine's metrics cannot."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Occupancy:
    levels: dict[str, int]  # of sequences and of each pool, under their names in the metrics
    running: set[str]  # the requests that have a sequence in the batch
    preempted: set[str]  # those that had one, and now have none
