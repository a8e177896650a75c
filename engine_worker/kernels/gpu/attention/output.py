"""Turns a query's weighted sums of values into its result."""

from collections.abc import Sequence

from tvm.tirx.script import builder as T

from engine_worker.kernels.gpu import ptx
from engine_worker.kernels.gpu.floats import Floats
from engine_worker.kernels.heads import Heads
from engine_worker.kernels.ir import LOG2_E, Buffer, Expr, let


class Output:
    def __init__(self, heads: Heads, floats: Floats, buffers: Sequence[Buffer]) -> None:
        """The buffers are any sinks, the projected rows if they have gates, and the result."""
        self._heads = heads
        self._floats = floats
        *self._inputs, self._out = buffers

    def write(self, row: Expr, head: Expr, dimension: Expr, sums: list[Expr], peak: Expr, total: Expr) -> None:
        """The sums are of adjacent dimensions. They and the total of the weights are relative to 2 ** `peak`."""
        heads = self._heads
        if heads.has_sinks:
            total = total + ptx.exp2(self._inputs[0][head] * T.float32(LOG2_E) - peak)
        inverse = let(T.float32(1) / total)
        values = [each * inverse for each in sums]
        column = head * heads.value_size + dimension
        if heads.is_gated:
            projected = self._inputs[-1]
            first = projected.shape[1] - heads.queries * heads.size + column
            values = [each / (T.float32(1) + T.exp(-projected[row, first + n])) for n, each in enumerate(values)]
        self._floats.write(self._out[row, column // self._floats.per_word], values)
