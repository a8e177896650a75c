"""How a CPU does elementwise work: a group of columns at a time. It implements `Lanes`."""

from collections.abc import Callable

from engine_worker.constants import GROUP
from engine_worker.kernels.cpu import vectors
from engine_worker.kernels.cpu.loops import light_parallel
from engine_worker.kernels.ir import Expr, let, loop

times_sigmoid = vectors.times_sigmoid


def for_each(rows: Expr, width: int, body: Callable[[Expr, Expr], None]) -> None:
    def task(row: Expr) -> None:
        with loop(width // GROUP) as group:
            body(row, let(group * GROUP))

    light_parallel(rows, rows, task)


def at(column: Expr) -> Expr:
    return vectors.lanes(column, GROUP)


def spread(value: Expr) -> Expr:
    return vectors.splat(value, GROUP)
