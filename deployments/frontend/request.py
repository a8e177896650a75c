"""A request as the frontend takes it. It belongs to no protocol: each protocol's adapter builds one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from deployments.frontend.pooling.prompt import Pairs, Texts
from deployments.frontend.truncation import Truncation
from engine_worker.errors import RequestError
from engine_worker.scheduling.owner import Owner

if TYPE_CHECKING:
    from deployments.frontend.text_constraints import TextConstraint

Json = dict[str, Any]
Prompt = str | list[int]

MAX_IMAGES = 256  # in a request


@dataclass(frozen=True)
class ChatImage:
    url: str = field(repr=False)
    is_one_crop: bool = False


@dataclass(frozen=True)
class ChatToolCall:
    id: str
    name: str
    arguments: Json | str  # text if the call was cut short


@dataclass
class ChatMessage:
    role: str  # system, developer, user, assistant or tool
    content: list[str | ChatImage] = field(default_factory=list)
    name: str | None = None
    tool_calls: list[ChatToolCall] = field(default_factory=list)
    tool_call_id: str | None = None
    reasoning: str | None = None


@dataclass(frozen=True)
class ChatTool:
    name: str
    description: str | None = None
    parameters: Json | None = None  # a JSON schema
    strict: bool = False


@dataclass(frozen=True)
class Chat:
    messages: list[ChatMessage]
    tools: Sequence[ChatTool] = ()
    tool_choice: Literal["none", "auto", "required"] = "auto"
    required_tool: str | None = None  # narrows `required` to one call of this tool
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    reasoning_effort: str | None = None
    template_variables: Json = field(default_factory=dict)
    continue_final_message: bool = False  # the answer is the rest of the last message
    allowed_tools: Sequence[str] | None = None  # the model is shown every tool, and may call only these

    def __post_init__(self) -> None:
        if len(self.images) > MAX_IMAGES:
            raise RequestError(f"messages: a request may have up to {MAX_IMAGES} images", "messages")
        if len({tool.name for tool in self.tools}) < len(self.tools):
            raise RequestError("tools: two have the same name")
        is_missing = set(self.allowed_tools or ()) - {tool.name for tool in self.tools}
        if is_missing or (self.tool_choice == "required" and not self.callable_tools):
            raise RequestError("tool_choice asks for a tool that is not in tools")
        if self.continue_final_message and self.messages[-1].tool_calls:
            raise RequestError("A message that has tool calls cannot be continued.", "continue_final_message")
        if taken := {"messages", "tools", "add_generation_prompt"} & set(self.template_variables):
            raise RequestError(f"chat_template_kwargs cannot set {min(taken)}; use the field of that name")

    @property
    def images(self) -> list[ChatImage]:
        return [part for message in self.messages for part in message.content if isinstance(part, ChatImage)]

    @property
    def callable_tools(self) -> list[ChatTool]:
        names = self.allowed_tools if self.required_tool is None else [self.required_tool]
        return [tool for tool in self.tools if self.tool_choice != "none" and (names is None or tool.name in names)]


@dataclass(frozen=True)
class GenerationRequest:
    prompt: Chat | list[Prompt] | Texts | Pairs  # to answer, to continue, to embed or to score
    sampling: Json = field(default_factory=dict)  # fields of `GenerationConfig`; the rest are the model's defaults
    seed: int | None = None
    max_tokens: int | None = None
    top_logprobs: int | None = None  # None asks for no logprobs at all
    echo: bool = False
    json_schema: Json | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False  # leaves out the model's own stops
    owner: Owner = field(default_factory=Owner)
    is_schema_strict: bool = True  # otherwise the keywords that cannot be enforced are skipped
    constraint: "TextConstraint | None" = None  # in place of a schema
    bad_words: Sequence[str] = ()
    truncation: Truncation | None = None
    add_special_tokens: bool = True  # to a text that is continued
    prompt_logprobs: int | None = None  # how many alternatives to give for each token of the prompt
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False  # logprobs then name a token as `token_id:5`
    include_reasoning: bool = True
