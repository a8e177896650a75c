"""How a GPU does elementwise work: a value for each thread. It implements `Lanes`."""

from collections.abc import Callable

from tvm.tirx.script import builder as T

from engine_worker.kernels.gpu.threads import launch
from engine_worker.kernels.ir import Expr, ceil_div, let, when

THREADS = 256


def for_each(rows: Expr, width: int, body: Callable[[Expr, Expr], None]) -> None:
    with launch(THREADS, rows, ceil_div(width, THREADS)) as (thread, row, part):
        column = let(part * THREADS + thread)
        with when(column < width):
            body(row, column)


def at(column: Expr) -> Expr:
    return column


def spread(value: Expr) -> Expr:
    return value


def times_sigmoid(x: Expr, argument: Expr) -> Expr:
    return let(x / (T.float32(1) + T.exp(-argument)))
