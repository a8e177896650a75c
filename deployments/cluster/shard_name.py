"""Which shard of an application one is."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ShardName:
    model: str
    replica: str
    stage: int
    rank: int

    def __str__(self) -> str:
        return f"replica {self.replica} stage {self.stage} rank {self.rank}"
