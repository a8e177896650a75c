"""Chat and completion replies as objects, for Python callers and for the OpenAPI document."""

from typing import Any, Literal

from pydantic import BaseModel

FinishReason = Literal["stop", "length", "tool_calls", "abort"]


class PromptTokensDetails(BaseModel):
    cached_tokens: int


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    extra: dict[str, Any] | None = None


class TopLogprob(BaseModel):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(BaseModel):
    content: list[TokenLogprob]


class CompletionLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CalledFunction(BaseModel):
    name: str | None = None
    arguments: str


class MadeCall(BaseModel):
    index: int | None = None
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class AssistantMessage(BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str | None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[MadeCall] | None = None


class PromptLogprob(BaseModel):
    logprob: float
    rank: int | None
    decoded_token: str


class AboutPrompt(BaseModel):
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[dict[str, PromptLogprob] | None] | None = None


class Choice(BaseModel):
    index: int
    finish_reason: FinishReason | None
    stop_reason: str | int | None = None
    token_ids: list[int] | None = None


class ChatChoice(Choice):
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class ChatChunkChoice(Choice):
    delta: AssistantMessage
    logprobs: ChatLogprobs | None


class CompletionChoice(AboutPrompt, Choice):
    text: str
    logprobs: CompletionLogprobs | None


class Envelope(BaseModel):
    id: str
    object: str
    created: int
    model: str
    system_fingerprint: str
    weight_version: str | None = None  # once the weights have been updated
    usage: Usage | None = None


class ChatCompletion(AboutPrompt, Envelope):
    choices: list[ChatChoice]


class ChatCompletionChunk(AboutPrompt, Envelope):
    choices: list[ChatChunkChoice]


class Completion(Envelope):
    choices: list[CompletionChoice]
