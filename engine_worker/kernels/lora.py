"""What LoRA adapters add to a matmul. Rows of one adapter go through its weights together, each with its own sums."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

from tvm.relax.frontend import nn
from tvm.tirx.script import builder as T

from engine_worker.constants import BAND_FIELDS
from engine_worker.kernels.ir import Buffer, Expr, index, let
from engine_worker.kernels.lora_slots import LoraSlots
from engine_worker.kernels.parameters import Matrix


class LowRankKernels(Protocol):
    """A module with a device's two kernels."""

    def shrink(self, inputs: nn.Tensor, matrix: Matrix, bands: nn.Tensor, down: nn.Tensor, scales: nn.Tensor) -> Any:
        """Multiplies prepared inputs with `down` and `scales`. The result is only for `expand`."""

    def expand(self, parts: "TileParts", scale: float, tensors: list[nn.Tensor]) -> list[nn.Tensor]:
        """Takes that result, the bands, `scales`, `up` and any bias. Gives what the matmul takes as its bias."""


@dataclass(frozen=True)
class TileParts:
    """Which part each tile of a matrix belongs to."""

    parts: tuple[int, ...]

    def of(self, tile: Expr) -> Expr:
        if all(part == number % 2 for number, part in enumerate(self.parts)):
            return let(tile % 2)
        value = index(self.parts[0])
        for number in range(1, len(self.parts)):
            if self.parts[number] != self.parts[number - 1]:
                value = T.Select(tile >= number, index(self.parts[number]), value)
        return let(value)


class Band:
    """Rows of one adapter, which begin at an entry of the table. At most entries none begins, and `rows` is 0."""

    def __init__(self, bands: Buffer, entry: Expr) -> None:
        self._bands, self._entry = bands, let(entry)
        _, self.slot, self.rows = (let(index(bands[self._entry, n])) for n in range(BAND_FIELDS))

    def row(self, number: Expr) -> Expr:
        return let(index(self._bands[self._entry + number, 0]))

    def has(self, scales: Buffer, block: Expr, part: Expr) -> Expr:
        """Whether its adapter has this block of ranks."""
        return T.And(self.slot >= 0, scales[T.max(self.slot, 0), block, part, 0] != T.float32(0))


@dataclass(frozen=True)
class Adapters:
    matrices: Mapping[Matrix, tuple[TileParts, list[nn.Tensor]]]
    bands: Mapping[str, nn.Tensor]  # by the name of a row count, since only some rows go through the last matmuls

    @classmethod
    def of(cls, slots: Sequence[LoraSlots], weights: Mapping[Any, nn.Tensor], bands: Sequence[nn.Tensor]) -> Self:
        matrices = {
            each.matrix: (TileParts(tuple(part for part, _ in each.tiles)), [weights[one] for one in each.tensors])
            for each in slots
        }
        return cls(matrices, {table.shape[0].name: table for table in bands})

    def biases(
        self, kernels: LowRankKernels, inputs: nn.Tensor, matrix: Matrix, bias: list[nn.Tensor], scale: float
    ) -> list[nn.Tensor]:
        """What makes a matmul add `scale` times the product with each row's adapter, and any bias."""
        parts, (down, scales, up) = self.matrices[matrix]
        bands = self.bands[inputs.shape[0].name]
        shrunk = kernels.shrink(inputs, matrix, bands, down, scales)
        return kernels.expand(parts, scale, [shrunk, bands, scales, up, *bias])
