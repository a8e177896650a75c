"""The operations of recurrent layers, and what their kernels share on every device.

A state goes through its tokens one at a time in float32, which is also how it is stored. So its bits do not depend on
where a chunk ends. `executor/state_tables.py` describes the tables.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from tvm.relax.frontend import nn
from tvm.tirx.script import builder as T

from engine_worker.constants import NO_STATE, SCAN_FIELDS
from engine_worker.kernels.delta_heads import DeltaHeads
from engine_worker.kernels.ir import LOG2_E, Buffer, Expr, index, let, loop, store, when
from engine_worker.kernels.parameters import Matrix, Vector

UNIT_EPSILON = 1e-6  # under the root that scales queries and keys to unit length, whatever the model's own epsilon
_ATANH_SERIES = tuple(1 / power for power in range(15, 0, -2))  # in the square, highest power first


class RecurrentOps(ABC):
    """Each kind of device has a subclass."""

    @abstractmethod
    def gated_delta(
        self,
        projected: nn.Tensor,
        heads: DeltaHeads,
        states: nn.Tensor,
        tables: Sequence[nn.Tensor],
        *,
        convolution: Vector,
        rates: Vector,
        norm: Vector,
        epsilon: float,
        out: Matrix,
    ) -> nn.Tensor:
        """Convolves the channels, takes the states through the gated delta rule, and norms and gates each head.

        `convolution` is [channel, tap], and `rates` has each head's `A_log`, and then each one's `dt_bias`.
        The result may be of a narrower type, so it is only for `take_rows`, and a `linear` with `out`.
        """


class Scan:
    """One chunk's rows."""

    def __init__(self, scans: Buffer, number: Expr) -> None:
        fields = [let(index(scans[number, n])) for n in range(SCAN_FIELDS)]
        self.first_row, self.source, self.first_segment, self.segments = fields

    def walk(self, segments: Buffer, advance: Callable[[Expr], None], save: Callable[[Expr], None]) -> None:
        """Calls `advance(row)` for each row, and `save(slot)` wherever the state is wanted."""
        with loop(self.segments) as number:
            at = let(self.first_segment + number)
            first = let(T.if_then_else(number == 0, self.first_row, index(segments[at - 1, 0])))
            with loop(index(segments[at, 0]) - first) as row:
                advance(let(first + row))
            with when(segments[at, 1] != NO_STATE):
                save(let(index(segments[at, 1])))


@dataclass(eq=False)
class Channels:
    """The convolution's inputs in one scan, for as many adjacent channels as a thread takes at once."""

    heads: DeltaHeads
    scan: Scan
    projected: Buffer
    states: Buffer
    at: Callable[[Expr], Expr]  # their index in a row whose channels begin at this column
    zero: Expr

    def read(self, token: Expr) -> Expr:
        """The token is counted from the chunk's first. Earlier ones are in the state."""
        remembered = self.states[self.scan.source, self._in_state(token)]
        earlier = T.if_then_else(self.scan.source == NO_STATE, self.zero, remembered)
        return let(T.if_then_else(token < 0, earlier, self.projected[self.scan.first_row + token, self.at(0)]))

    def save(self, segments: Buffer) -> None:
        """Puts the last inputs in each state that the scan saves."""
        ages = range(1 - self.heads.taps, 0)
        earlier = {age: self.read(index(age)) for age in ages}  # the first save may overwrite them
        with loop(self.scan.segments) as number:
            end, slot = (let(index(segments[self.scan.first_segment + number, n])) for n in range(2))
            with when(slot != NO_STATE):
                for age in ages:
                    token = let(end - self.scan.first_row + age)
                    value = self.projected[self.scan.first_row + T.max(token, index(0)), self.at(0)]
                    for other in ages:
                        value = T.Select(token == other, earlier[other], value)
                    store(self.states, [slot, self._in_state(age)], value)

    def _in_state(self, age: Expr) -> Expr:
        return self.at(self.heads.history_start + (self.heads.taps - 1 + age) * self.heads.channels)


def decay(rate: Expr, log_scale: Expr, exp2: Callable[[Expr], Expr]) -> Expr:
    """`exp(-exp(log_scale) * softplus(rate))`. The logarithm is a series, so that no host's libm changes the bits."""
    rate = let(rate)
    small = let(exp2(T.abs(rate) * -LOG2_E))
    ratio = let(small / (small + 2.0))  # log(1 + x) is 2 atanh(x / (2 + x))
    square = let(ratio * ratio)
    series = reduce(lambda total, coefficient: square * total + coefficient, _ATANH_SERIES)
    softplus = let((rate + T.abs(rate)) * 0.5 + ratio * series * 2.0)
    return exp2(let(exp2(log_scale * LOG2_E)) * softplus * -LOG2_E)
