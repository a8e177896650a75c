"""What an engine takes over from the one that ran on the same group, before a shard was replaced."""

from dataclasses import dataclass

from engine_worker.scheduling.limits import Limits


@dataclass(frozen=True)
class Restart:
    limits: Limits  # free memory would now give others, but the replica has published these
    first_step: int  # traces match steps by number, and the survivors still hold those of the earlier engine
