"""Turns one choice's tokens into text, incrementally."""

from collections.abc import Sequence
from itertools import islice
from typing import Self

from engine_worker.generation_config import GenerationConfig, Preamble
from engine_worker.text.marks import Marks
from engine_worker.text.preamble import PreambleReader
from engine_worker.text.tokenizer import Tokenizer

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
CONTEXT_TOKENS = 4
MOST_UNDECODED = 16


class Detokenizer:
    """Holds back half a character, and anything that may turn out to begin a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        before: Sequence[int],
        stops: Sequence[str],
        preamble: Preamble | None = None,
        *,
        min_tokens: int = 0,
        shows_special_tokens: bool = False,
        shows_stop: bool = False,
    ) -> None:
        """`before` is what the text continues. With a preamble the text is the answer alone, and may hold marks."""
        self.preamble = PreambleReader(preamble) if preamble else None
        self._marks = Marks(preamble.special_tokens if preamble else {}).by_token
        self._decode = tokenizer.decode
        self._stops = [stop for stop in stops if stop]
        self._silent = tokenizer.silent_tokens
        # A token's text can depend on its neighbour, so new tokens are decoded after the latest that gave text.
        self._context = _context_from(tokenizer, before)
        self._undecoded: list[int] = []
        self._unfinished = 0  # characters at the end of the context that have not been released
        self._held = ""
        self.characters = 0  # decoded so far, whether held back or not
        self._tokens_owed = min_tokens + 1  # as in vLLM, a stop string must end after that many tokens
        self._shows_special_tokens = shows_special_tokens
        self._shows_stop = shows_stop
        self.stop: str | None = None  # the stop string that it has met

    @classmethod
    def for_choice(cls, tokenizer: Tokenizer, before: Sequence[int], config: GenerationConfig) -> Self:
        return cls(
            tokenizer,
            before,
            config.stop_strs,
            config.preamble,
            min_tokens=config.min_tokens,
            shows_special_tokens=not config.skip_special_tokens,
            shows_stop=config.include_stop_str_in_output,
        )

    @property
    def stopped(self) -> bool:
        return self.stop is not None

    def add(self, token: int) -> str:
        """Returns the new text that can no longer change. Once `stopped` is set, the text is complete."""
        if self.stopped:
            return ""
        self._tokens_owed -= 1
        if token in self._marks:
            return self._release(self._new_text() + self._marks[token])
        if token in self._silent:
            if not self._shows_special_tokens:
                return ""
            return self._release(self._new_text() + self._decode([token], keep_silent=True))
        self._undecoded.append(token)
        decoded = self._new_text()
        if decoded and not decoded.endswith(INCOMPLETE):
            return self._release(decoded)
        if len(self._undecoded) < MOST_UNDECODED:
            return ""
        # Only the last character can still change. Decoding the whole run again for each token would be quadratic.
        self._undecoded = self._undecoded[-CONTEXT_TOKENS:] if decoded else self._context
        return self._release(decoded[:-1], unfinished=len(decoded[-1:]))

    def finish(self) -> str:
        """Returns the text that was held back. An unfinished character becomes U+FFFD."""
        return "" if self.stopped else self._release(self._new_text(), is_last=True) + self._held

    def _new_text(self) -> str:
        return self._decode(self._context + self._undecoded)[len(self._decode(self._context)) - self._unfinished :]

    def _release(self, decoded: str, unfinished: int = 0, is_last: bool = False) -> str:
        self._context, self._undecoded = self._undecoded or self._context, []
        self._unfinished = unfinished
        self.characters += len(decoded)
        text = self._held + (self.preamble.add(decoded, is_last) if self.preamble else decoded)
        # What was held may be a whole stop string, which came too early to count.
        found = [(text.find(stop, max(len(self._held) - len(stop) + 1, 0)), stop) for stop in self._stops]
        if self._tokens_owed <= 0 and (met := [(start, stop) for start, stop in found if start >= 0]):
            start, self.stop = min(met)
            self._held = ""
            return text[:start] + (self.stop if self._shows_stop else "")
        certain = next(n for n in range(len(text) + 1) if n == len(text) or self._may_begin_stop(text[n:]))
        self._held = text[certain:]
        return text[:certain]

    def _may_begin_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stops)


def _context_from(tokenizer: Tokenizer, before: Sequence[int]) -> list[int]:
    """Some tokenizers drop the space before a text's first word, so a continuation needs some text to follow."""
    shown = (token for token in reversed(before) if token not in tokenizer.silent_tokens)
    context = [*islice(shown, CONTEXT_TOKENS)][::-1]
    # Part of a character can spoil the bytes after it. Any whole word does as well.
    return tokenizer.encode("a", add_special_tokens=False) if INCOMPLETE in tokenizer.decode(context) else context
