"""Latent attention, in which each head's keys and values are linear in one latent that all the heads share.

They are never computed. A query is instead carried into the latent's space by the transpose of its head's key matrix,
and the head's value matrix is applied to the weighted sum of latents. So a token's only key is its latent and then
the rotated part that all heads share, and its only value is the same latent.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm.relax.frontend import nn

from engine_worker.kernels.heads import Heads
from engine_worker.kernels.ir import Buffer, Expr, let
from engine_worker.kernels.parameters import Matrix

if TYPE_CHECKING:
    from engine_worker.kernels.operations import Norm, Paging


class LatentOps(ABC):
    """Each kind of device has a subclass."""

    @abstractmethod
    def attend(
        self,
        queries: nn.Tensor,
        projected: nn.Tensor,
        heads: Heads,
        cache: nn.Tensor,
        paging: "Paging",
        *,
        norm: "Norm",
        is_interleaved: bool,
        key_up: Matrix,
        value_up: Matrix,
    ) -> nn.Tensor:
        """Like `Ops.attend`. The two matrices have a part for each head, and are not quantized.

        `queries` begins with each head's plain and rotated dimensions. `projected` ends with the latent, which `norm`
        is for, and the key's rotated dimensions. RoPE pairs neighbours if it `is_interleaved`, and otherwise halves.
        """


@dataclass(frozen=True)
class Rotation:
    """RoPE, a pair at a time. A pair's results are stored side by side, as no score depends on the order."""

    pairs: int
    is_interleaved: bool

    def turned(self, table: Buffer, x: Buffer, row: Expr, first: Expr, pair: Expr) -> list[Expr]:
        """The rotated dimensions begin at column `first`."""
        columns = (2 * pair, 2 * pair + 1) if self.is_interleaved else (pair, self.pairs + pair)
        a, b = (let(x[row, first + column]) for column in columns)
        cos, sin = (let(table[row, at + pair]) for at in (0, self.pairs))
        return [let(a * cos - b * sin), let(b * cos + a * sin)]
