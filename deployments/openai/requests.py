"""The bodies of chat and completion requests."""

from typing import Annotated, Any, Literal, Self

import pydantic_core
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, ValidationError, model_validator

from engine_worker.errors import RequestError, describe
from engine_worker.generation_config import ChoiceCount, Seed, Temperature, TopLogprobs, TopP

# Clients send these as a matter of course, and they do not affect the answer.
IGNORED_FIELDS = {"user", "store", "metadata", "service_tier", "safety_identifier", "prompt_cache_key"}
# Features that are not supported, with the values that leave them off. Any other value is refused.
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "top_k": (0, -1),
    "min_p": (0,),
    "logit_bias": ({},),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "tools": ([],),
    "tool_calls": ([],),
    "annotations": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "response_format": ({"type": "text"},),
}


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_what_changes_nothing(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("expected a JSON object")
        kept = {}
        for name, value in given.items():
            if value is not None and name not in IGNORED_FIELDS and value not in NEUTRAL_VALUES.get(name, ()):
                kept[name] = value
            if len(kept) > len(cls.model_fields):
                break  # one is unknown, and that is enough to report
        return kept


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class StreamOptions(Body):
    include_usage: bool = False


class GenerationRequest(Body):
    """Unset sampling values come from the model's `generation_config.json`."""

    model: str | None = None
    n: ChoiceCount = 1
    max_tokens: PositiveInt | None = None
    temperature: Temperature | None = None
    top_p: TopP | None = None
    seed: Seed | None = None
    stop: Annotated[list[Annotated[str, Field(max_length=256)]], Field(max_length=32), BeforeValidator(_as_list)] = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            fields = pydantic_core.from_json(body.decode("utf-8-sig"), allow_inf_nan=False)
        except ValueError as error:
            raise RequestError(f"The request body is not valid JSON in UTF-8: {error}") from None
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            location = error.errors()[0]["loc"]
            raise RequestError(describe(error), str(location[0]) if location else None) from None


class TextPart(Body):
    type: Literal["text"]
    text: str


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Message(Body):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[TextPart], Field(max_length=256, fail_fast=True), BeforeValidator(_as_parts)]
    name: str | None = None

    def for_template(self) -> dict[str, str]:
        text = "\n".join(part.text for part in self.content if part.text)
        return {**self.model_dump(exclude_none=True), "content": text}


class ChatRequest(GenerationRequest):
    messages: list[Message] = Field(min_length=1, max_length=4096, fail_fast=True)
    max_completion_tokens: PositiveInt | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    @model_validator(mode="after")
    def _check_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self


def _one_prompt(prompt: Any) -> Any:
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise ValueError("a batch of prompts is not supported; send one request for each")
        prompt = prompt[0]
    if not (isinstance(prompt, str) or (isinstance(prompt, list) and all(type(token) is int for token in prompt))):
        raise ValueError("must be a string or a list of token ids")
    return prompt


class CompletionRequest(GenerationRequest):
    prompt: Annotated[str | list[int], BeforeValidator(_one_prompt)]
    max_tokens: PositiveInt | None = 16
    logprobs: TopLogprobs | None = None


RequestBody = ChatRequest | CompletionRequest
