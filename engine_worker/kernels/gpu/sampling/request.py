"""A thread block's view of the sample request that it works on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tvm.tirx.script import builder as T

from engine_worker.kernels.gpu.intrinsics import atomic_add64, fence, fetch, publish
from engine_worker.kernels.gpu.sampling import keys
from engine_worker.kernels.gpu.sampling.block import THREADS, Block
from engine_worker.kernels.gpu.threads import launch, unrolled
from engine_worker.kernels.ir import Buffer, Expr, index, let, local, store, when
from engine_worker.sampling.gpu_layout import SEGMENT, Field, Partial, Work, segment_count

ITEMS = SEGMENT // THREADS  # tokens for each thread


class Request:
    def __init__(self, vocab_size: int, table: Buffer, work: Buffer, thread: Expr, segment: Expr, slot: Expr) -> None:
        self.vocab_size = vocab_size
        self.segments = segment_count(vocab_size)
        self.block = Block(thread)
        self.thread = thread
        self.segment = segment
        self.slot = slot  # its row in `table`, `work` and `processed`
        self._table = table
        self._work = work

    def field(self, field: Field, dtype: str = "int64") -> Expr:
        return let(T.Cast(dtype, self._table[self.slot, int(field)]))

    def work(self, column: Work, offset: Expr = 0) -> Expr:
        return self._work[self.slot, int(column) + offset]

    def partial(self, segment: Expr, column: Partial, offset: Expr = 0) -> Expr:
        return self.work(Work.PARTIALS, segment * int(Partial.SIZE) + int(column) + offset)

    def fetch_partial(self, segment: Expr, column: Partial, past_the_end: int, offset: Expr = 0) -> Expr:
        value = fetch(self.partial(T.min(segment, index(self.segments - 1)), column, offset))
        return let(T.Select(segment < self.segments, value, index(past_the_end)))

    def token(self, item: Expr) -> Expr:
        """Adjacent threads take adjacent tokens, so that their loads coalesce."""
        return self.segment * SEGMENT + item * THREADS + self.thread

    def load(self, processed: Buffer, token: Callable[[Expr], Expr]) -> Buffer:
        """This thread's logits. All the loads come before any use, so that they overlap."""
        logits = local(ITEMS)
        with unrolled(ITEMS) as item:
            store(logits, [item], processed[self.slot, token(item)])
        return logits

    @contextmanager
    def in_last_block(self) -> Iterator[None]:
        """The body runs in the row's last thread block to get here, which sees all that the others have published."""

        def arrive() -> Expr:  # between barriers, so its fences cover the whole thread block
            fence()
            earlier = atomic_add64(self.work(Work.ARRIVALS), 1)
            fence()
            return earlier

        with when(self.block.broadcast(arrive) == self.segments - 1):
            with when(self.thread == 0):
                publish(self.work(Work.ARRIVALS), 0)
            yield

    def draws(self, raw_peak: Expr, peak: Expr) -> Expr:
        is_finite = T.And(raw_peak != index(keys.BAD_KEY), keys.is_finite(keys.logit_of(peak)))
        return T.And(self.field(Field.TEMPERATURE, "float32") > 0, is_finite)

    def weigher(self) -> Callable[[Expr], Expr]:
        """Gives the weight of a processed logit, after top-k and min-p."""
        peak, max_gap = keys.logit_of(fetch(self.work(Work.PEAK))), T.Cast("int32", fetch(self.work(Work.MAX_GAP)))
        temperature, min_p = self.field(Field.TEMPERATURE, "float32"), self.field(Field.MIN_P, "float32")

        def weigh(logit: Expr) -> Expr:
            weight = keys.weight_of((logit - peak) / temperature)
            return let(T.Select(T.And(keys.gap_of(logit, peak) <= max_gap, weight >= min_p), weight, T.float32(0)))

        return weigh

    def raw_logit(self, parts: Sequence[Buffer], token: Expr) -> Expr:
        row, logit = self.field(Field.ROW), local(1)
        store(logit, [0], T.float32(0))
        for part, columns in with_columns(parts, self.vocab_size):
            with when(T.And(token >= columns.start, token < columns.stop)):
                store(logit, [0], part[row, token - columns.start])
        return let(logit[0])

    def score(self, scores: Buffer, pair: Expr, token: Expr, logit: Expr) -> None:
        peak = T.Cast("float64", keys.logit_of(fetch(self.work(Work.RAW_PEAK))))
        # TVM writes only 15 decimals of a float64, which would round the inverse.
        total = T.Cast("float64", fetch(self.work(Work.RAW_MASS))) / T.float64(2**keys.MASS_BITS)
        number = self.field(Field.NUMBER)
        store(scores, [number, pair, 0], T.Cast("float64", token))
        store(scores, [number, pair, 1], T.Cast("float64", logit) - peak - T.log(total))

    def answer(self, parts: Sequence[Buffer], tokens: Buffer, scores: Buffer, token: Expr) -> None:
        """Call it in one thread."""
        store(tokens, [self.field(Field.NUMBER)], T.Cast("int32", token))
        with when(self.field(Field.TOP_LOGPROBS) >= 0):
            self.score(scores, index(0), token, self.raw_logit(parts, token))


@contextmanager
def for_each_segment(vocab_size: int, table: Buffer, work: Buffer) -> Iterator[Request]:
    """Launches a thread block for each segment of each request."""
    with launch(THREADS, index(segment_count(vocab_size)), table.shape[0]) as indices:
        yield Request(vocab_size, table, work, *indices)


def with_columns(parts: Sequence[Buffer], vocab_size: int) -> Iterator[tuple[Buffer, range]]:
    """Each rank's logits, and the tokens that they are for. The last rank's are padded past the vocabulary."""
    start = 0
    for part in parts:
        stop = min(start + int(part.shape[1]), vocab_size)
        yield part, range(start, stop)
        start = stop
