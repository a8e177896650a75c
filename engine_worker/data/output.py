"""The engine's output for each request in each step."""

from collections.abc import Callable
from typing import Any, Literal

import msgspec

from engine_worker.sampling.sampler import Sample

FinishReason = Literal["stop", "length", "abort", "error"]


class ChoiceOutput(msgspec.Struct, array_like=True, gc=False):
    """One choice's new tokens in one step."""

    token_ids: list[int] = []
    logprobs: list[Sample] = []  # one for each token, if they were asked for
    # On the first choice, before its own tokens: one for each token of the prompt but the first.
    prompt_logprobs: list[Sample] = []
    finish_reason: FinishReason | None = None
    error: str | None = None  # the cause, when the finish reason is `error`
    grammar_failed: bool = False  # if so, the error is the request's fault
    ends_with_stop_token: bool = False  # a stop token is not part of the text
    position: int | None = None  # of the first token given or scored here, counted from the start of the prompt
    cached_tokens: int | None = None  # only in the first choice's first output; the same as in the usage
    prefill_s: float | None = None  # in that same output: the time since the request was first scheduled


class FinalUsage(msgspec.Struct, array_like=True):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    metrics: dict[str, Any]


class RequestOutput(msgspec.Struct, array_like=True, gc=False):
    request_id: str
    choices: list[ChoiceOutput]
    usage: FinalUsage | None = None  # in a request's last output, and no other
    vectors: bytes = b""  # from a pooling model: a row of float32 for each input, not yet normalized

    @property
    def is_last(self) -> bool:
        return self.usage is not None


OutputCallback = Callable[[list[RequestOutput]], None]
