"""The operations of a mixture of experts.

A row has `top_k` choices, and choice `n` of row `r` is numbered `r * top_k + n`. Each expert's choices are listed in
`members`, and those lists are cut into items of work. No result depends on a choice's place in its list.
"""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple

from tvm.relax.frontend import nn

from engine_worker.constants import MAX_STEP_TOKENS
from engine_worker.coord import ShardCoord
from engine_worker.kernels.ir import Buffer, Expr, Shape, index, let
from engine_worker.kernels.mixture import Mixture

if TYPE_CHECKING:
    from engine_worker.kernels.operations import Norm, Paging


class ExpertOps(ABC):
    """Each kind of device has a subclass."""

    @abstractmethod
    def mix(
        self,
        x: nn.Tensor,
        logits: nn.Tensor,
        mixture: Mixture,
        paging: "Paging",
        counters: nn.Tensor,
        *,
        norm: "Norm",
        shared: nn.Tensor | None,
        scale: float,
        residual: nn.Tensor | None,
        over: ShardCoord,
    ) -> nn.Tensor:
        """`(the weighted experts of norm(x) + shared * its gate) * scale + residual`. It adds to `LOAD_COUNTERS`."""


class Item(NamedTuple):
    """Consecutive members of one of this rank's experts. The last row of `work` begins with the number of items."""

    expert: Expr
    first: Expr
    size: Expr

    @classmethod
    def at(cls, work: Buffer, number: Expr) -> "Item":
        return cls(*(let(index(work[number, field])) for field in range(len(cls._fields))))

    def choice(self, members: Buffer, n: Expr) -> Expr:
        return let(index(members[self.expert, self.first + n]))


def item_count(work: Buffer) -> Expr:
    return let(index(work[work.shape[0] - 1, 0]))


def route_types(mixture: Mixture, rows: Expr) -> list[tuple[Shape, str]]:
    """Of each row's experts, and of their weights. One more weight is for a shared expert."""
    return [((rows, mixture.routing.top_k), "int32"), ((rows, mixture.routing.top_k + 1), "float32")]


def work_types(mixture: Mixture, most_items: int) -> list[tuple[Shape, str]]:
    """Of `members` and `work`. A row chooses an expert at most once, so every list has room and no row is dropped."""
    return [((len(mixture.own), MAX_STEP_TOKENS), "int32"), ((most_items + 1, len(Item._fields)), "int32")]
