"""The body of a /v1/responses request."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from deployments.frontend.frontend import Frontend
from deployments.frontend.request import Chat, ChatMessage, ChatToolCall, GenerationRequest, Json
from deployments.frontend.stream import DeltaStream
from deployments.protocols.adapter import GenerationBody, Reply
from deployments.protocols.body import Body, string_shorthand
from deployments.protocols.openai.messages import MAX_MESSAGES, Arguments, Content, to_content
from deployments.protocols.openai.requests import (
    IGNORED_FIELDS,
    ReasoningEffort,
    Sampling,
    Scheduling,
    Stop,
    minus_one_as_none,
)
from deployments.protocols.openai.responses_reply import ResponsesReply
from deployments.protocols.openai.responses_tools import (
    CUSTOM_ARGUMENT,
    AllowedTools,
    NamedChoice,
    ShownTool,
    Tools,
    flat_name,
    shown_tools,
)
from deployments.protocols.openai.structured_outputs import ConstrainedAnswer
from deployments.protocols.openai.unsupported import ONLY_IN_CHAT, UNSUPPORTED, UNSUPPORTED_IN_CHAT
from engine_worker.errors import RequestError
from engine_worker.generation_config import Seed, TokenId


class InputMessage(Body):
    ignored = {"id", "status", "phase"}

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class InputCall(Body):
    ignored = {"id", "status", "parsed_arguments"}

    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: Arguments

    def to_call(self) -> ChatToolCall:
        return ChatToolCall(self.call_id, flat_name(self.namespace, self.name), self.arguments)


class InputCustomCall(Body):
    ignored = {"id", "status"}

    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    def to_call(self) -> ChatToolCall:
        return ChatToolCall(self.call_id, flat_name(self.namespace, self.name), {CUSTOM_ARGUMENT: self.input})


class InputResult(Body):
    ignored = {"id", "status", "name", "namespace"}

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content


class InputReasoning(Body):
    ignored = {"id", "status", "summary", "encrypted_content"}

    type: Literal["reasoning"]
    content: Content = []


class AdditionalTools(Body):
    ignored = {"id", "role"}

    type: Literal["additional_tools"]
    tools: Tools


AnyItem = InputMessage | InputCall | InputCustomCall | InputResult | InputReasoning | AdditionalTools


def _with_type(item: Any) -> Any:
    return item | {"type": "message"} if isinstance(item, dict) and item.get("type") is None else item


Item = Annotated[AnyItem, Field(discriminator="type"), BeforeValidator(_with_type)]


class TextFormat(Body):
    ignored = {"name", "description"}

    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: Json = Field(default={}, alias="schema")
    strict: bool = True


class TextOptions(Body):
    """`verbosity` is a hint that no open model takes. Codex always sends it, so it is reported and not refused."""

    format: TextFormat = TextFormat()


class ReasoningOptions(Body):
    ignored = {"summary", "generate_summary"}

    effort: ReasoningEffort | None = None


class ResponsesRequest(Sampling, Scheduling, ConstrainedAnswer, GenerationBody):
    """Nothing is stored, so each request carries its whole conversation."""

    id_prefix = "resp_"
    ignored = IGNORED_FIELDS | {"stream_options", "client_metadata"}
    neutral = (
        UNSUPPORTED
        | UNSUPPORTED_IN_CHAT
        | ONLY_IN_CHAT
        | {
            "background": (False,),
            "include": ([], ["reasoning.encrypted_content"]),
            "top_logprobs": (0,),
            "truncation": ("disabled",),
            "context_management": ([],),
            "conversation": (),
            "max_tokens": (),
            "max_tool_calls": (),
            "previous_response_id": (),
            "prompt": (),
            # vLLM's
            "previous_input_messages": ([],),
        }
    )

    model: str | None = None
    input: Annotated[
        list[Item],
        Field(min_length=1, max_length=MAX_MESSAGES - 1, fail_fast=True),
        string_shorthand(lambda text: [{"role": "user", "content": text}], str | list[AnyItem]),
    ]
    instructions: str | None = None
    max_output_tokens: PositiveInt | None = None
    n: Literal[1] = 1
    seed: Seed | None = None
    stop: Annotated[list[Stop], Field(max_length=32), string_shorthand(lambda stop: [stop], Stop | list[Stop])] = []
    stop_token_ids: list[TokenId] = Field(default=[], max_length=32)
    ignore_eos: bool = False
    tools: Tools = []
    tool_choice: (
        Literal["none", "auto", "required"] | Annotated[NamedChoice | AllowedTools, Field(discriminator="type")]
    ) = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: Json = Field(default={}, max_length=64)
    include_reasoning: bool = True
    stream: bool = False

    def to_request(self) -> GenerationRequest:
        sampling = self.model_dump(include=set(Sampling.model_fields), exclude_none=True)
        stops = self.model_dump(include={"stop", "stop_token_ids", "ignore_eos"})
        return GenerationRequest(
            self._chat(),
            sampling,
            minus_one_as_none(self.seed),
            self.max_output_tokens,
            owner=self.owner(),
            include_reasoning=self.include_reasoning,
            **self._constraint() | stops,
        )

    async def reply(self, reply_id: str, frontend: Frontend, stream: DeltaStream) -> Reply:
        repeated = self.model_dump(include={"instructions", "max_output_tokens", "parallel_tool_calls"})
        repeated |= self.model_dump(include={"tools", "tool_choice"}, exclude_none=True)
        tools = {tool.function.name: tool for tool in self._shown_tools()}
        return ResponsesReply(reply_id, frontend, stream, self.stream, repeated, tools)

    def _constraint(self) -> Json:
        format, others = self.text.format, self.constraint_options()
        if format.type == "text":
            return others
        if any(others.get(name) is not None for name in ("json_schema", "constraint")):
            raise RequestError("text: its format cannot be combined with another constraint on the answer", "text")
        schema = format.schema_ if format.type == "json_schema" else {"type": "object"}
        return {"json_schema": schema, "is_schema_strict": format.strict}

    def _shown_tools(self) -> list[ShownTool]:
        added = [tool for item in self.input if isinstance(item, AdditionalTools) for tool in item.tools]
        return shown_tools([*self.tools, *added])

    def _chat(self) -> Chat:
        if not (messages := self._messages()):
            raise RequestError("input: it has no message", "input")
        tools, choice = self._shown_tools(), self.tool_choice
        named = [] if isinstance(choice, str) else choice.tools if isinstance(choice, AllowedTools) else [choice]
        allowed = sorted({name for each in named for name in each.functions(tools)})
        return Chat(
            messages,
            [tool.function for tool in tools],
            choice if isinstance(choice, str) else choice.mode if isinstance(choice, AllowedTools) else "required",
            parallel_tool_calls=self.parallel_tool_calls and not isinstance(choice, NamedChoice),
            allowed_tools=None if isinstance(choice, str) else allowed,
            reasoning_effort=self.reasoning.effort,
            template_variables=self.chat_template_kwargs,
        )

    def _messages(self) -> list[ChatMessage]:
        messages = [ChatMessage("system", [self.instructions])] if self.instructions else []
        given: set[str] = set()  # the parts that the last assistant message has, even if they are empty

        def assistant(part: str) -> ChatMessage:
            """A turn's reasoning, text and calls are separate items, but one message. A repeat starts the next."""
            if not messages or messages[-1].role != "assistant" or part in given - {"calls"}:
                messages.append(ChatMessage("assistant"))
                given.clear()
            given.add(part)
            return messages[-1]

        for item in self.input:
            if isinstance(item, AdditionalTools):
                continue
            if isinstance(item, InputCall | InputCustomCall):
                assistant("calls").tool_calls.append(item.to_call())
            elif isinstance(item, InputResult):
                messages.append(ChatMessage("tool", to_content(item.output), tool_call_id=item.call_id))
            elif isinstance(item, InputReasoning):
                texts = (part for part in to_content(item.content) if part and isinstance(part, str))
                assistant("reasoning").reasoning = "\n".join(texts)
            elif item.role == "assistant":
                assistant("content").content = to_content(item.content)
            else:
                messages.append(ChatMessage(item.role, to_content(item.content)))
        return messages
