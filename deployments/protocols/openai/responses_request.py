"""The body of a /v1/responses request."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from deployments.frontend.frontend import Frontend
from deployments.frontend.request import Chat, ChatMessage, ChatToolCall, GenerationRequest, Json
from deployments.frontend.stream import DeltaStream
from deployments.protocols.adapter import GenerationBody, Reply
from deployments.protocols.body import Body, string_shorthand
from deployments.protocols.openai.messages import MAX_MESSAGES, MAX_TOOLS, Arguments, Content, Function, to_content
from deployments.protocols.openai.requests import IGNORED_FIELDS, ReasoningEffort, Scheduling, minus_one_as_none
from deployments.protocols.openai.responses_reply import ResponsesReply
from engine_worker.generation_config import Probability, Seed, Temperature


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
    arguments: Arguments


class InputResult(Body):
    ignored = {"id", "status"}

    type: Literal["function_call_output"]
    call_id: str
    output: Content


class InputReasoning(Body):
    ignored = {"id", "status", "summary", "encrypted_content"}

    type: Literal["reasoning"]
    content: Content = []


AnyItem = InputMessage | InputCall | InputResult | InputReasoning


def _with_type(item: Any) -> Any:
    return item | {"type": "message"} if isinstance(item, dict) and item.get("type") is None else item


Item = Annotated[AnyItem, Field(discriminator="type"), BeforeValidator(_with_type)]


class FunctionTool(Function):
    type: Literal["function"]

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_types(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(kind := given.get("type"), str) and kind != "function":
            raise ValueError(f"tools of the type {kind[:40]!r} are not supported, so turn them off in the client")
        return given


class FunctionChoice(Body):
    type: Literal["function"]
    name: str


class TextFormat(Body):
    ignored = {"name", "description", "strict"}

    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: Json = Field(default={}, alias="schema")


class TextOptions(Body):
    neutral = {"verbosity": ("medium",)}

    format: TextFormat = TextFormat()


class ReasoningOptions(Body):
    ignored = {"summary", "generate_summary"}

    effort: ReasoningEffort | None = None


class ResponsesRequest(Scheduling, GenerationBody):
    """Nothing is stored, so each request carries its whole conversation."""

    id_prefix = "resp_"
    ignored = IGNORED_FIELDS | {"stream_options", "client_metadata"}
    neutral = {
        "background": (False,),
        "include": ([], ["reasoning.encrypted_content"]),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }

    model: str | None = None
    input: Annotated[
        list[Item],
        Field(min_length=1, max_length=MAX_MESSAGES - 1, fail_fast=True),
        string_shorthand(lambda text: [{"role": "user", "content": text}], str | list[AnyItem]),
    ]
    instructions: str | None = None
    max_output_tokens: PositiveInt | None = None
    temperature: Temperature | None = None
    top_p: Probability | None = None
    seed: Seed | None = None
    tools: list[FunctionTool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | FunctionChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    stream: bool = False

    def to_request(self) -> GenerationRequest:
        choice = self.tool_choice
        chat = Chat(
            self._messages(),
            [tool.to_tool() for tool in self.tools],
            choice if isinstance(choice, str) else "required",
            None if isinstance(choice, str) else choice.name,
            self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
        )
        sampling = self.model_dump(include={"temperature", "top_p"}, exclude_none=True)
        schema = {"json_schema": self.text.format.schema_, "json_object": {"type": "object"}}.get(self.text.format.type)
        seed = minus_one_as_none(self.seed)
        return GenerationRequest(chat, sampling, seed, self.max_output_tokens, json_schema=schema, owner=self.owner())

    async def reply(self, reply_id: str, frontend: Frontend, stream: DeltaStream) -> Reply:
        repeated = {"instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls"}
        return ResponsesReply(reply_id, frontend, stream, self.stream, self.model_dump(include=repeated))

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
            if isinstance(item, InputCall):
                assistant("calls").tool_calls.append(ChatToolCall(item.call_id, item.name, item.arguments))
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
