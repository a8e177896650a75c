"""What a model's caches weigh. Libraries are keyed by the code that models import, so this file imports nothing."""

from dataclasses import astuple, dataclass


@dataclass(frozen=True)
class CacheCost:
    """The bytes that each kind of cache takes on a shard."""

    token: int = 0  # in the layers with full attention
    window_token: int = 0  # in those with a sliding window
    state: int = 0  # for one sequence, in the recurrent ones

    def __add__(self, other: "CacheCost") -> "CacheCost":
        return CacheCost(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def of(self, tokens: int, window_tokens: int, states: int) -> int:
        return tokens * self.token + window_tokens * self.window_token + states * self.state
