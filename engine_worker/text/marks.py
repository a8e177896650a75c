"""Stands a special token in decoded text, where its spelling could not be told from the same letters in prose.

A mark is a lone surrogate, which no tokenizer decodes to. So text can neither forge one nor stop inside one.
"""

import re
from collections.abc import Mapping

ANY_MARK = "[\ud800-\udfff]"


class Marks:
    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        longest_first = sorted(special_tokens, key=lambda text: (-len(text), text))
        self._by_text = {text: chr(0xD800 + number) for number, text in enumerate(longest_first)}
        self.by_token = {special_tokens[text]: mark for text, mark in self._by_text.items()}
        self._tokens = {mark: token for token, mark in self.by_token.items()}

    def apply(self, marker: str) -> str:
        """The marker as it shows in decoded text."""
        for text, mark in self._by_text.items():
            marker = marker.replace(text, mark)
        return marker

    def split(self, marker: str) -> list[str | int]:
        """The marker's runs of text and its special tokens."""
        return [self._tokens.get(part, part) for part in re.split(f"({ANY_MARK})", self.apply(marker)) if part]


def without_marks(text: str) -> str:
    return re.sub(ANY_MARK, "", text)


def before_marks(text: str) -> str:
    return re.split(ANY_MARK, text, maxsplit=1)[0]
