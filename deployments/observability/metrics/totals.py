"""Running totals, in plain numbers that are cheap to add to and can be sent to another process."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

# In seconds, from 1 ms to 750 s.
BOUNDS = tuple(round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7.5))


@dataclass
class Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS) + 1))
    sum: float = 0

    def add(self, seconds: float, parts: int = 1) -> None:
        """Records `parts` observations that together took `seconds`."""
        self.counts[bisect_left(BOUNDS, seconds / parts)] += parts
        self.sum += seconds

    def __add__(self, other: Self) -> "Histogram":
        return Histogram([a + b for a, b in zip(self.counts, other.counts, strict=True)], self.sum + other.sum)


@dataclass
class Totals:
    """One model's counters and latency histograms, which only grow."""

    counts: Counter[str] = field(default_factory=Counter)
    first_token: Histogram = field(default_factory=Histogram)
    between_tokens: Histogram = field(default_factory=Histogram)
    queue: Histogram = field(default_factory=Histogram)
    duration: Histogram = field(default_factory=Histogram)
    by_tenant: Counter[str] = field(default_factory=Counter)  # under TENANT/NAME, for those of the keys file

    def count(self, tenant: str, counts: Mapping[str, int]) -> None:
        self.counts.update(counts)
        if tenant:
            self.by_tenant.update({f"{tenant}/{name}": count for name, count in counts.items()})

    def __add__(self, other: Self) -> "Totals":
        return Totals(**{name: own + getattr(other, name) for name, own in vars(self).items()})
