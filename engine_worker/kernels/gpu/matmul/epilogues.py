"""What a matmul does with its sums.

A thread block takes strips of outputs in pairs, and a thread finishes the same four outputs of both strips. An
epilogue chooses the pairs, so that values which it must combine meet in one thread.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tvm.tirx.script import builder as T

from engine_worker.constants import STRIP, TILE
from engine_worker.kernels.activations import clamped, sigmoid_argument
from engine_worker.kernels.gpu.floats import FLOAT32, QUAD, Floats
from engine_worker.kernels.gpu.lanes import times_sigmoid
from engine_worker.kernels.gpu.threads import own_items
from engine_worker.kernels.ir import Buffer, Expr, let, when
from engine_worker.kernels.parameters import Activation


class Quad(NamedTuple):
    """Adjacent sums of one row."""

    output: Expr  # the first one's
    values: list[Expr]

    def plus(self, addends: Sequence[Buffer], row: Expr) -> "Quad":
        """An addend is a bias, or has a row for each row of the result."""
        values = self.values
        for addend in addends:
            terms = FLOAT32.read_quad(addend[(row, self.output)[-len(addend.shape) :]])
            values = [let(term + value) for term, value in zip(terms, values, strict=True)]
        return Quad(self.output, values)


class Epilogue(ABC):
    def strips(self, pair: Expr) -> tuple[Expr, Expr]:
        return 2 * pair, 2 * pair + 1

    @abstractmethod
    def finish(self, buffers: Sequence[Buffer], row: Expr, a: Quad, b: Quad) -> None:
        """`buffers` are the matmul's arguments after the matrix."""


@dataclass(frozen=True)
class Linear(Epilogue):
    """`activation(sum * scale + addends)`. Its buffers are the addends, and then the output."""

    floats: Floats
    scale: float = 1
    activation: Activation | None = None

    def finish(self, buffers: Sequence[Buffer], row: Expr, a: Quad, b: Quad) -> None:
        *addends, out = buffers
        for output, sums in (a, b):
            scaled = sums if self.scale == 1 else [value * T.float32(self.scale) for value in sums]
            values = Quad(output, scaled).plus(addends, row).values
            if self.activation:
                values = [_activated(self.activation, value) for value in values]
            _write(self.floats, out, row, output, values)


@dataclass(frozen=True)
class Gate(Epilogue):
    """`activation(a) * b`, for a matrix whose tiles alternate between a and b. Its buffers are as for `Linear`."""

    floats: Floats
    activation: Activation
    limit: float | None = None

    def strips(self, pair: Expr) -> tuple[Expr, Expr]:
        first = pair // 2 * 4 + pair % 2
        return first, first + 2

    def finish(self, buffers: Sequence[Buffer], row: Expr, a: Quad, b: Quad) -> None:
        *addends, out = buffers
        pairs = zip(a.plus(addends, row).values, b.plus(addends, row).values, strict=True)
        column = a.output // (2 * TILE) * TILE + a.output % TILE
        limited = (clamped(gate, up, self.limit) for gate, up in pairs)
        _write(self.floats, out, row, column, [_activated(self.activation, gate) * up for gate, up in limited])


def _write(floats: Floats, out: Buffer, row: Expr, column: Expr, values: list[Expr]) -> None:
    """Experts lie one after another in their matrix, and each has the whole width of the result."""
    floats.write(out[row, column // floats.per_word % out.shape[1]], values)


def _activated(activation: Activation, x: Expr) -> Expr:
    return times_sigmoid(x, sigmoid_argument(activation, x))


@dataclass(frozen=True, eq=False)
class Block:
    """The part of the result that one thread block computes. It may reach past the last pair."""

    rows: Expr  # that it really has
    input_row: Callable[[Expr], Expr]  # of its nth row
    output_row: Callable[[Expr], Expr]
    pairs: int
    first_pair: Expr
    end_pair: Expr  # of the matrix, or of one expert in it
    inputs: Buffer
    matrix: Buffer
    epilogue: Epilogue

    @classmethod
    def in_grid(
        cls, rows: int, pairs: int, down: Expr, across: Expr, inputs: Buffer, matrix: Buffer, epilogue: Epilogue
    ) -> "Block":
        """One of the blocks of this size that cover a whole matmul."""

        def row(n: Expr) -> Expr:
            return first_row + n

        first_row = let(down * rows)
        real_rows = let(T.min(inputs.shape[0] - first_row, rows))
        return cls(real_rows, row, row, pairs, let(across * pairs), matrix.shape[0], inputs, matrix, epilogue)

    def strip(self, number: Expr) -> Expr:
        """Which of the matrix's strips the block's strip of this number is. Past the end, the last pair repeats."""
        a, b = self.epilogue.strips(let(T.min(self.first_pair + number // 2, self.end_pair - 1)))
        return let(T.Select(number % 2 == 0, a, b))

    def finish(
        self, buffers: Sequence[Buffer], thread: Expr, threads: int, sums_at: Callable[[Expr, Expr], list[Expr]]
    ) -> None:
        """`sums_at(row, output)` gives four sums, by their place in the block."""
        quads = STRIP // QUAD
        with own_items(self.rows * self.pairs * quads, thread, threads) as item:
            row, pair, offset = let(item // (quads * self.pairs)), let(item // quads % self.pairs), item % quads * QUAD
            with when(self.first_pair + pair < self.end_pair):
                a, b = (
                    Quad(let(strip * STRIP + offset), sums_at(row, (2 * pair + n) * STRIP + offset))
                    for n, strip in enumerate(self.epilogue.strips(self.first_pair + pair))
                )
                self.epilogue.finish(buffers, let(self.output_row(row)), a, b)
