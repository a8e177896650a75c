"""What a kit checks and measures."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class AttentionCase(NamedTuple):
    streams: int
    rows: int  # of each stream, which are its last
    keys: int

    def __str__(self) -> str:
        kind = "decode" if self.rows == 1 else f"prefill of {self.rows}"
        return f"{kind}, {self.streams} x {self.keys} keys"


class Workload(NamedTuple):
    """As in `shardserve bench`."""

    clients: int
    shared_prefix: int
    own_prompt: int
    output: int
    top_p: float | None = None  # None means greedy


class MatrixShape(NamedTuple):
    outputs: int
    inputs: int
    row_counts: tuple[int, ...]


@dataclass(frozen=True)
class Plan:
    # Both models are fields of config.json, over those of `tests/support/tiny.py`.
    checked_model: dict[str, Any]
    checked_formats: tuple[str, ...]
    two_rank_formats: tuple[str, ...]
    sanitized_formats: tuple[str, ...]
    prompt_tokens: int  # of the checks

    measured_model: dict[str, Any]
    measured_formats: tuple[str, ...]
    workloads: dict[str, Workload]
    matrices: dict[str, MatrixShape]
    other_tiles: tuple[tuple[Any, ...], ...]  # the fields of each `Tile` that is tried besides the shipped ones
    attention_cases: tuple[AttentionCase, ...]

    rotated_bytes: int  # a timing takes turns with this much data, so that none of it stays in the L2 cache
    least_calls: int  # in a timed graph
    repeats: int
    total_s: int  # for all the stages

    def copies(self, size: int) -> int:
        """Of some data of this many bytes, to take turns with."""
        return -(-self.rotated_bytes // size)

    def calls(self, copies: int) -> int:
        """Whole turns, so that a replay does not begin with what the one before ended with."""
        return copies * -(-self.least_calls // copies)

    @property
    def heads(self) -> tuple[int, int, int]:
        """The measured model's query heads, KV heads and head size."""
        model = self.measured_model
        return model["num_attention_heads"], model["num_key_value_heads"], model["head_dim"]
