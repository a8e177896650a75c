"""Keeps a chat's text from being read as control tokens, with which it could forge a turn.

A mark goes after every character that could begin a control token, before the template runs. So none can be put
together from two parts, or by a template that edits the text. The tokenizer drops the marks once it has found the
template's own tokens, and so encodes the text as if it had no control tokens.
"""

import re
from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any

from deployments.frontend.request import Chat, ChatImage
from deployments.frontend.workers import check_job
from engine_worker.text.tokenizer import MARKUP, Tokenizer

MARK = "\ufdd0"  # Unicode sets it aside for a program's own use


class ControlTokens:
    """They are the special tokens, and the other added tokens that the template writes. It changes the tokenizer."""

    def __init__(self, tokenizer: Tokenizer, template_source: str) -> None:
        written = {text for text in tokenizer.added_tokens if text in template_source and not text.isspace()}
        controls = {text for text in (written - MARKUP) | set(tokenizer.silent_tokens_by_text) if len(text) > 1}
        self._openers = "".join(sorted({text[0] for text in controls}))
        # Templates look for a thought's tags in earlier answers, and the other added tokens are ordinary words.
        words = {text for text in (tokenizer.added_tokens | MARKUP) - controls if text[0] in self._openers}
        self._words = {self._all_marked(word) for word in words if not any(it.startswith(word) for it in controls)}
        self._word_lengths = set(map(len, self._words))
        self._word_start = re.compile("|".join(sorted({re.escape(word[:3]) for word in self._words})) or "(?!)")
        self._escaped_mark = re.compile(rf"(?<=[{re.escape(self._openers)}])\\+u{ord(MARK):x}" if controls else "(?!)")
        tokenizer.drop_marks(MARK, self._openers, controls)
        for text in controls:
            tokens = tokenizer.encode(self._marked(text), add_special_tokens=False)
            if text.encode() in map(tokenizer.token_bytes, tokens):
                raise ValueError(f"{text} cannot be encoded as plain text, so turn split_special_tokens off")

    def render_as_text(self, chat: Chat, render: Callable[[Chat], str]) -> str:
        shown = "messages", "tools", "template_variables"
        text = render(replace(chat, **{name: self._marked(getattr(chat, name)) for name in shown}))
        return self._escaped_mark.sub(MARK, text)  # a template that prints a dict escapes the marks in it

    def _all_marked(self, text: str) -> str:
        for opener in self._openers:
            text = text.replace(opener, opener + MARK)
        return text

    def _unmarked_if_word(self, start: re.Match[str]) -> str:
        check_job()
        at = start.start()
        is_word = any(start.string[at : at + length] in self._words for length in self._word_lengths)
        return start[0].replace(MARK, "", 1) if is_word else start[0]

    def _marked(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._word_start.sub(self._unmarked_if_word, self._all_marked(value))
        if isinstance(value, list | tuple):
            return list(map(self._marked, value))
        if isinstance(value, dict):
            return {self._marked(key): self._marked(item) for key, item in value.items()}
        if is_dataclass(value) and not isinstance(value, ChatImage | type):
            return replace(value, **{each.name: self._marked(getattr(value, each.name)) for each in fields(value)})
        return value
