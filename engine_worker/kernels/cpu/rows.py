"""Kernels that work on one row at a time."""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm.tirx.script import builder as T

from engine_worker.constants import GROUP, TILE
from engine_worker.kernels.cpu.formats import Format
from engine_worker.kernels.cpu.loops import light_parallel
from engine_worker.kernels.cpu.vectors import Sums, fma, lanes, parallel, reduce, splat
from engine_worker.kernels.ir import Buffer, Expr, in_order, index, let, loop, store, when
from engine_worker.kernels.layouts import WeightBlock


@contextmanager
def _each_group(columns: int, start: Expr = 0) -> Iterator[Expr]:
    """Loops over these columns of a row, and yields the index of each group as a vector."""
    with loop(columns // GROUP) as group:
        yield lanes(start + group * GROUP, GROUP)


def embed(format: Format, first_token: int, scale: float, tokens: Buffer, matrix: Buffer, out: Buffer) -> None:
    with parallel(out.shape[0]) as row, loop(matrix.shape[1]) as group:
        token = let(index(tokens[row]) - first_token)
        store(out, [row, lanes(group * GROUP, GROUP)], splat(0.0, GROUP))
        with when(T.And(token >= 0, token < matrix.shape[0] * TILE)), loop(GROUP) as position:
            weight = format.unpack(WeightBlock(matrix, token // TILE, group), token % TILE, position)
            store(out, [row, group * GROUP + position], weight * scale)


def fill_rows(tokens: Buffer, table: Buffer, x: Buffer) -> None:
    with loop(x.shape[0]) as row, when(tokens[row] < 0), _each_group(int(x.shape[1])) as at:
        store(x, [row, at], table[-1 - index(tokens[row]), at])


def prepare(format: Format, x: Buffer, inputs: Buffer) -> None:
    """Puts activations in the form that the matmul reads."""

    def task(row: Expr) -> None:
        with loop(inputs.shape[1]) as group:
            format.store_input(x[row, lanes(group * GROUP, GROUP)], inputs, row, group)

    light_parallel(x.shape[0], x.shape[0], task)


def prepare_normed(format: Format, epsilon: float, x: Buffer, weight: Buffer, inputs: Buffer) -> None:
    """`prepare`, after an RMS norm."""

    def task(row: Expr) -> None:
        scale = inverse_rms(x, row, 0, int(weight.shape[0]), epsilon)
        with loop(inputs.shape[1]) as group:
            at = lanes(group * GROUP, GROUP)
            format.store_input(x[row, at] * scale * weight[at], inputs, row, group)

    light_parallel(x.shape[0], x.shape[0], task)


def normalize(width: int, epsilon: float, weightless: int, x: Buffer, weight: Buffer, *rest: Buffer) -> None:
    """After the parts that have weights, it norms `weightless` more. `rest` is any residual, and the output."""
    *addends, out = rest
    weighted = int(weight.shape[0])
    normed = weighted + weightless * width

    def task(row: Expr) -> None:
        with loop(weighted // width) as part:
            scale = inverse_rms(x, row, part * width, width, epsilon)
            with _each_group(width, part * width) as at:
                store(out, [row, at], in_order([x[row, at] * scale * weight[at], *(each[row, at] for each in addends)]))
        with loop(weightless) as part:
            scale = inverse_rms(x, row, weighted + part * width, width, epsilon)
            with _each_group(width, weighted + part * width) as at:
                store(out, [row, at], x[row, at] * scale)
        with _each_group(int(x.shape[1]) - normed, normed) as at:
            store(out, [row, at], x[row, at])

    light_parallel(x.shape[0], x.shape[0], task)


def layer_norm(epsilon: float, x: Buffer, weight: Buffer, bias: Buffer, out: Buffer) -> None:
    count = int(x.shape[1])
    with parallel(x.shape[0]) as row:
        total = Sums([[splat(0.0, GROUP)]])
        with _each_group(count) as at:
            total[0, 0] = total[0, 0] + x[row, at]
        mean = let(splat(reduce("fadd", total[0, 0]) / T.float32(count), GROUP))
        with _each_group(count) as at:
            store(out, [row, at], x[row, at] - mean)
        scale = inverse_rms(out, row, 0, count, epsilon)
        with _each_group(count) as at:
            store(out, [row, at], fma(out[row, at] * scale, weight[at], bias[at]))


def inverse_rms(x: Buffer, row: Expr, start: Expr, count: int, epsilon: float) -> Expr:
    squares = Sums([[splat(0.0, GROUP)]])
    with _each_group(count, start) as at:
        values = let(x[row, at])
        squares[0, 0] = fma(values, values, squares[0, 0])
    mean = reduce("fadd", squares[0, 0]) / T.float32(count)
    return let(splat(T.float32(1) / T.sqrt(mean + T.float32(epsilon)), GROUP))


def take_rows(x: Buffer, rows: Buffer, out: Buffer) -> None:
    with loop(out.shape[0]) as row, _each_group(int(out.shape[1])) as at:
        store(out, [row, at], x[index(rows[row]), at])


def copy(x: Buffer, out: Buffer) -> None:
    with parallel(out.shape[0]) as row, _each_group(int(out.shape[1])) as at:
        store(out, [row, at], x[row, at])


def sum_parts(parts: Buffer, out: Buffer) -> None:
    def task(row: Expr) -> None:
        with _each_group(int(out.shape[1])) as at:
            store(out, [row, at], in_order(parts[rank, row, at] for rank in range(int(parts.shape[0]))))

    light_parallel(out.shape[0], out.shape[0], task)
