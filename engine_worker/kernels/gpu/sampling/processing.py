"""A logits processor on one segment. It gives the bits that `sampling/logits_processor.py` does."""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm.tirx.script import builder as T

from engine_worker.kernels.gpu.sampling import keys
from engine_worker.kernels.gpu.sampling.block import THREADS
from engine_worker.kernels.gpu.sampling.request import ITEMS, Request
from engine_worker.kernels.gpu.threads import barrier, own_items, shared, unrolled
from engine_worker.kernels.ir import Buffer, Expr, index, let, loop, store, when
from engine_worker.sampling.gpu_layout import SEGMENT, Field


def process(request: Request, lists: Buffer, logits: Buffer) -> None:
    """`logits` are this thread's."""
    with when(request.field(Field.SEEN) < request.field(Field.MASK)):
        staged = shared(SEGMENT)
        with unrolled(ITEMS) as item:
            store(staged, [item * THREADS + request.thread], logits[item])
        barrier()
        _penalize_and_bias(request, lists, staged)
        with unrolled(ITEMS) as item:
            store(logits, [item], staged[item * THREADS + request.thread])

    mask = request.field(Field.MASK)
    with when(mask < request.field(Field.END)), unrolled(ITEMS) as item:
        token = let(T.min(request.token(item), index(request.vocab_size - 1)))
        is_allowed = (lists[mask + (token >> 5)] >> T.Cast("int32", token & 31) & 1) != 0
        store(logits, [item], T.Select(is_allowed, logits[item], keys.minus_infinity()))


def _penalize_and_bias(request: Request, lists: Buffer, staged: Buffer) -> None:
    @contextmanager
    def entries(field: Field, words: int) -> Iterator[tuple[Expr, Expr]]:
        """The entries of a list that are for this segment. No two are for one token, so threads cannot collide."""
        start = request.field(field)
        with own_items((request.field(Field(field + 1)) - start) // words, request.thread, THREADS) as entry:
            first_word = let(start + entry * words)
            at = let(index(lists[first_word]) - request.segment * SEGMENT)
            with when(T.And(at >= 0, at < SEGMENT)):
                yield at, first_word + 1
        barrier()

    penalties = Field.REPETITION_PENALTY, Field.PRESENCE_PENALTY, Field.FREQUENCY_PENALTY
    repetition, presence, frequency = (request.field(each, "float32") for each in penalties)
    with entries(Field.SEEN, 1) as (at, _):
        store(staged, [at], T.Select(staged[at] > 0, staged[at] / repetition, staged[at] * repetition))
    with entries(Field.COUNTS, 2) as (at, count):
        store(staged, [at], staged[at] - presence)
        with when(frequency != 0), loop(lists[count]):  # a product would round otherwise than on the host
            store(staged, [at], staged[at] - frequency)
    with entries(Field.BIASES, 2) as (at, bias):
        store(staged, [at], staged[at] + keys.float_of(lists[bias]))
