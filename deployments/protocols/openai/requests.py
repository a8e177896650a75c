"""The bodies of chat and completion requests."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, PositiveInt, model_validator

from deployments.frontend.frontend import Frontend
from deployments.frontend.request import Chat, GenerationRequest, Json, Prompt
from deployments.frontend.stream import DeltaStream
from deployments.frontend.truncation import Truncation
from deployments.protocols.adapter import GenerationBody, Reply
from deployments.protocols.body import Body, string_shorthand
from deployments.protocols.openai.messages import MAX_MESSAGES, MAX_TOOLS, AllowedToolsChoice, Message, Tool, ToolChoice
from deployments.protocols.openai.replies import ChatReply, ChoicesReply, CompletionReply
from deployments.protocols.openai.structured_outputs import ConstrainedAnswer
from deployments.protocols.openai.unsupported import UNSUPPORTED, UNSUPPORTED_IN_CHAT
from engine_worker.generation_config import (
    ChoiceCount,
    LogitBias,
    Penalty,
    Probability,
    RepetitionPenalty,
    Seed,
    Temperature,
    TokenId,
    TokenIds,
    TopK,
    TopLogprobs,
)
from engine_worker.scheduling.owner import Owner

MAX_BATCH_CHOICES = 256
IGNORED_FIELDS = {
    "user",
    "store",
    "metadata",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
}

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Stop = Annotated[str, Field(max_length=256)]


def minus_one_as_none(value: Any) -> Any:
    return None if value == -1 else value


class StreamOptions(Body):
    ignored = {"include_obfuscation"}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class DebugConfig(Body):
    """As in MLC-LLM."""

    ignored = {"pinned_system_prompt", "grammar_execution_mode"}
    neutral = {"disagg_config": ()}

    ignore_eos: bool = False
    special_request: Literal["query_engine_metrics"] | None = None


class Sampling(Body):
    """What passes to the engine as it is. Unset values come from the model's folder."""

    n: ChoiceCount = 1
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: Probability | None = None
    min_p: Probability | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: RepetitionPenalty | None = None
    logit_bias: LogitBias = {}
    allowed_token_ids: Annotated[TokenIds, Field(min_length=1)] | None = None
    min_tokens: int = Field(default=0, ge=0, lt=2**31)
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False


class Scheduling(Body):
    """How a request shares the engine with others."""

    priority: int = Field(default=0, ge=-(2**63), lt=2**63)
    service_tier: str | None = None
    cache_salt: str = Field(default="", max_length=1024)

    def owner(self) -> Owner:
        return Owner(priority=self.priority, is_flex=self.service_tier == "flex", cache_salt=self.cache_salt)


class CommonFields(Sampling, Scheduling, ConstrainedAnswer, GenerationBody):
    reply_kind: ClassVar[type[ChoicesReply]]
    ignored = IGNORED_FIELDS | {"prediction", "guided_decoding_backend", "spaces_between_special_tokens"}
    neutral = UNSUPPORTED

    model: str | None = None
    seed: Seed | None = None
    stop: Annotated[list[Stop], Field(max_length=32), string_shorthand(lambda stop: [stop], Stop | list[Stop])] = []
    stop_token_ids: list[TokenId] = Field(default=[], max_length=32)
    ignore_eos: bool = False
    bad_words: list[Annotated[Stop, Field(min_length=1)]] = Field(default=[], max_length=1024, fail_fast=True)
    truncate_prompt_tokens: PositiveInt | Literal[-1] | None = None
    truncation_side: Literal["left", "right"] = "left"
    prompt_logprobs: TopLogprobs | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    debug_config: DebugConfig = DebugConfig()

    @model_validator(mode="after")
    def _check_prompt_logprobs(self) -> Self:
        if self.stream and self.prompt_logprobs is not None:
            raise ValueError("prompt_logprobs cannot be streamed")
        return self

    @property
    def asks_about_server(self) -> bool:
        return self.debug_config.special_request is not None

    async def reply(self, reply_id: str, frontend: Frontend, stream: DeltaStream) -> Reply:
        metrics = await frontend.metrics() if self.asks_about_server else None
        has_usage = self.stream_options.include_usage
        is_continuous = has_usage and self.stream_options.continuous_usage_stats
        return self.reply_kind(reply_id, frontend, stream, self.stream, has_usage, metrics, is_continuous)

    def _request(self, prompt: Chat | list[Prompt], **options: Any) -> GenerationRequest:
        if self.asks_about_server:
            return GenerationRequest([])
        stops = self.model_dump(include={"stop", "stop_token_ids", "ignore_eos"})
        length = self.truncate_prompt_tokens
        return GenerationRequest(
            prompt,
            self.model_dump(include=set(Sampling.model_fields), exclude_none=True),
            minus_one_as_none(self.seed),
            owner=self.owner(),
            truncation=Truncation(minus_one_as_none(length), self.truncation_side) if length else None,
            **self.model_dump(
                include={"bad_words", "prompt_logprobs", "return_token_ids", "return_tokens_as_token_ids"}
            ),
            **self.constraint_options(),
            **options | ({"ignore_eos": True} if self.debug_config.ignore_eos else stops),
        )


