"""What the threads of a thread block compute together, on 64-bit integers. Every thread must make each call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tvm.tirx.script import builder as T

from engine_worker.kernels.gpu.intrinsics import shuffle_xor
from engine_worker.kernels.gpu.sampling.keys import BAD_KEY, NO_KEY
from engine_worker.kernels.gpu.threads import WARP, barrier, shared, unrolled
from engine_worker.kernels.ir import Buffer, Expr, index, let, local, loop, store, when

THREADS = 256
WARPS = THREADS // WARP
LANE_BITS = (1, 2, 4, 8, 16)


def fold(combine: Callable[[Expr, Expr], Expr], start: int, count: int, value: Callable[[Expr], Expr]) -> Expr:
    """Within one thread."""
    total = local(1, dtype="int64")
    store(total, [0], index(start))
    with unrolled(count) as n:
        store(total, [0], combine(total[0], value(n)))
    return let(total[0])


class Block:
    def __init__(self, thread: Expr) -> None:
        self.thread = thread
        self._by_warp = shared(WARPS, dtype="int64")
        self._found = shared(2, dtype="int64")

    def max(self, count: int, value: Callable[[Expr], Expr]) -> Expr:
        """Of `count` values in each thread."""
        own = fold(T.max, NO_KEY, count, value)
        for lanes in LANE_BITS:
            own = let(T.max(own, shuffle_xor(own, lanes)))
        with self._from_warps(own):
            return fold(T.max, NO_KEY, WARPS, lambda warp: self._by_warp[warp])

    def sum(self, count: int, value: Callable[[Expr], Expr]) -> Expr:
        return self._prefix_sum(fold(lambda a, b: a + b, 0, count, value))[1]

    def rank(self, count: int, keys: Buffer, ranks: Expr, found: Callable[[Expr, Expr], None]) -> None:
        """Calls `found(rank, key)` in one thread, for the highest of the distinct keys."""

        def next_below(limit: Expr) -> Expr:
            return fold(T.max, NO_KEY, count, lambda n: T.Select(keys[n] < limit, keys[n], index(NO_KEY)))

        own = local(1, dtype="int64")
        store(own, [0], next_below(index(BAD_KEY)))
        with loop(ranks) as rank:
            best = self.max(1, lambda _: own[0])
            with when(self.thread == 0):
                found(rank, best)
            with when(own[0] == best):
                store(own, [0], next_below(best))

    def locate(self, count: int, masses: Buffer, wanted: Callable[[Expr], Expr]) -> tuple[Expr, Expr]:
        """The item at which a running sum reaches `wanted(total)`, and how much of the item that takes.

        Each thread holds `count` adjacent items. What is wanted is at least 1, and at most the total.
        """
        before, total = self._prefix_sum(fold(lambda a, b: a + b, 0, count, lambda n: masses[n]))
        left = local(1, dtype="int64")
        store(left, [0], T.max(T.min(wanted(total), total), index(1)) - before)
        with unrolled(count) as n:
            with when(T.And(left[0] > 0, left[0] <= masses[n])):
                store(self._found, [0], self.thread * count + n)
                store(self._found, [1], left[0])
            store(left, [0], left[0] - masses[n])
        barrier()
        return let(self._found[0]), let(self._found[1])

    def broadcast(self, value: Callable[[], Expr]) -> Expr:
        """Only one thread computes it, after all have come here."""
        barrier()
        with when(self.thread == 0):
            store(self._found, [0], value())
        barrier()
        return let(self._found[0])

    def _prefix_sum(self, own: Expr) -> tuple[Expr, Expr]:
        """The sum over the threads before this one, and over all."""
        before = index(0)
        for lanes in LANE_BITS:
            other = shuffle_xor(own, lanes)
            before = let(before + T.Select((self.thread & lanes) != 0, other, index(0)))
            own = let(own + other)

        def of_warps(warps: Expr) -> Expr:
            return fold(lambda a, b: a + b, 0, WARPS, lambda n: T.Select(n < warps, self._by_warp[n], index(0)))

        with self._from_warps(own):
            return let(before + of_warps(self.thread // WARP)), of_warps(index(WARPS))

    @contextmanager
    def _from_warps(self, value: Expr) -> Iterator[None]:
        with when(self.thread % WARP == 0):
            store(self._by_warp, [self.thread // WARP], value)
        barrier()
        yield
        barrier()
