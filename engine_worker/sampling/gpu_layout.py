"""The buffers that a GPU's sampler shares with its kernels."""

from enum import IntEnum

from engine_worker.constants import GROUP, MAX_STEP_SEQUENCES
from engine_worker.coord import shard_coords
from engine_worker.generation_config import MAX_TOP_LOGPROBS

SEGMENT = 4096  # the tokens of a row that one thread block takes
BINS = 2048  # in a radix select's histogram
NOT_FINITE = -1  # the token of a row whose logits are not finite

# The columns of `table`, which has a row for each request. Doubles hold the integers exactly.
Field = IntEnum(
    "Field",
    [
        "NUMBER",  # where its results go in `tokens` and `scores`
        "ROW",
        "TOP_LOGPROBS",  # -1 asks for no logprobs at all
        "KNOWN_TOKEN",  # or -1
        "TEMPERATURE",  # 0 where nothing is drawn
        "TOP_K",  # 0 where it keeps every token
        "TOP_P",
        "MIN_P",
        "UNIFORM",
        "REPETITION_PENALTY",
        "PRESENCE_PENALTY",
        "FREQUENCY_PENALTY",
        "SEEN",  # where each list of its logits processor starts in `lists`. A list ends where the next one starts.
        "COUNTS",
        "BIASES",
        "MASK",
        "END",
    ],
    start=0,
)


class Work(IntEnum):
    """The columns of `work`, through which the thread blocks of a request talk. It must start out as zeros."""

    ARRIVALS = 0  # how many have finished in this launch
    RAW_PEAK = 1  # the key of the largest logit, before the logits processor
    RAW_MASS = 2  # the softmax's denominator, before the logits processor
    PEAK = 3  # the key of the largest logit after it
    ROUND = 4  # the next round of the radix selects
    WANTED = 5  # the mass that a select still has to find
    MAX_GAP = 6  # top-k's cutoff
    MAX_LIGHTNESS = 7  # top-p's cutoff
    HISTOGRAM = 8
    PARTIALS = HISTOGRAM + BINS  # a `Partial` for each segment


class Partial(IntEnum):
    """What a thread block has found in its segment."""

    RAW_PEAK = 0
    PEAK = 1
    MASS = 2
    LIKELIEST = 3
    SIZE = LIKELIEST + MAX_TOP_LOGPROBS


def logit_widths(vocab_size: int, ranks: int) -> list[int]:
    """Of each rank's logits. The last are padded past the vocabulary."""
    return [len(coord.share(vocab_size, GROUP)) for coord in shard_coords(1, ranks)]


def segment_count(vocab_size: int) -> int:
    return -(-vocab_size // SEGMENT)


def buffer_types(vocab_size: int) -> dict[str, tuple[tuple[int, ...], str]]:
    """The shape and type of each buffer. The kernels get a view of the rows of `table` that are in use."""
    segments = segment_count(vocab_size)
    return {
        "table": ((MAX_STEP_SEQUENCES, len(Field)), "float64"),
        # One request's lists take at most five words and a bit for each token of the vocabulary.
        "lists": ((32 * segments * SEGMENT,), "int32"),
        "processed": ((MAX_STEP_SEQUENCES, segments * SEGMENT), "float32"),  # the rows to draw from
        "tokens": ((MAX_STEP_SEQUENCES,), "int32"),
        # Pairs of a token and its logprob: the sampled token, and then the likeliest ones.
        "scores": ((MAX_STEP_SEQUENCES, 1 + MAX_TOP_LOGPROBS, 2), "float64"),
        "work": ((MAX_STEP_SEQUENCES, Work.PARTIALS + segments * Partial.SIZE), "int64"),
    }
