"""The bodies of chat and completion requests."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, PositiveInt, model_validator

from deployments.frontend.frontend import Frontend
from deployments.frontend.request import Chat, GenerationRequest, Json, Prompt
from deployments.frontend.stream import DeltaStream
from deployments.protocols.adapter import GenerationBody, Reply
from deployments.protocols.body import Body, string_shorthand
from deployments.protocols.openai.messages import MAX_MESSAGES, MAX_TOOLS, Message, NamedTool, ResponseFormat, Tool
from deployments.protocols.openai.replies import ChatReply, ChoicesReply, CompletionReply
from engine_worker.generation_config import (
    ChoiceCount,
    LogitBias,
    Penalty,
    Probability,
    RepetitionPenalty,
    Seed,
    Temperature,
    TokenId,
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


class DebugConfig(Body):
    """As in MLC-LLM."""

    ignored = {"pinned_system_prompt", "grammar_execution_mode"}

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


class Scheduling(Body):
    """How a request shares the engine with others."""

    priority: int = Field(default=0, ge=-(2**63), lt=2**63)
    service_tier: str | None = None
    cache_salt: str = Field(default="", max_length=1024)

    def owner(self) -> Owner:
        return Owner(priority=self.priority, is_flex=self.service_tier == "flex", cache_salt=self.cache_salt)


class CommonFields(Sampling, Scheduling, GenerationBody):
    reply_kind: ClassVar[type[ChoicesReply]]
    ignored = IGNORED_FIELDS | {"prediction"}
    neutral = {
        "best_of": (1,),
        "suffix": ("",),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "min_tokens": (0,),
        "use_beam_search": (False,),
        "skip_special_tokens": (True,),
        "spaces_between_special_tokens": (True,),
        "include_stop_str_in_output": (False,),
    }

    model: str | None = None
    seed: Seed | None = None
    stop: Annotated[list[Stop], Field(max_length=32), string_shorthand(lambda stop: [stop], Stop | list[Stop])] = []
    stop_token_ids: list[TokenId] = Field(default=[], max_length=32)
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    debug_config: DebugConfig = DebugConfig()

    @property
    def asks_about_server(self) -> bool:
        return self.debug_config.special_request is not None

    async def reply(self, reply_id: str, frontend: Frontend, stream: DeltaStream) -> Reply:
        metrics = await frontend.metrics() if self.asks_about_server else None
        return self.reply_kind(reply_id, frontend, stream, self.stream, self.stream_options.include_usage, metrics)

    def _request(self, prompt: Chat | list[Prompt], **options: Any) -> GenerationRequest:
        if self.asks_about_server:
            return GenerationRequest([])
        stops = self.model_dump(include={"stop", "stop_token_ids", "ignore_eos"})
        return GenerationRequest(
            prompt,
            self.model_dump(include=set(Sampling.model_fields), exclude_none=True),
            minus_one_as_none(self.seed),
            json_schema=self.response_format.wanted_schema,
            owner=self.owner(),
            **options | ({"ignore_eos": True} if self.debug_config.ignore_eos else stops),
        )


class Conversation(Body):
    """What decides a chat's prompt."""

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    add_generation_prompt: bool = True
    chat_template_kwargs: Json = Field(default={}, max_length=64)
    reasoning_effort: ReasoningEffort | None = None

    def to_chat(self, parallel_tool_calls: bool = True) -> Chat:
        choice = self.tool_choice
        return Chat(
            [message.to_message() for message in self.messages],
            [tool.function.to_tool() for tool in self.tools],
            choice if isinstance(choice, str) else "required",
            None if isinstance(choice, str) else choice.function.name,
            parallel_tool_calls,
            self.add_generation_prompt,
            self.reasoning_effort,
            self.chat_template_kwargs,
        )


class ChatRequest(CommonFields, Conversation):
    id_prefix = "chatcmpl-"
    reply_kind = ChatReply
    neutral = CommonFields.neutral | {"echo": (False,), "continue_final_message": (False,), "function_call": ("none",)}

    max_tokens: Annotated[PositiveInt | None, BeforeValidator(minus_one_as_none)] = None
    max_completion_tokens: PositiveInt | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    parallel_tool_calls: bool = True

    @model_validator(mode="after")
    def _check_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    def to_request(self) -> GenerationRequest:
        limit = self.max_completion_tokens or self.max_tokens
        top_logprobs = self.top_logprobs if self.logprobs else None
        return self._request(self.to_chat(self.parallel_tool_calls), max_tokens=limit, top_logprobs=top_logprobs)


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

    prompt: Annotated[list[Prompt], PlainValidator(_as_batch, json_schema_input_type=Prompt | list[Prompt])]
    max_tokens: Annotated[int, Field(ge=-1)] = 16
    logprobs: Annotated[TopLogprobs | None, BeforeValidator(lambda given: None if given is False else given)] = None
    echo: bool = False

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if len(self.prompt) * self.n > MAX_BATCH_CHOICES:
            raise ValueError(f"n times the number of prompts may be up to {MAX_BATCH_CHOICES}")
        return self

    def to_request(self) -> GenerationRequest:
        limit = minus_one_as_none(self.max_tokens)
        return self._request(self.prompt, max_tokens=limit, top_logprobs=self.logprobs, echo=self.echo)
