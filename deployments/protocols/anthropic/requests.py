"""The bodies of /v1/messages and /v1/messages/count_tokens."""

from typing import Literal

from pydantic import Field, PositiveInt

from deployments.frontend.frontend import Frontend
from deployments.frontend.request import Chat, ChatMessage, GenerationRequest, Json
from deployments.frontend.stream import DeltaStream
from deployments.frontend.workers import Load
from deployments.protocols.adapter import GenerationBody, Reply
from deployments.protocols.anthropic.blocks import Texts
from deployments.protocols.anthropic.messages import Effort, Message, to_messages
from deployments.protocols.anthropic.reply import MessageReply
from deployments.protocols.anthropic.tools import Tool, ToolAddition, ToolChoice, ToolRemoval, tools_after
from deployments.protocols.body import Body
from deployments.protocols.openai.messages import MAX_MESSAGES, MAX_TOOLS
from deployments.protocols.openai.requests import ReasoningEffort, Sampling, Scheduling, Stop, minus_one_as_none
from deployments.protocols.openai.structured_outputs import ConstrainedAnswer
from deployments.protocols.openai.unsupported import ONLY_IN_CHAT, UNSUPPORTED, UNSUPPORTED_IN_CHAT
from engine_worker.errors import RequestError
from engine_worker.generation_config import Seed


class Thinking(Body):
    """`budget_tokens` and `display` have no effect, so they are reported as unknown fields are."""

    type: Literal["enabled", "adaptive", "disabled", "between_tools"]

    @property
    def is_on(self) -> bool:
        return self.type in ("enabled", "adaptive")


class JsonFormat(Body):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Effort):
    format: JsonFormat | None = None


class ContextEdit(Body):
    """Claude Code always sends this one. The model's template decides which earlier thoughts it shows."""

    ignored = {"keep"}

    type: Literal["clear_thinking_20251015"]


class ContextManagement(Body):
    edits: list[ContextEdit] = Field(default=[], fail_fast=True)


class CountTokensRequest(Body):
    """What decides the prompt."""

    ignored = {"metadata", "cache_control", "diagnostics", "inference_geo", "speed", "fallbacks"}
    neutral = UNSUPPORTED_IN_CHAT | {
        "container": (),
        "mcp_servers": ([],),
        "compaction": (),
        "thread": (),
        "resumption": ({"type": "disabled"},),
    }

    model: str | None = None
    system: Texts = []
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    context_management: ContextManagement | None = None
    chat_template_kwargs: Json = Field(default={}, max_length=64)

    def to_chat(self) -> Chat:
        messages = [*to_messages(self.system, self.messages)]
        if messages[-1:] == [ChatMessage("assistant")]:  # an empty prefill
            messages.pop()
        if not 0 < len(messages) <= MAX_MESSAGES:
            raise RequestError(f"messages: there must be 1 to {MAX_MESSAGES} turns and tool results", "messages")
        is_prefill = messages[-1].role == "assistant" and not messages[-1].tool_calls
        blocks = (block for message in self.messages for block in message.content)
        changes = [block for block in blocks if isinstance(block, ToolAddition | ToolRemoval)]
        switches = {"enable_thinking": True, "thinking": True} if self.thinking and self.thinking.is_on else {}
        return Chat(
            messages,
            [tool.to_tool() for tool in tools_after(changes, self.tools)],
            self.tool_choice.mode,
            self.tool_choice.name,
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            add_generation_prompt=not is_prefill,
            continue_final_message=is_prefill,
            reasoning_effort=self._effort(),
            template_variables=switches | self.chat_template_kwargs,
        )

    def _effort(self) -> ReasoningEffort | None:
        if self.thinking and not self.thinking.is_on:
            return "none"
        configs = [self.output_config, *(message.output_config for message in self.messages)]
        return next((config.effort for config in reversed(configs) if config.effort), None)


class MessagesRequest(CountTokensRequest, Sampling, Scheduling, GenerationBody):
    id_prefix = "msg_"
    neutral = (
        CountTokensRequest.neutral
        | UNSUPPORTED
        | ONLY_IN_CHAT
        | {name: ({"type": "text"},) if name == "response_format" else () for name in ConstrainedAnswer.model_fields}
        | {"stop": ([],), "stop_token_ids": ([],), "ignore_eos": (False,)}
    )

    max_tokens: PositiveInt | None = None
    n: Literal[1] = 1
    seed: Seed | None = None
    stop_sequences: list[Stop] = Field(default=[], max_length=32)
    output_format: JsonFormat | None = Field(default=None, description="The earlier name of output_config.format.")
    stream: bool = False

    def to_request(self) -> GenerationRequest:
        format = self.output_config.format or self.output_format
        return GenerationRequest(
            self.to_chat(),
            self.model_dump(include=set(Sampling.model_fields), exclude_none=True),
            minus_one_as_none(self.seed),
            self.max_tokens,
            json_schema=format.schema_ if format else None,
            stop=self.stop_sequences,
            owner=self.owner(),
        )

    async def reply(self, reply_id: str, frontend: Frontend, stream: DeltaStream) -> Reply:
        return MessageReply(reply_id, frontend, stream, self.stream, self.max_tokens, self.stop_sequences)


async def count_tokens(content: bytes, frontend: Frontend, load: Load) -> Json:
    chat = await frontend.workers.run(load, lambda: CountTokensRequest.parse(content).to_chat())
    return {"input_tokens": len(await frontend.tokenize(chat, False, load))}
