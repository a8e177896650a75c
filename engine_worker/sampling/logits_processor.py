"""Applies a request's penalties, bias, rules and grammar to one choice's logits before sampling."""

import copy
from array import array
from typing import Self

import numpy as np
import tvm_ffi

import engine_worker.native  # noqa: F401
from engine_worker.generation_config import GenerationConfig
from engine_worker.sampling.grammar import Grammar
from engine_worker.sampling.token_rules import TokenRules

_keep_allowed = tvm_ffi.get_global_func("shardserve.keep_allowed")


def needs_logits_processor(config: GenerationConfig) -> bool:
    penalties = config.frequency_penalty, config.presence_penalty, config.repetition_penalty
    return penalties != (0, 0, 1) or bool(config.logit_bias) or config.grammar is not None


class LogitsProcessor:
    """Its state depends only on the request and on the tokens passed to `follow`.

    That state is four lists of 32-bit words, which a GPU takes as they are. None names a token twice, so the
    vocabulary bounds their length, however long the context is. A list that the request does not need stays empty.
    """

    def __init__(
        self, config: GenerationConfig, prompt: list[int], grammar: Grammar | None, rules: TokenRules | None = None
    ) -> None:
        self.grammar = grammar
        self._rules = rules
        self.penalties = config.repetition_penalty, config.presence_penalty, config.frequency_penalty
        self._prompt = frozenset(prompt if config.repetition_penalty != 1 else ())
        self._places: dict[int, int] = {}  # by produced token: where its count is in `counts`
        self.seen = array("i", self._prompt)  # the tokens of the prompt and the answer
        self.counts = array("i")  # pairs of a token of the answer, and how often it occurs there
        biases = np.fromiter(config.logit_bias.values(), np.float32).view(np.int32)
        self.biases = np.column_stack([np.fromiter(config.logit_bias, np.int32), biases]).ravel()  # pairs, likewise
        self.mask = np.empty(0, np.int32)  # a bit for each token, set if it is allowed
        self._update_mask()

    @property
    def is_stuck(self) -> bool:
        """Whether the rules leave no token. A grammar alone always leaves one, until it ends."""
        return self._rules is not None and not self.mask.any()

    def follow(self, token: int) -> None:
        repetition, presence, frequency = self.penalties
        if token not in self._places:
            self._places[token] = len(self.counts) + 1
            if repetition != 1 and token not in self._prompt:
                self.seen.append(token)
            if presence or frequency:
                self.counts.extend((token, 0))
        if presence or frequency:
            self.counts[self._places[token]] += 1
        if self.grammar is not None:
            self.grammar.follow(token)
        self._rules = self._rules and self._rules.after(token)
        self._update_mask()

    def after(self, token: int) -> Self:
        """A copy that has followed one more token."""
        other = copy.copy(self)
        other._places, other.seen, other.counts = self._places.copy(), self.seen[:], self.counts[:]
        other.grammar = self.grammar and self.grammar.fork()
        other.follow(token)
        return other

    def allows(self, token: int) -> bool:
        return not len(self.mask) or bool(self.mask[token // 32] >> token % 32 & 1)

    def __call__(self, logits: np.ndarray) -> None:
        repetition, presence, frequency = self.penalties
        if self.seen:
            before = logits[seen := np.array(self.seen)]
            logits[seen] = np.where(before > 0, before / repetition, before * repetition)
        produced, counts = np.array(self.counts).reshape(-1, 2).T
        if presence:
            logits[produced] -= presence
        if frequency:
            np.subtract.at(logits, produced.repeat(counts), np.float32(frequency))
        logits[self.biases[::2]] += self.biases[1::2].view(np.float32)
        if len(self.mask):
            _keep_allowed(logits, self.mask.view(np.uint8))

    def _update_mask(self) -> None:
        grammar = self.grammar
        if self._rules:
            self.mask = self._rules.mask(grammar.mask, grammar.may_end) if grammar else self._rules.mask(None, True)
        elif grammar:
            self.mask = grammar.mask
