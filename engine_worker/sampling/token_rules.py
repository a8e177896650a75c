"""`allowed_token_ids`, `bad_words` and `min_tokens`, as a mask of the tokens that a choice may take next."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Self

import numpy as np

from engine_worker.generation_config import GenerationConfig


@dataclass
class _Prefix:
    """The first tokens of some bad words."""

    longer: dict[int, "_Prefix"] = field(default_factory=dict)
    endings: list[int] = field(default_factory=list)  # the tokens that would complete one


@dataclass(frozen=True)
class TokenRules:
    """One choice's state under the rules. A mask has a bit for each token, in 32-bit words."""

    _allowed: np.ndarray
    _stop_tokens: Collection[int]
    _tokens_owed: int  # before a stop token is allowed
    _bad_words: _Prefix
    _begun: tuple[_Prefix, ...] = ()  # those that the answer ends with

    @classmethod
    def of(cls, config: GenerationConfig, stop_tokens: Collection[int], vocab_size: int) -> Self | None:
        if not (config.min_tokens or config.allowed_token_ids or config.bad_words_token_ids):
            return None
        bad_words = _prefixes(config.bad_words_token_ids)
        allowed = np.zeros(vocab_size + -vocab_size % 32, bool)
        allowed[list(config.allowed_token_ids) or slice(vocab_size)] = True
        allowed[bad_words.endings] = False
        stops = [token for token in stop_tokens if 0 <= token < vocab_size]
        return cls(np.packbits(allowed, bitorder="little").view(np.int32), stops, config.min_tokens, bad_words)

    def after(self, token: int) -> Self:
        begun = tuple(each.longer[token] for each in (self._bad_words, *self._begun) if token in each.longer)
        return replace(self, _tokens_owed=max(self._tokens_owed - 1, 0), _begun=begun)

    def mask(self, grammar_mask: np.ndarray | None, may_end: bool) -> np.ndarray:
        """Where a grammar may not end, a stop token is a token like any other."""
        mask = self._allowed if grammar_mask is None else self._allowed & grammar_mask[: len(self._allowed)]
        if self._begun:
            mask = _without(mask, (token for each in self._begun for token in each.endings))
        # `min_tokens` gives way when nothing but a stop is left.
        if self._tokens_owed and may_end and (others := _without(mask, self._stop_tokens)).any():
            return others
        return mask


@lru_cache(4)  # the prompts of a batch have the same words
def _prefixes(words: tuple[tuple[int, ...], ...]) -> _Prefix:
    root = _Prefix()
    for *first, last in words:
        prefix = root
        for token in first:
            prefix = prefix.longer.setdefault(token, _Prefix())
        prefix.endings.append(last)
    return root


def _without(mask: np.ndarray, tokens: Iterable[int]) -> np.ndarray:
    mask, banned = mask.copy(), np.fromiter(tokens, np.int32)
    np.bitwise_and.at(mask, banned // 32, ~(np.int32(1) << banned % 32))
    return mask
