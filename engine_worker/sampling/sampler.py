"""Picks a token from one row of logits. Nothing here has state, so the pick depends only on the arguments."""

import hashlib
from dataclasses import dataclass

import numpy as np

DRAW_FIELDS = 5
COLDEST = 1e-30  # below this, a temperature means greedy


@dataclass(frozen=True)
class Draw:
    """Asks for a token from one row of a step's logits."""

    request_id: str
    row: int
    temperature: float
    top_p: float
    uniform: float
    top_logprobs: int | None  # None asks for no logprobs at all

    @property
    def is_greedy(self) -> bool:
        return self.temperature < COLDEST or self.top_p < COLDEST

    def fields(self) -> tuple[float, ...]:
        """As a sampling kernel reads it, in float32."""
        temperature = 0 if self.is_greedy else min(self.temperature, 1 / COLDEST)
        return self.row, self.top_logprobs or 0, temperature, self.top_p, self.uniform


@dataclass(frozen=True)
class Sample:
    """Logprobs are from the model's own distribution, before temperature and `top_p`."""

    token_id: int
    logprob: float | None
    top_logprobs: list[tuple[int, float]]


def sample(logits: np.ndarray, draw: Draw) -> Sample | None:
    """None if the logits are not finite."""
    token = int(logits.argmax())  # a NaN, if there is one
    if not (np.isfinite(logits[token]) and np.isfinite(logits.min())):
        return None
    if not draw.is_greedy:
        weights = np.exp((logits.astype(np.float64) - logits[token]) / draw.temperature)
        if draw.top_p < 1:
            weights[weights < _nucleus_floor(weights, draw.top_p)] = 0
        cumulative = weights.cumsum()
        token = int(cumulative.searchsorted(draw.uniform * cumulative[-1], side="right"))
    return Sample(token, None, []) if draw.top_logprobs is None else scored(logits, token, draw.top_logprobs)


def uniform(seed: int, choice: int, position: int) -> float:
    """A number in [0, 1). A running generator would make it depend on what was drawn before."""
    digest = hashlib.blake2b(f"{seed} {choice} {position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 12) / 2**52


def scored(logits: np.ndarray, token: int, top: int) -> Sample:
    shifted = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum(dtype=np.float64))
    top = min(top, len(shifted))
    candidates = np.flatnonzero(shifted >= np.partition(shifted, -top)[-top]) if top else np.empty(0, int)
    ranked = candidates[np.argsort(-shifted[candidates], kind="stable")[:top]]
    return Sample(token, float(shifted[token]), [(int(other), float(shifted[other])) for other in ranked])


def _nucleus_floor(weights: np.ndarray, top_p: float) -> float:
    """The least weight among the likeliest tokens that together hold `top_p` of the total."""
    total = weights.sum()
    # Tokens this light add up to less than what is cut off, so they need no sorting.
    ranked = np.sort(weights[weights >= (1 - top_p) * total / len(weights) / 2])[::-1]
    return float(ranked[min(ranked.cumsum().searchsorted(top_p * total), len(ranked) - 1)])
