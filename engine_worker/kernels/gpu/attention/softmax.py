"""One warp's running softmax over 16 queries, on tensor cores.

Each segment of keys starts a fresh state, and segments are folded from left to right. A key that a query does not see
leaves its state exactly as it was. So a query's bits depend neither on the queries beside it, nor on whether its
segments were computed by one thread block or by several.

Lane `4 * g + t` holds queries g and g + 8, which are called its two halves.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tvm.tirx.script import builder as T

from engine_worker.kernels.gpu import ptx
from engine_worker.kernels.gpu.attention.work import Split
from engine_worker.kernels.gpu.floats import FLOAT32
from engine_worker.kernels.gpu.ptx import CHUNK
from engine_worker.kernels.gpu.threads import WARP, barrier, fill, fma, own_items, unrolled
from engine_worker.kernels.ir import LOG2_E, MASKED, Buffer, Expr, let, local, store

HIDDEN = -3e38  # the score of a key that is not seen. Scaled, it is still far below an empty state's peak.


class State(NamedTuple):
    """`sums[band, 2 * half + n]` is dimension `8 * band + 2 * t + n`, relative to 2 ** `peaks[half]`."""

    peaks: Buffer
    totals: Buffer
    sums: Buffer


@dataclass(frozen=True, eq=False)
class Fold:
    """Adds a value of one state to that of the state before it."""

    peak: Expr
    earlier_weight: Expr
    later_weight: Expr

    @classmethod
    def of(cls, earlier_peak: Expr, later_peak: Expr) -> "Fold":
        peak = let(T.max(earlier_peak, later_peak))
        return cls(peak, ptx.exp2(earlier_peak - peak), ptx.exp2(later_peak - peak))

    def __call__(self, earlier: Expr, later: Expr) -> Expr:
        return fma(earlier, self.earlier_weight, later * self.later_weight)


class Segment:
    """A `State` that takes one tile of keys at a time. Its methods are told where in shared memory to read."""

    def __init__(self, split: Split, shared: Buffer, lane: Expr) -> None:
        self._split = split
        self._shared = shared
        self._lane = lane
        self._key_bands = split.key_tile // 8
        self._scores = local(self._key_bands, 4)
        self.bands = split.dimensions // 8
        self.peaks, self.totals, self.sums = local(2), local(2), local(self.bands, 4)
        self.clear()

    def clear(self) -> None:
        fill(self.peaks, MASKED)
        fill(self.totals, 0)
        fill(self.sums, 0)

    def score(self, queries: Expr, keys: Expr) -> None:
        fill(self._scores, 0)
        with unrolled(self._split.heads.size // 32) as part:
            a = self._load_queries(queries, part)
            with unrolled(self._key_bands) as band:
                b = self._load_keys(keys, band, part)
                with unrolled(2) as n:
                    ptx.mma("float16", self._scores[band, 0], a[n, 0], b[n, 0])

    def score_together(self, queries: Expr, keys: Expr, warp: Expr, exchange: Expr) -> None:
        """The warps that have the same queries each score some of the keys, and then read all the scores."""

        def exchanged(band: Expr) -> Expr:
            return self._shared[exchange + (band * WARP + self._lane) * CHUNK]

        with own_items(self._key_bands, warp, self._split.parts) as band:
            sums = local(2, 4)  # two chains, so that one runs while the other waits
            fill(sums, 0)
            with unrolled(self._split.heads.size // 32) as part:
                a, b = self._load_queries(queries, part), self._load_keys(keys, band, part)
                with unrolled(2) as n:
                    ptx.mma("float16", sums[n, 0], a[n, 0], b[n, 0])
            FLOAT32.write(exchanged(band), [sums[0, n] + sums[1, n] for n in range(4)])
        barrier()
        with unrolled(self._key_bands) as band:
            ptx.move(self._scores[band, 0], exchanged(band), 4)

    def _load_queries(self, queries: Expr, part: Expr) -> Buffer:
        """A part is 32 dimensions."""
        lane, a = self._lane, local(2, 4, dtype="int32")
        with unrolled(2) as n:
            at = queries + lane % 16 * self._split.key_words + part * 16 + n * 8 + lane // 16 * CHUNK
            ptx.load_matrices(a[n, 0], self._shared[at])
        return a

    def _load_keys(self, keys: Expr, band: Expr, part: Expr) -> Buffer:
        lane, b = self._lane, local(2, 2, dtype="int32")
        at = keys + (band * 8 + lane % 8) * self._split.key_words + part * 16 + lane // 8 * CHUNK
        ptx.load_matrices(b[0, 0], self._shared[at])
        return b

    def mask(self, is_seen: Callable[[Expr, Expr], Expr]) -> None:
        """`is_seen` takes a half, and a key's place in the tile."""
        with unrolled(self._key_bands) as band, unrolled(4) as n:
            key = T.Cast("int32", band * 8 + self._lane % 4 * 2 + n % 2)
            store(self._scores, [band, n], T.Select(is_seen(n // 2, key), self._scores[band, n], T.float32(HIDDEN)))

    def weigh(self) -> None:
        """Turns the scores into weights, relative to the highest score so far."""
        scale = T.float32(LOG2_E * self._split.heads.score_scale)
        highest = local(1)
        with unrolled(2) as half:
            fill(highest, HIDDEN)
            with unrolled(self._key_bands) as band, unrolled(2) as n:
                store(highest, [0], T.max(highest[0], self._scores[band, 2 * half + n]))
            peak = let(T.max(self.peaks[half], ptx.across_lanes(T.max, highest[0], 4) * scale))
            decay = ptx.exp2(self.peaks[half] - peak)
            store(self.peaks, [half], peak)
            store(self.totals, [half], self.totals[half] * decay)
            with unrolled(self._key_bands) as band, unrolled(2) as n:
                weight = ptx.exp2(fma(self._scores[band, 2 * half + n], scale, -peak))
                store(self._scores, [band, 2 * half + n], weight)
                store(self.totals, [half], self.totals[half] + weight)
            with unrolled(self.bands) as band, unrolled(2) as n:
                store(self.sums, [band, 2 * half + n], self.sums[band, 2 * half + n] * decay)

    def add_values(self, values: Expr) -> None:
        """The weights of 16 keys already lie in the registers as `mma` wants its first operand."""
        lane = self._lane
        a, b = local(4, dtype="int32"), local(2, 2, dtype="int32")
        with unrolled(self._key_bands // 2) as part:
            with unrolled(4) as n:
                store(a, [n], ptx.pack("float16", *(self._scores[2 * part + n // 2, n % 2 * 2 + k] for k in range(2))))
            with unrolled(self.bands // 2) as pair:
                at = values + (part * 16 + lane % 16) * self._split.value_words + pair * 8 + lane // 16 * CHUNK
                ptx.load_matrices(b[0, 0], self._shared[at], transposed=True)
                with unrolled(2) as n:
                    ptx.mma("float16", self.sums[2 * pair + n, 0], a[0], b[n, 0])


class Folded:
    """The state of the segments so far. It is needed so seldom that its sums wait in shared memory."""

    def __init__(self, segment: Segment, own_quad: Callable[[Expr], Expr]) -> None:
        """`own_quad(band)` is where this thread may keep four floats."""
        self._segment = segment
        self._own_quad = own_quad
        self._peaks, self._totals = local(2), local(2)
        fill(self._peaks, MASKED)
        fill(self._totals, 0)
        with unrolled(segment.bands) as band:
            ptx.move(own_quad(band), segment.sums[band, 0], 4)  # zeros

    def absorb(self) -> None:
        """Adds the segment, and clears it for the next."""
        segment = self._segment
        folds = [Fold.of(self._peaks[half], segment.peaks[half]) for half in range(2)]
        for half, fold in enumerate(folds):
            total = ptx.across_lanes(operator.add, segment.totals[half], 4)  # each of a query's lanes has a part
            store(self._peaks, [half], fold.peak)
            store(self._totals, [half], fold(self._totals[half], total))
        with unrolled(segment.bands) as band:
            sums = enumerate(FLOAT32.read_quad(self._own_quad(band)))
            FLOAT32.write(self._own_quad(band), [folds[n // 2](each, segment.sums[band, n]) for n, each in sums])
        segment.clear()

    def result(self) -> State:
        """In the segment's registers."""
        sums = self._segment.sums
        with unrolled(self._segment.bands) as band:
            ptx.move(sums[band, 0], self._own_quad(band), 4)
        return State(self._peaks, self._totals, sums)
