"""What the scheduler asks of every shard."""

import msgspec

from engine_worker.constants import NO_ADAPTER, PAGE


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class StateAccess(msgspec.Struct, array_like=True, gc=False):
    """The slots in which a chunk finds and leaves the state of its recurrent layers."""

    source: int  # read before any is written. `NO_STATE` at the start of a sequence.
    saves: list[tuple[int, int]]  # (position, slot for the state of the tokens before it), in order


class Chunk(msgspec.Struct, array_like=True, gc=False):
    """Consecutive tokens of one sequence."""

    request_id: str
    start: int
    tokens: list[int]  # -1 - n stands for row n of the table of encoded crops. See also `PENDING_TOKEN`.
    pages: list[int]  # of the whole sequence, at least up to the last of these tokens
    logit_rows: int  # how many of the last tokens need logits
    is_decode: bool  # if so, any tokens after the first are draft tokens. It is computed like any other chunk.
    window_pages: list[int] | None = None  # as long as `pages`, if the layers with a sliding window have their own
    states: StateAccess | None = None  # without it, recurrent layers begin from zeros and keep nothing
    adapter: int = NO_ADAPTER  # its slot

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class EncoderWork(msgspec.Struct, array_like=True):
    """Runs encoder blocks `start` to `stop` on one image crop."""

    request_id: str
    position: int  # of the crop in that request's prompt
    slot: int
    start: int
    stop: int
    pixels: bytes = b""  # sent only when `start` is 0


class AdapterLoad(msgspec.Struct, array_like=True):
    """Puts an adapter in a slot, in place of the one that earlier steps used."""

    digest: str
    slot: int
    weights: list[bytes] = []  # by shard. A follower is sent only its own.


class Step(msgspec.Struct, array_like=True, tag=True):
    """One forward pass. Between steps, shards keep only caches, crops and adapters, and the leader its last samples."""

    chunks: list[Chunk]
    encoder_work: EncoderWork | None = None  # done before the pass
    pending_tokens: int = 0  # if any of its tokens is pending, the size of the sampling that they come from
    # For traces. The executor sets both.
    number: int = 0
    submitted_at: int = 0
    adapter_load: AdapterLoad | None = None  # done before the pass
