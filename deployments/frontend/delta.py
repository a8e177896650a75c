"""The unit of streamed output. It belongs to no protocol: each protocol's adapter serializes it."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class ScoredToken:
    content: bytes
    logprob: float | None  # the first token of a prompt has none
    alternatives: list[tuple[bytes, float]]
    offset: int  # of its first character in the choice's text


@dataclass
class ToolCallDelta:
    """Only a call's first delta has its id and name."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None


@dataclass
class Delta:
    """Part or all of one choice's output. A choice gives its reasoning first, then text, then tool calls."""

    index: int
    reasoning: str = ""
    text: str = ""
    calls: list[ToolCallDelta] = field(default_factory=list)
    tokens: list[ScoredToken] = field(default_factory=list)  # only if logprobs were asked for
    token_ids: list[int] = field(default_factory=list)  # only if they were asked for
    vectors: list[np.ndarray] = field(default_factory=list)  # from a pooling model, which gives nothing else
    finish_reason: str | None = None
    stop_reason: str | int | None = None  # the stop string or token that ended it, if the request named that one

    def __bool__(self) -> bool:
        return bool(self.text or self.reasoning or self.calls or self.tokens or self.token_ids or self.finish_reason)

    def add_call(self, call: ToolCallDelta) -> None:
        if self.calls and self.calls[-1].index == call.index:
            self.calls[-1].arguments += call.arguments
        else:
            self.calls.append(call)

    def extend(self, later: "Delta") -> None:
        self.reasoning += later.reasoning
        self.text += later.text
        self.tokens += later.tokens
        self.token_ids += later.token_ids
        self.vectors += later.vectors
        self.finish_reason, self.stop_reason = later.finish_reason, later.stop_reason
        for call in later.calls:
            self.add_call(call)


def token_text(content: bytes) -> str:
    """Bytes of an incomplete character are escaped, as in `\\xe2`, so that different tokens have different texts."""
    return content.decode(errors="backslashreplace")
