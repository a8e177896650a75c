"""The parts of a chat request: messages, tools and the response format."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Discriminator, Field, Tag, ValidationInfo, model_validator

from deployments.frontend.request import ChatImage, ChatMessage, ChatTool, ChatToolCall, Json
from deployments.protocols.body import Body, Containers, from_json, string_shorthand

MAX_MESSAGES = 4096
MAX_PARTS = 256
MAX_TOOLS = 256

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
TextType = Literal["text", "input_text", "output_text", "reasoning_text"]
Detail = Literal["auto", "low", "high", "original"]


def _from_text(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, str):
        return value
    (info.context or Containers()).add(value.encode())
    return from_json(value or "{}")


JsonOrItsText = Annotated[Json, BeforeValidator(_from_text, json_schema_input_type=str | Json)]
# A call that was cut short comes back in the history as it was, so text that is not a JSON object stays text.
Arguments = Annotated[JsonOrItsText | str, Field(union_mode="left_to_right")]


class TextPart(Body):
    ignored = {"cache_control", "annotations", "logprobs", "parsed", "id"}

    type: TextType
    text: str


class ImageUrl(Body):
    ignored = {"format"}

    url: str = Field(repr=False)
    detail: Detail = "auto"


class ImagePart(Body):
    """The Responses API has a string for `image_url`, and `detail` beside it."""

    ignored = {"cache_control"}

    type: Literal["image_url", "input_image"]
    image_url: Annotated[ImageUrl, string_shorthand(lambda url: {"url": url}, str | ImageUrl)]
    detail: Detail = "auto"

    def to_image(self) -> ChatImage:
        return ChatImage(self.image_url.url, is_one_crop="low" in (self.detail, self.image_url.detail))


def _kind_of_part(part: Any) -> str | None:
    kind = part.get("type") if isinstance(part, dict) else getattr(part, "type", None)
    return "image" if kind in ("image_url", "input_image") else "text" if kind in get_args(TextType) else None


Part = Annotated[
    Annotated[TextPart, Tag("text")] | Annotated[ImagePart, Tag("image")],
    Discriminator(_kind_of_part, custom_error_type="part", custom_error_message="a part must be text or an image_url"),
]
Content = Annotated[
    list[Part],
    Field(max_length=MAX_PARTS, fail_fast=True),
    string_shorthand(lambda text: [{"type": "text", "text": text}], str | list[Part]),
]


def to_content(parts: list[Part]) -> list[str | ChatImage]:
    return [part.text if isinstance(part, TextPart) else part.to_image() for part in parts]


class FunctionCall(Body):
    ignored = {"parsed_arguments"}

    name: str
    arguments: Arguments = {}


class ToolCall(Body):
    ignored = {"index"}

    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Body):
    ignored = {"annotations", "parsed", "cache_control", "provider_specific_fields"}
    neutral = {"function_call": (), "audio": (), "refusal": ("",), "prefix": (False,), "partial": (False,)}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = []
    name: str | None = None
    tool_calls: list[ToolCall] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        if self.role != "assistant" and self.tool_calls:
            raise ValueError("only an assistant message can have tool_calls")
        return self

    def to_message(self) -> ChatMessage:
        calls = [ChatToolCall(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
        reasoning = self.reasoning_content or self.reasoning
        return ChatMessage(self.role, to_content(self.content), self.name, calls, self.tool_call_id, reasoning)


class Function(Body):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False

    def to_tool(self) -> ChatTool:
        return ChatTool(self.name, self.description, self.parameters, self.strict)


class Tool(Body):
    ignored = {"cache_control"}

    type: Literal["function"]
    function: Function


class FunctionName(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"]
    function: FunctionName


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class AllowedToolsChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


ToolChoice = (
    Literal["none", "auto", "required"] | Annotated[NamedTool | AllowedToolsChoice, Field(discriminator="type")]
)


class NamedSchema(Body):
    ignored = {"name", "description"}

    schema_: Json = Field(default={}, alias="schema")
    strict: bool = True


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    schema_: JsonOrItsText | None = Field(default=None, alias="schema", description="As in MLC-LLM.")

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema and the field json_schema go together")
        if self.schema_ is not None and self.type != "json_object":
            raise ValueError("schema needs the type json_object")
        return self

    @property
    def is_strict(self) -> bool:
        return self.json_schema is None or self.json_schema.strict

    @property
    def wanted_schema(self) -> Json | None:
        if self.json_schema is not None:
            return self.json_schema.schema_
        return None if self.type == "text" else self.schema_ or {"type": "object"}
