"""Feeds sampled tokens to the next step, without their passing through the host."""

from tvm.relax.frontend import nn
from tvm.tirx.script import builder as T

from engine_worker.constants import PENDING_TOKEN
from engine_worker.kernels.gpu.threads import launch
from engine_worker.kernels.ir import Buffer, ceil_div, index, let, store, update, when

THREADS = 128


def place_tokens(sampled: nn.Tensor, tokens: nn.Tensor) -> nn.Tensor:
    return update(replace_pending, (), [sampled, tokens])


def replace_pending(sampled: Buffer, tokens: Buffer) -> None:
    """A failed sample is negative, which would name a row of a crop. Its sequence has ended, so any token will do."""
    with launch(THREADS, ceil_div(tokens.shape[0], THREADS)) as (thread, block):
        row = let(block * THREADS + thread)
        with when(row < tokens.shape[0]), when(tokens[row] >= PENDING_TOKEN):
            store(tokens, [row], T.max(sampled[index(tokens[row] - PENDING_TOKEN)], T.int32(0)))
