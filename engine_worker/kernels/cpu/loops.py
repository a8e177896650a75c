"""Splits a kernel's work into loops over threads and over tiles."""

from collections.abc import Callable, Sequence

from tvm.tirx.script import builder as T

from engine_worker.kernels.cpu.vectors import parallel
from engine_worker.kernels.ir import Expr, index, let, loop

FEW_ROWS = 2


def light_parallel(extent: Expr, rows: Expr, task: Callable[[Expr], None]) -> None:
    """A parallel loop over light work. With few rows it runs serially, which is faster than waking the threads."""
    with T.If(rows <= FEW_ROWS):
        with T.Then(), loop(extent) as number:
            task(number)
        with T.Else(), parallel(extent) as number:
            task(number)


def cover(count: Expr, sizes: Sequence[int], tile: Callable[[Expr, int], None], start: Expr = 0) -> None:
    """Calls `tile(first, size)` from `start` to `count`, with the largest sizes that fit. The last size must be 1."""
    done = index(start)
    for size in sizes:
        tiles = let((count - done) // size)
        with loop(tiles) as number:
            tile(let(done + number * size), size)
        done = let(done + tiles * size)


def in_pieces(count: int, size: int, piece: Callable[[Expr, int], None]) -> None:
    """Calls `piece(first, size)` over a count that is known at compile time. The last piece may be smaller."""
    whole, rest = divmod(count, size)
    if whole:
        with loop(whole) as number:
            piece(let(number * size), size)
    if rest:
        piece(index(whole * size), rest)


def vectors_per_pass(accumulators: int, height: int, vectors: int) -> int:
    """The largest divisor of `vectors` for which a tile of this height stays in registers."""
    return max(n for n in range(1, vectors + 1) if vectors % n == 0 and (n == 1 or n * height <= accumulators))
