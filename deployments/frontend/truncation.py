"""Cuts a prompt to the length that its request asks for."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from engine_worker.errors import RequestError

PARAM = "truncate_prompt_tokens"


@dataclass(frozen=True)
class Truncation:
    tokens: int | None  # None leaves as many as fit beside the answer
    # The end that is cut off. None leaves it to a pooling model's folder.
    side: Literal["left", "right"] | None = "left"

    def apply(self, prompt: list[int], room: int, added: Sequence[int] = ()) -> list[int]:
        """`added` are the tokens that the tokenizer has put around the text, such as BOS. They are kept."""
        length = self.tokens or room
        if len(prompt) <= length:
            return prompt
        if length <= len(added):
            raise RequestError(f"{PARAM} leaves no room for the prompt's text. Raise it, or lower max_tokens.", PARAM)
        opening = sum(takewhile(bool, map(int.__eq__, added, prompt)))
        closing = len(added) - opening
        kept_first = opening if self.side == "left" else length - closing
        return prompt[:kept_first] + prompt[kept_first + len(prompt) - length :]
