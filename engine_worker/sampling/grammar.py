"""Constrains a choice to a grammar with llguidance, whose slow calls release the GIL."""

import copy
import math
import threading
from array import array
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache, partial
from typing import Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from engine_worker.errors import RequestError
from engine_worker.text.tokenizer import Tokenizer

# Forcing would tokenize a grammar's literals by themselves, and some tokenizers then put a space in front.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
# A lexer remembers each state that a mask has looked at, in about 500 bytes. Even deep copies of a matcher share one,
# so a choice that finds it full compiles a matcher of its own.
_LIMITS = LLParserLimits(verbose_errors=False, max_lexer_states=64_000)
_TOKENS_BETWEEN_RESTARTS = 16  # at least. A restart goes through all the choice's tokens.
TRIAL_STACK_BYTES = 15 * 2**19  # a thread has 8 MiB on Linux
_BYTES = LLTokenizer("byte")


def grammar_error(lark: str) -> str | None:
    """Why this grammar is invalid or cannot begin, or None. It must name no token, as it is tried on plain bytes."""
    matcher = LLMatcher(_BYTES, _OPTIONS + lark, log_level=0, limits=_LIMITS)
    if not matcher.is_error():
        matcher.compute_bitmask()
    return matcher.get_error() or None


def grammar_error_on_a_small_stack(lark: str) -> str | None:
    """For a process that may crash. llguidance recurses along rules, so what passes here has room on any thread."""
    usual = threading.stack_size(TRIAL_STACK_BYTES)
    try:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(grammar_error, lark).result()
    finally:
        threading.stack_size(usual)


class Grammar:
    """One choice's state in a grammar. Stop tokens are allowed wherever the text so far is a complete match."""

    def __init__(
        self, new_matcher: Callable[[], LLMatcher], stop_tokens: Collection[int], dummy_eos: int, is_slow: bool
    ) -> None:
        self._new_matcher = new_matcher
        self._matcher = new_matcher()
        self._stop_tokens = stop_tokens
        self._dummy_eos = dummy_eos
        self._tokens = array("i")
        self._may_restart_at = math.inf if is_slow else 1  # a restart holds up the step
        self._update_mask()

    @property
    def fault(self) -> str | None:
        return self._matcher.get_error() or None

    @property
    def may_end(self) -> bool:
        return self._matcher.is_accepting()

    @property
    def mask(self) -> np.ndarray:
        """32-bit words with a bit for each token, set if it is allowed."""
        return self._allowed.view(np.int32)

    def fork(self) -> Self:
        other = copy.copy(self)
        other._matcher, other._tokens = self._matcher.deep_copy(), self._tokens[:]
        return other

    def follow(self, token: int) -> None:
        self._tokens.append(token)
        self._matcher.consume_token(token)
        self._update_mask()
        if "too many states" in self._matcher.get_error() and len(self._tokens) >= self._may_restart_at:
            self._may_restart_at = len(self._tokens) + _TOKENS_BETWEEN_RESTARTS
            self._matcher = self._new_matcher()
            self._matcher.consume_tokens(self._tokens.tolist())
            self._update_mask()

    def allows(self, token: int) -> bool:
        return bool(self._allowed[token // 8] >> token % 8 & 1)

    def _update_mask(self) -> None:
        self._allowed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8).copy()
        self._allowed[self._dummy_eos // 8] &= 0xFF ^ 1 << self._dummy_eos % 8
        self.has_ended = not self._allowed.any()
        if self.may_end:
            for token in self._stop_tokens:
                self._allowed[token // 8] |= 1 << token % 8


class GrammarCompiler:
    """Thread-safe."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._compiled = lru_cache(4)(self._compile)

    @cached_property
    def vocabulary(self) -> LLTokenizer:
        """Building it takes a fraction of a second, and holds the GIL."""
        return LLTokenizer(TokenizerWrapper(_Vocabulary(self._tokenizer, self._vocab_size)))

    def compile(
        self, lark: str, stop_tokens: Collection[int], batch: str | None = None, is_slow: bool = False
    ) -> Grammar:
        """The prompts of one `batch` share a compilation. No others do, since one could fill the lexer for the rest."""
        compile_ = self._compile if batch is None else self._compiled
        return compile_(lark, frozenset(stop_tokens), batch, is_slow).fork()

    def _compile(self, lark: str, stop_tokens: Collection[int], _: str | None, is_slow: bool) -> Grammar:
        new_matcher = partial(LLMatcher, self.vocabulary, _OPTIONS + lark, log_level=0, limits=_LIMITS)
        stops = [token for token in stop_tokens if 0 <= token < self._vocab_size]
        grammar = Grammar(new_matcher, stops, self._vocab_size, is_slow)
        if grammar.fault or grammar.has_ended:
            raise RequestError(f"The grammar cannot be enforced: {grammar.fault or 'it allows no text'}")
        return grammar


class _Vocabulary:
    """Adapts a tokenizer for llguidance. Its EOS token is a dummy, because each request has its own stop tokens."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = size
        self.tokens = [*map(tokenizer.token_bytes, range(size)), b"<end>"]
        self.special_token_ids = [*(token for token in tokenizer.silent_tokens if token < size), size]

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode(text.decode(), add_special_tokens=False)
