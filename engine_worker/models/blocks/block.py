"""The base of a model's blocks. Each describes itself, so that no other code depends on the architecture."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

import numpy as np

from engine_worker.constants import PAGE
from engine_worker.coord import ShardCoord
from engine_worker.errors import FixableError
from engine_worker.kernels.heads import Heads
from engine_worker.kernels.parameters import Matrix, Parameter, WeightSlice
from engine_worker.quantization.formats import Formats, Sensitivity

if TYPE_CHECKING:
    from engine_worker.kernels.operations import Ops


Rows: TypeAlias = Any  # activations: a tensor of the Relax function that is being built
CacheKind: TypeAlias = Literal["pages", "window_pages", "states"]  # each has its own pool of numbers


@dataclass(frozen=True)
class Scope:
    """Where a block is: under which name in the checkpoint, in which layer, and on which shard."""

    name: str
    hidden_size: int
    coord: ShardCoord
    formats: Formats
    layer: int = 0
    layers: int = 1

    def __truediv__(self, child: str) -> Self:
        return replace(self, name=f"{self.name}.{child}".lstrip("."))

    @property
    def weight(self) -> str:
        return f"{self.name}.weight"

    @property
    def bias(self) -> str:
        return f"{self.name}.bias"

    def matrix(
        self, *slices: WeightSlice, sensitivity: Sensitivity = Sensitivity.LOW, is_interleaved: bool = False
    ) -> Matrix:
        return Matrix(slices, self.formats.weights(sensitivity, (each.name for each in slices)), is_interleaved)


@dataclass(frozen=True)
class KvPages:
    """The keys and values that a block keeps for each token, in pages."""

    page_shape: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, heads: Heads, formats: Formats) -> Self:
        is_narrow = formats.kv_cache_dtype == "int8"
        if is_narrow and heads.latent:
            raise FixableError("latent attention has no cache of int8", "set kv_cache_dtype to auto")
        if formats.attends_in_integers and not heads.latent:
            return cls(heads.integer_page_shape(8 if is_narrow else 16), "int32")
        return cls(heads.page_shape, formats.cache_dtype)

    @property
    def bytes_per_token(self) -> int:
        return math.prod(self.page_shape) * np.dtype(self.dtype).itemsize // PAGE

    def shape(self, pages: int | str) -> tuple[Any, ...]:
        return pages, *self.page_shape


@dataclass(frozen=True)
class RecurrentState:
    """What a block keeps for each sequence, whatever its length."""

    size: int
    dtype: str = "float32"

    @property
    def bytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize

    def shape(self, slots: int | str) -> tuple[Any, ...]:
        return slots, self.size


class Block:
    """One rank's share of a part of a model. The constructor does the split, and names the tensors that it holds.

    Its parameters and inner blocks are whichever of its `members` have those types. Only `forward` needs TVM.
    """

    max_ranks: float = math.inf  # the most ranks that it can be split over
    cost = 0  # weights that a token is multiplied with, over all ranks. Stages are balanced by this.
    cache: KvPages | RecurrentState | None = None
    counts_load = False  # whether it adds to `ForwardContext.counters`
    shared_layer: int | None = None  # an earlier layer whose cache it reads, in place of one of its own
    heads: Heads | None = None  # a GPU checks its attention for these at start-up

    @property
    def window(self) -> int | None:
        """How many tokens back it reads its cache, if not all."""
        return self.heads.window if self.heads else None

    @property
    def adaptable(self) -> Sequence[Matrix]:
        """Its matrices that take LoRA adapters. They must be used only by `linear`, `mlp` and `attend`."""
        return ()

    @property
    def cache_kind(self) -> CacheKind:
        return "states" if isinstance(self.cache, RecurrentState) else "window_pages" if self.window else "pages"

    def members(self) -> Iterator[object]:
        """Its attributes, and the items of those that are lists."""
        for value in vars(self).values():
            yield from value if isinstance(value, list | tuple) else [value]

    def walk(self) -> Iterator["Block"]:
        yield self
        for inner in self.members():
            if isinstance(inner, Block):
                yield from inner.walk()


def parameters_of(blocks: Iterable[Block]) -> list[Parameter]:
    """Equal ones, such as a tied embedding and head, are listed once."""
    values = (value for block in blocks for inner in block.walk() for value in inner.members())
    return list(dict.fromkeys(value for value in values if isinstance(value, Parameter)))


@dataclass(frozen=True)
class ForwardContext:
    """The inputs of one step. `step_tables.py` and `state_tables.py` in `executor/` describe its tables."""

    ops: "Ops"
    runs: Rows
    page_table: Rows
    logits_indices: Rows
    crops: Rows  # the table of encoded image crops
    out: Rows
    caches: Mapping[Block, Rows]
    last_cached: Block | None  # the model's last block that reads a cache, if this shard has it
    saved: dict[str, Rows] = field(default_factory=dict)  # what an earlier block of this pass left for later ones
    # Only for a shard that has such layers.
    window_table: Rows = None
    state_tables: Sequence[Rows] = ()
    counters: Rows = None  # an int32 for each of `LOAD_COUNTERS`, which is 0 when the pass begins

    def for_block(self, block: Block) -> "ForwardContext":
        """A block with a window finds its own pages in `page_table`."""
        return replace(self, page_table=self.window_table) if block.window else self

    def needed_rows(self, block: Block, x: Rows) -> Rows:
        """After `last_cached` has read its cache, rows are independent, so only those that need logits go on."""
        return self.ops.take_rows(x, self.logits_indices) if block is self.last_cached else x


class DecoderBlock(Block, ABC):
    @abstractmethod
    def forward(self, context: ForwardContext, x: Rows) -> Rows: ...
