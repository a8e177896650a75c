"""Operations in which each result depends on the same column of its inputs. One definition serves every device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from tvm.relax.frontend import nn
from tvm.tirx.script import builder as T

from engine_worker.constants import GROUP
from engine_worker.kernels import ir
from engine_worker.kernels.activations import sigmoid_argument
from engine_worker.kernels.ir import Buffer, Expr, store
from engine_worker.kernels.parameters import Activation


class Lanes(Protocol):
    """A module that says how a device goes over a tensor: by single values, or by vectors of them."""

    def for_each(self, rows: Expr, width: int, body: Callable[[Expr, Expr], None]) -> None:
        """Calls `body(row, column)`."""

    def at(self, column: Expr) -> Expr:
        """The index of the values that begin at this column."""

    def spread(self, value: Expr) -> Expr: ...

    def times_sigmoid(self, x: Expr, argument: Expr) -> Expr: ...


@dataclass(frozen=True)
class ElementwiseOps:
    lanes: Lanes

    def scaled(self, x: nn.Tensor, factor: nn.Tensor) -> nn.Tensor:
        """`factor` has one value."""
        return ir.call(scale, (self.lanes,), [x, factor], x.shape)

    def gated(self, gate: nn.Tensor, x: nn.Tensor, activation: Activation) -> nn.Tensor:
        """`activation(gate) * x`."""
        return ir.call(apply_gate, (self.lanes, activation), [gate, x], x.shape)

    def soft_cap(self, x: nn.Tensor, cap: float) -> nn.Tensor:
        """Replaces `x` with `cap * tanh(x / cap)`."""
        return ir.update(soft_cap, (self.lanes, cap), [x])

    def join(self, a: nn.Tensor, b: nn.Tensor, tokens: nn.Tensor, into: nn.Tensor) -> nn.Tensor:
        """Puts two tensors of one width side by side, and then a group of columns that each hold the row's token."""
        return ir.update(join_columns, (self.lanes,), [a, b, tokens, into])

    def split(self, joined: nn.Tensor) -> tuple[nn.Tensor, ...]:
        """Undoes `join`."""
        rows, width = joined.shape
        half = (rows, (width - GROUP) // 2), "float32"
        return ir.call_for_several(split_columns, (self.lanes,), [joined], [half, half, ((rows,), "int32")])


def scale(lanes: Lanes, x: Buffer, factor: Buffer, out: Buffer) -> None:
    _fill(lanes, out, lambda at: x[at] * lanes.spread(factor[0]))


def apply_gate(lanes: Lanes, activation: Activation, gate: Buffer, x: Buffer, out: Buffer) -> None:
    _fill(lanes, out, lambda at: lanes.times_sigmoid(gate[at], sigmoid_argument(activation, gate[at])) * x[at])


def soft_cap(lanes: Lanes, cap: float, x: Buffer) -> None:
    def capped(at: tuple[Expr, Expr]) -> Expr:
        # tanh(y) is 2 * sigmoid(2 * y) - 1.
        return lanes.times_sigmoid(lanes.spread(T.float32(2 * cap)), x[at] * T.float32(2 / cap)) - T.float32(cap)

    _fill(lanes, x, capped)


def join_columns(lanes: Lanes, a: Buffer, b: Buffer, tokens: Buffer, out: Buffer) -> None:
    width = int(a.shape[1])

    def body(row: Expr, column: Expr) -> None:
        for first, source in ((0, a), (width, b)):
            store(out, [row, lanes.at(first + column)], source[row, lanes.at(column)])
        with ir.when(column < GROUP):
            store(out, [row, lanes.at(2 * width + column)], lanes.spread(T.Cast("float32", tokens[row])))

    lanes.for_each(a.shape[0], width, body)


def split_columns(lanes: Lanes, joined: Buffer, a: Buffer, b: Buffer, tokens: Buffer) -> None:
    width = int(a.shape[1])

    def body(row: Expr, column: Expr) -> None:
        for first, target in ((0, a), (width, b)):
            store(target, [row, lanes.at(column)], joined[row, lanes.at(first + column)])
        with ir.when(column == 0):
            store(tokens, [row], T.Cast("int32", joined[row, 2 * width]))

    lanes.for_each(a.shape[0], width, body)


def _fill(lanes: Lanes, out: Buffer, value: Callable[[tuple[Expr, Expr]], Expr]) -> None:
    def body(row: Expr, column: Expr) -> None:
        at = row, lanes.at(column)
        store(out, at, value(at))

    lanes.for_each(out.shape[0], int(out.shape[1]), body)
