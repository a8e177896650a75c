"""What the scheduler asks of every shard."""

import msgspec

PAGE = 16  # tokens in a page of the KV cache
BLOCK_PAGES = 8  # attention meets the keys in blocks of this many pages
RUN_FIELDS = 6  # integers that tell a kernel about a sequence's rows in one page

# Compiled libraries plan their buffers for steps up to this size.
MAX_STEP_TOKENS = 2048
MAX_STEP_SEQUENCES = 256


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class Chunk(msgspec.Struct, array_like=True):
    """Consecutive tokens of one sequence."""

    request_id: str
    start: int
    tokens: list[int]
    pages: list[int]  # of the whole sequence, up to the last of these tokens
    logit_rows: int  # how many of the last tokens need logits
    is_decode: bool  # only names the chunk in traces: it is computed like any other

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Step(msgspec.Struct, array_like=True, tag=True):
    """One pass through the model. It is complete in itself: shards remember nothing but their KV pages."""

    chunks: list[Chunk]
    # For traces. The executor sets both.
    number: int = 0
    submitted_at: int = 0
