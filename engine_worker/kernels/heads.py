"""What attention's kernels are told about a layer. It is plain data, so describing a model needs no compiler."""

from dataclasses import dataclass
from typing import NamedTuple

from engine_worker.constants import PAGE


class QueryScaling(NamedTuple):
    """Llama 4's: a query is multiplied by `1 + beta * log(1 + position // period)`."""

    beta: float
    period: int


@dataclass(frozen=True)
class Rope:
    """Turns each pair of dimensions by its frequency times the position, and multiplies it by `amplitude`."""

    frequencies: tuple[float, ...]
    amplitude: float = 1
    query_scaling: QueryScaling | None = None


@dataclass(frozen=True)
class Heads:
    """The attention heads of one layer on one shard. A projected row has their queries, keys, values and gates."""

    size: int
    queries_per_kv: tuple[int, ...]  # uneven where a KV head is shared with another shard
    rope: Rope | None
    score_scale: float
    window: int | None  # keys that a query sees, its own included; None for full attention
    has_sinks: bool = False  # each query head has one more score in its softmax, which belongs to no value
    is_gated: bool = False  # each result is multiplied by the sigmoid of a gate
    norms_values: bool = False  # by the norm of the query and key heads, but with no weights
    stores_kv: bool = True  # otherwise rows have no keys or values, and another layer has filled the cache
    latent: int | None = None  # if set, the one value is this many of the one key's dimensions, and RoPE has the rest

    @property
    def queries(self) -> int:
        return sum(self.queries_per_kv)

    @property
    def kv(self) -> int:
        return len(self.queries_per_kv)

    @property
    def value_size(self) -> int:
        return self.latent or self.size

    @property
    def page_shape(self) -> tuple[int, int, int]:
        """[KV head, keys or values, element]."""
        return self.kv, 1 if self.latent else 2, PAGE * self.size

    def integer_page_shape(self, bits: int) -> tuple[int, int, int]:
        """The same in 32-bit words, which hold levels of this many bits, and one for each token's scale."""
        return self.kv, 2, PAGE * (self.size * bits // 32 + 1)

    @property
    def stored_kv(self) -> int:
        return self.kv if self.stores_kv else 0

    @property
    def rotated(self) -> int:
        """How many of a head's dimensions RoPE rotates: the first, unless those are a latent."""
        return 2 * len(self.rope.frequencies) if self.rope else 0

    @property
    def scales_queries(self) -> bool:
        return bool(self.rope and self.rope.query_scaling)