class Conversation(Body):
    """What decides a chat's prompt."""

    neutral = UNSUPPORTED_IN_CHAT

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = "auto"
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    documents: list[Json] | None = None
    chat_template_kwargs: Json = Field(default={}, max_length=64)
    reasoning_effort: ReasoningEffort | None = None

    @model_validator(mode="after")
    def _check_ending(self) -> Self:
        if (
            self.continue_final_message
            and self.add_generation_prompt
            and "add_generation_prompt" in self.model_fields_set
        ):
            raise ValueError("continue_final_message and add_generation_prompt cannot both be true")
        return self

    def to_chat(self, parallel_tool_calls: bool = True) -> Chat:
        choice, allowed = self.tool_choice, None
        if isinstance(choice, AllowedToolsChoice):
            allowed = [tool.function.name for tool in choice.allowed_tools.tools]
            choice = choice.allowed_tools.mode
        return Chat(
            [message.to_message() for message in self.messages],
            [tool.function.to_tool() for tool in self.tools],
            choice if isinstance(choice, str) else "required",
            None if isinstance(choice, str) else choice.function.name,
            parallel_tool_calls,
            self.add_generation_prompt,
            self.reasoning_effort,
            self.chat_template_kwargs | ({"documents": self.documents} if self.documents else {}),
            self.continue_final_message,
            allowed,
        )


class ChatRequest(CommonFields, Conversation):
    id_prefix = "chatcmpl-"
    reply_kind = ChatReply
    neutral = UNSUPPORTED | UNSUPPORTED_IN_CHAT | {"echo": (False,)}

    max_tokens: Annotated[PositiveInt | None, BeforeValidator(minus_one_as_none)] = None
    max_completion_tokens: PositiveInt | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    parallel_tool_calls: bool = True
    include_reasoning: bool = True

    @model_validator(mode="after")
    def _check_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    def to_request(self) -> GenerationRequest:
        limit = self.max_completion_tokens or self.max_tokens
        top_logprobs = self.top_logprobs if self.logprobs else None
        return self._request(
            self.to_chat(self.parallel_tool_calls),
            max_tokens=limit,
            top_logprobs=top_logprobs,
            include_reasoning=self.include_reasoning,
        )


def _as_batch(given: Any) -> list[Prompt]:
    prompts = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
    if len(prompts) > MAX_BATCH_CHOICES:
        raise ValueError(f"a batch may have up to {MAX_BATCH_CHOICES} prompts")
    for prompt in prompts:
        if not (isinstance(prompt, str) or (isinstance(prompt, list) and all(type(token) is int for token in prompt))):
            raise ValueError("must be a string, a list of token ids, or a list of those")
    return prompts


class CompletionRequest(CommonFields):
    id_prefix = "cmpl-"
    reply_kind = CompletionReply
    neutral = UNSUPPORTED | {"messages": ([],), "tools": ([],), "max_completion_tokens": ()}

    prompt: Annotated[list[Prompt], PlainValidator(_as_batch, json_schema_input_type=Prompt | list[Prompt])]
    max_tokens: Annotated[int, Field(ge=-1)] = 16
    logprobs: Annotated[TopLogprobs | None, BeforeValidator(lambda given: None if given is False else given)] = None
    echo: bool = False
    add_special_tokens: bool = True

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if len(self.prompt) * self.n > MAX_BATCH_CHOICES:
            raise ValueError(f"n times the number of prompts may be up to {MAX_BATCH_CHOICES}")
        return self

    def to_request(self) -> GenerationRequest:
        limit = minus_one_as_none(self.max_tokens)
        return self._request(
            self.prompt,
            max_tokens=limit,
            top_logprobs=self.logprobs,
            echo=self.echo,
            add_special_tokens=self.add_special_tokens,
        )
