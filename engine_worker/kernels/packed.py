"""Operations on whole inputs that are packed one after another. `ends` has the last row of each.

One definition serves every device.
"""

from dataclasses import dataclass

from tvm.relax.frontend import nn
from tvm.tirx.script import builder as T

from engine_worker.constants import GROUP, SECOND_SEGMENT
from engine_worker.kernels import ir
from engine_worker.kernels.elementwise import Lanes
from engine_worker.kernels.ir import Buffer, Expr, index, let, local, loop, store, when
from engine_worker.kernels.parameters import PoolingMode


def span_of(ends: Buffer, number: Expr) -> tuple[Expr, Expr]:
    """An input's first row, and how many it has."""
    first = let(T.Select(number > 0, index(ends[T.max(number - 1, index(0))]) + 1, index(0)))
    return first, let(index(ends[number]) + 1 - first)


@dataclass(frozen=True)
class PackedOps:
    lanes: Lanes

    def locate(self, tokens: nn.Tensor, ends: nn.Tensor, padding: int | None) -> tuple[nn.Tensor, ...]:
        """Each row's token without its segment, and its position.

        With a `padding` token, positions are RoBERTa's: they count from after its number, and skip it.
        """
        return ir.call_for_several(locate_rows, (self.lanes, padding), [tokens, ends], [(tokens.shape, "int32")] * 2)

    def add_places(
        self, x: nn.Tensor, tokens: nn.Tensor, positions: nn.Tensor, by_segment: nn.Tensor, by_position: nn.Tensor
    ) -> nn.Tensor:
        """Adds to each row the vectors of its segment and its position."""
        return ir.update(add_places, (self.lanes,), [tokens, positions, by_segment, by_position, x])

    def pool(self, x: nn.Tensor, ends: nn.Tensor, modes: tuple[PoolingMode, ...]) -> nn.Tensor:
        """A row for each input, with the result of each mode side by side."""
        return ir.call(pool_rows, (self.lanes, modes), [x, ends], (ends.shape[0], len(modes) * x.shape[1]))


def locate_rows(lanes: Lanes, padding: int | None, tokens: Buffer, ends: Buffer, ids: Buffer, out: Buffer) -> None:
    def body(row: Expr, column: Expr) -> None:
        with when(column == 0):
            first = local(1, dtype="int64")
            store(first, [0], index(0))
            with loop(ends.shape[0]) as number, when(index(ends[number]) < row):
                store(first, [0], index(ends[number]) + 1)
            store(ids, [row], tokens[row] % SECOND_SEGMENT)
            if padding is None:
                store(out, [row], T.Cast("int32", row - first[0]))
                return
            count = local(1, dtype="int32")
            store(count, [0], T.int32(0))
            with loop(row + 1 - first[0]) as back:
                store(count, [0], count[0] + T.Cast("int32", tokens[row - back] % SECOND_SEGMENT != padding))
            store(out, [row], T.Select(ids[row] == padding, T.int32(0), count[0]) + padding)

    lanes.for_each(tokens.shape[0], GROUP, body)


def add_places(
    lanes: Lanes, tokens: Buffer, positions: Buffer, by_segment: Buffer, by_position: Buffer, x: Buffer
) -> None:
    def body(row: Expr, column: Expr) -> None:
        at, segment = lanes.at(column), index(tokens[row] // SECOND_SEGMENT)
        store(x, [row, at], let(x[row, at] + by_segment[segment, at]) + by_position[index(positions[row]), at])

    lanes.for_each(x.shape[0], int(x.shape[1]), body)


def pool_rows(lanes: Lanes, modes: tuple[PoolingMode, ...], x: Buffer, ends: Buffer, out: Buffer) -> None:
    width = int(x.shape[1])

    def body(number: Expr, column: Expr) -> None:
        first, count = span_of(ends, number)
        length = let(T.Cast("float32", count))
        divisors = {"mean": length, "mean_sqrt_len_tokens": T.sqrt(length), "weightedmean": length * (length + 1) / 2}
        for part, mode in enumerate(modes):
            at = number, lanes.at(part * width + column)
            store(out, at, x[first + count - 1 if mode == "lasttoken" else first, lanes.at(column)])
            if mode in ("cls", "lasttoken"):
                continue
            with loop(count - 1) as step:
                value = x[first + 1 + step, lanes.at(column)]
                if mode == "weightedmean":
                    value = value * lanes.spread(T.Cast("float32", step + 2))
                store(out, at, T.max(out[at], value) if mode == "max" else out[at] + value)
            if mode in divisors:
                store(out, at, out[at] / lanes.spread(divisors[mode]))

    lanes.for_each(ends.shape[0], width, body)
