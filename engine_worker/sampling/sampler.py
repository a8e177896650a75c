"""Samples a token from one row of logits. The result depends only on the arguments."""

import hashlib
import math
import threading

import msgspec
import numpy as np
import tvm_ffi

import engine_worker.native  # noqa: F401
from engine_worker.sampling.logits_processor import LogitsProcessor

MIN_TEMPERATURE = 1e-30  # below this, a temperature means greedy

_draw_token = tvm_ffi.get_global_func("shardserve.draw_token")
_log_total = tvm_ffi.get_global_func("shardserve.log_total")
_likeliest_tokens = tvm_ffi.get_global_func("shardserve.likeliest_tokens")
_BLAKE2B = hashlib.blake2b(digest_size=8)  # copying it is faster than making another
_scratch = threading.local()


class SampleRequest(msgspec.Struct, frozen=True, gc=False):
    """Asks for a token from one row of a step's logits."""

    request_id: str
    row: int
    temperature: float = 0
    top_p: float = 1
    uniform: float = 0
    top_logprobs: int | None = None  # None asks for no logprobs at all
    top_k: int = 0
    min_p: float = 0
    process_logits: LogitsProcessor | None = None  # changes a copy of the row before sampling
    known_token: int | None = None  # a prompt token to score, in which case nothing is sampled

    @property
    def is_greedy(self) -> bool:
        return self.temperature < MIN_TEMPERATURE or self.top_p < MIN_TEMPERATURE or self.top_k == 1

    def settings(self) -> tuple[float, int, float, float, float]:
        """(temperature, top_k, top_p, min_p, uniform), clamped to fit in float32."""
        temperature = 0 if self.is_greedy else min(self.temperature, 1 / MIN_TEMPERATURE)
        return temperature, min(self.top_k, 2**24), self.top_p, self.min_p, self.uniform


class Sample(msgspec.Struct, frozen=True, gc=False):
    """Logprobs are from the model's own distribution, before any logits processor or temperature."""

    token_id: int
    logprob: float | None
    top_logprobs: list[tuple[int, float]]


def sample(parts: list[np.ndarray], request: SampleRequest) -> Sample | None:
    """`parts` are the ranks' slices of the row. Returns None if the logits are not finite."""
    if (token := _likeliest(parts)) is None:
        return None
    is_plain = request.top_logprobs is None and request.process_logits is None and request.known_token is None
    if request.is_greedy and is_plain:
        return Sample(token, None, [])
    logits = processed = parts[0] if len(parts) == 1 else _copy(parts, "joined")
    if request.process_logits is not None:
        processed = _copy(parts, "processed")
        request.process_logits(processed)
        token = int(processed.argmax())
    if request.known_token is not None:
        token = request.known_token
    elif not request.is_greedy and math.isfinite(peak := processed.item(token)):
        token = _draw_token(processed, peak, *request.settings())
    return Sample(token, None, []) if request.top_logprobs is None else scored(logits, token, request.top_logprobs)


def uniform(seed: int, choice: int, position: int) -> float:
    """A number in [0, 1). A stateful generator would make it depend on earlier samples."""
    hasher = _BLAKE2B.copy()
    hasher.update(b"%d %d %d" % (seed, choice, position))
    return (int.from_bytes(hasher.digest()) >> 12) * 2.0**-52


def scored(logits: np.ndarray, token: int, top: int) -> Sample:
    peak = float(logits.max())
    log_total = _log_total(logits, peak)

    def logprob(token: int) -> float:
        return logits.item(token) - peak - log_total

    return Sample(token, logprob(token), [(other, logprob(other)) for other in _likeliest_tokens(logits, top)])


def _likeliest(parts: list[np.ndarray]) -> int | None:
    token = 0
    peak = -math.inf
    start = 0
    for part in parts:
        best = int(part.argmax())  # a NaN, if there is one
        if not (math.isfinite(part.item(best)) and math.isfinite(part.min())):
            return None
        if part.item(best) > peak:
            token, peak = start + best, part.item(best)
        start += len(part)
    return token


def _copy(parts: list[np.ndarray], purpose: str) -> np.ndarray:
    """Joins the parts in a scratch buffer, which this thread's next copy for the same purpose overwrites."""
    rows = vars(_scratch)
    size = sum(map(len, parts))
    if len(rows.get(purpose, ())) != size:
        rows[purpose] = np.empty(size, np.float32)
    return np.concatenate(parts, out=rows[purpose])


def without_padding(parts: list[np.ndarray], vocab_size: int) -> list[np.ndarray]:
    """Drops the columns past the vocabulary, which pad the last rank's slice to a whole group."""
    *others, last = parts
    return [*others, last[..., : vocab_size - sum(part.shape[-1] for part in others)]]
