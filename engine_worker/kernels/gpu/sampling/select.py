"""A radix select for the cutoffs of top-k and top-p, which needs no sort.

Both are the point at which the likeliest tokens reach a wanted mass. For top-k, each token's mass is 1.
"""

from tvm.tirx.script import builder as T

from engine_worker.kernels.gpu.intrinsics import atomic_add32, atomic_add64, fetch, publish
from engine_worker.kernels.gpu.sampling import keys
from engine_worker.kernels.gpu.sampling.block import THREADS
from engine_worker.kernels.gpu.sampling.request import ITEMS, Request, for_each_segment
from engine_worker.kernels.gpu.threads import barrier, shared, unrolled
from engine_worker.kernels.ir import Buffer, Expr, index, let, local, store, when
from engine_worker.sampling.gpu_layout import BINS, SEGMENT, Field, Work

OWN_BINS = BINS // THREADS
# Shared memory adds 64-bit integers only in a compare-and-swap loop, so masses are summed in two halves.
LOW_BITS = 20
assert SEGMENT * max(2**LOW_BITS - 1, 2 ** (keys.MASS_BITS - LOW_BITS)) < 2**32


def select_digit(vocab_size: int, table: Buffer, processed: Buffer, work: Buffer) -> None:
    """Each row goes through its own rounds, so rows with only top-p share launches with those that have top-k."""
    with for_each_segment(vocab_size, table, work) as request:
        round_ = fetch(request.work(Work.ROUND))
        with when(round_ < keys.NO_ROUND):
            cutoff = request.work(Work.MAX_GAP, let(T.Select(round_ < keys.TOP_P_ROUND, index(0), index(1))))
            known, shift = fetch(cutoff), let((keys.DIGITS - 1 - round_ % keys.DIGITS) * keys.DIGIT_BITS)
            _count(request, processed, round_, T.Cast("int32", known), T.Cast("int32", shift))
            with request.in_last_block():
                digit, wanted = _find_digit(request, round_)
                with when(request.thread == 0):
                    publish(cutoff, known + (digit << shift))
                    publish(request.work(Work.WANTED), wanted)
                    is_last = T.And(round_ + 1 == keys.TOP_P_ROUND, request.field(Field.TOP_P, "float64") >= 1)
                    publish(request.work(Work.ROUND), T.Select(is_last, index(keys.NO_ROUND), round_ + 1))


def _count(request: Request, processed: Buffer, round_: Expr, known: Expr, shift: Expr) -> None:
    """Adds the segment to the row's histogram, whose bins start at the digits that are known."""
    halves, logits = shared(2, BINS, dtype="uint32"), request.load(processed, request.token)

    def add(position: Expr, mass: Expr) -> None:
        bin_ = let(index((position - known) >> shift))
        with when(T.And(bin_ >= 0, bin_ < BINS)):
            for half, part in enumerate((mass & (2**LOW_BITS - 1), mass >> LOW_BITS)):
                with when(part != 0):
                    atomic_add32(halves[half, bin_], part)

    with unrolled(2) as half, unrolled(OWN_BINS) as turn:
        store(halves, [half, turn * THREADS + request.thread], T.uint32(0))
    barrier()
    with when(round_ < keys.TOP_P_ROUND):
        peak = keys.logit_of(fetch(request.work(Work.PEAK)))
        with unrolled(ITEMS) as item:
            add(keys.gap_of(logits[item], peak), index(1))
    with when(round_ >= keys.TOP_P_ROUND):
        weigh = request.weigher()
        with unrolled(ITEMS) as item:
            weight = weigh(logits[item])
            add(keys.lightness_of(weight), keys.mass_of(weight))
    barrier()
    with unrolled(OWN_BINS) as turn:
        bin_ = let(turn * THREADS + request.thread)
        mass = let(index(halves[0, bin_]) + (index(halves[1, bin_]) << LOW_BITS))
        with when(mass != 0):
            atomic_add64(request.work(Work.HISTOGRAM, bin_), mass)


def _find_digit(request: Request, round_: Expr) -> tuple[Expr, Expr]:
    """Also empties the histogram for the next launch."""

    def wanted(total: Expr) -> Expr:
        nucleus = index(T.ceil(request.field(Field.TOP_P, "float64") * T.Cast("float64", total)))
        return T.Select(round_ == keys.TOP_P_ROUND, nucleus, fetch(request.work(Work.WANTED)))

    masses = local(OWN_BINS, dtype="int64")
    with unrolled(OWN_BINS) as n:
        store(masses, [n], fetch(request.work(Work.HISTOGRAM, request.thread * OWN_BINS + n)))
    with unrolled(OWN_BINS) as n:
        publish(request.work(Work.HISTOGRAM, request.thread * OWN_BINS + n), 0)
    return request.block.locate(OWN_BINS, masses, wanted)
