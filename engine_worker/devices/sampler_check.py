"""Compares a GPU's sampler with the host's at each start, since a mistake in it would only change the text."""

from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec.structs import replace
from tvm_ffi import Device, Tensor

from engine_worker.generation_config import GenerationConfig
from engine_worker.runtime import tensor_of
from engine_worker.sampling.gpu_layout import logit_widths
from engine_worker.sampling.logits_processor import LogitsProcessor
from engine_worker.sampling.sampler import Sample, SampleRequest, sample

# A few tokens have these logits, and the others almost no weight. So whatever the vocabulary, the cutoffs below lie far
# from where rounding could change which tokens they keep. The two of a pair share a radix select's first bin.
LIKELY = [logit - nearly for logit in (1, 0.5, 0, -0.5, -1, -1.5) for nearly in (0, 1e-4)]
UNLIKELY = -30
UNIFORMS = [(n + 0.5) / 16 for n in range(16)]  # so close that they draw each token at either side of a cutoff
TOLERANCE = 1e-4  # on a logprob, and on a random number

Sampler = Callable[[list[Tensor], list[SampleRequest]], list[Sample | None]]


def check_sampler(sampler: Sampler, device: Device, vocab_size: int, ranks: int) -> None:
    widths = logit_widths(vocab_size, ranks)
    random = np.random.default_rng(0)
    likely = random.choice(vocab_size, min(len(LIKELY), vocab_size), replace=False)
    logits = np.tile(UNLIKELY - random.random(sum(widths), np.float32), (2, 1))
    logits[:, likely] = LIKELY[: len(likely)]
    logits[:, vocab_size:] = 100
    logits[1, vocab_size - 1] = np.nan

    requests = _requests(likely.tolist(), vocab_size)
    parts = [tensor_of(part, device) for part in np.hsplit(logits, np.cumsum(widths)[:-1])]
    for request, ours in zip(requests, sampler(parts, requests), strict=True):
        row = logits[request.row, :vocab_size]
        if not _agrees(ours, row, request):
            difference = f"for {request.request_id} it gave {ours}, and not {sample([row], request)}"
            raise RuntimeError(f"the sampling kernels disagree with the host's sampler on this GPU: {difference}")


def _requests(likely: list[int], vocab_size: int) -> list[SampleRequest]:
    def processor(**options: Any) -> LogitsProcessor:
        made = LogitsProcessor(GenerationConfig(**options), likely[:1], None)
        for token in likely[:4] * 2:
            made.follow(token)
        return made

    masked = processor()
    allowed = np.isin(np.arange(vocab_size + -vocab_size % 32), likely[1::2])
    masked.mask = np.packbits(allowed, bitorder="little").view(np.int32)
    drawn: dict[str, dict[str, Any]] = {
        "a temperature": {"temperature": 0.8, "top_logprobs": 0},
        "top-k": {"top_k": 5},
        "top-p": {"top_p": 0.7},
        "min-p": {"min_p": 0.5},
        "top-k with top-p": {"top_k": 6, "top_p": 0.6},
        "a grammar": {"process_logits": masked},
    }
    # Without any one of these penalties, another token would be the likeliest.
    penalized = processor(repetition_penalty=20, presence_penalty=0.02, frequency_penalty=0.02)
    return [
        SampleRequest("greedy sampling", 0),
        SampleRequest("logits that are not finite", 1),
        SampleRequest("logprobs", 0, top_logprobs=3, known_token=vocab_size - 1),
        SampleRequest("penalties", 0, process_logits=penalized),
        SampleRequest("a bias", 0, top_logprobs=0, process_logits=processor(logit_bias={vocab_size - 1: 50})),
        *(
            replace(SampleRequest(name, 0, temperature=1, uniform=uniform), **options)
            for name, options in drawn.items()
            for uniform in UNIFORMS
        ),
    ]


def _agrees(ours: Sample | None, row: np.ndarray, request: SampleRequest) -> bool:
    def token_at(uniform: float) -> int:
        nudged = sample([row], replace(request, uniform=uniform))
        assert nudged is not None
        return nudged.token_id

    theirs = sample([row], request)
    if ours is None or theirs is None:
        return ours is theirs
    if ours.token_id != theirs.token_id:  # rounding decides for a random number at the edge between two tokens
        return token_at(request.uniform - TOLERANCE) <= ours.token_id <= token_at(request.uniform + TOLERANCE)
    pairs = [np.array([(each.token_id, each.logprob or 0), *each.top_logprobs]) for each in (ours, theirs)]
    return np.allclose(pairs[0], pairs[1], rtol=0, atol=TOLERANCE)
