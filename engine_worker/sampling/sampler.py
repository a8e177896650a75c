"""Picks a token from one row of logits. Nothing here has state, so the pick depends only on the arguments."""

import hashlib
from dataclasses import dataclass

import numpy as np

from engine_worker.config import GenerationConfig


class NonFiniteLogitsError(ArithmeticError):
    pass


@dataclass(frozen=True)
class Logprobs:
    """From the model's own distribution, before temperature and `top_p`."""

    token_id: int
    logprob: float
    top_logprobs: list[tuple[int, float]]


def sample(logits: np.ndarray, config: GenerationConfig, choice: int, position: int) -> int:
    best = int(logits.argmax())  # a NaN, if there is one
    if not (np.isfinite(logits[best]) and np.isfinite(logits.min())):
        raise NonFiniteLogitsError(f"The model gave logits that are not finite for position {position}.")
    if config.temperature == 0 or config.top_p == 0:
        return best
    with np.errstate(over="ignore"):
        weights = np.exp((logits.astype(np.float64) - logits[best]) / config.temperature)
    if config.top_p < 1:
        weights[weights < _nucleus_floor(weights, config.top_p)] = 0
    cumulative = weights.cumsum()
    return int(cumulative.searchsorted(uniform(config.seed, choice, position) * cumulative[-1], side="right"))


def uniform(seed: int, choice: int, position: int) -> float:
    """A number in [0, 1). A running generator would make it depend on what was drawn before."""
    digest = hashlib.blake2b(f"{seed} {choice} {position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 12) / 2**52


def logprobs(logits: np.ndarray, token: int, top: int) -> Logprobs:
    shifted = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum(dtype=np.float64))
    top = min(top, len(shifted))
    candidates = np.flatnonzero(shifted >= np.partition(shifted, -top)[-top]) if top else np.empty(0, int)
    ranked = candidates[np.argsort(-shifted[candidates], kind="stable")[:top]]
    return Logprobs(token, float(shifted[token]), [(int(other), float(shifted[other])) for other in ranked])


def _nucleus_floor(weights: np.ndarray, top_p: float) -> float:
    """The least weight among the likeliest tokens that together hold `top_p` of the total."""
    total = weights.sum()
    # Tokens this light add up to less than what is cut off, so they need no sorting.
    ranked = np.sort(weights[weights >= (1 - top_p) * total / len(weights) / 2])[::-1]
    return float(ranked[min(ranked.cumsum().searchsorted(top_p * total), len(ranked) - 1)])
