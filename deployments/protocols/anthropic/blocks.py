"""The content blocks of Anthropic's messages."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from deployments.frontend.request import ChatImage, ChatMessage, ChatToolCall, Json
from deployments.protocols.anthropic.tools import ToolAddition, ToolRemoval
from deployments.protocols.body import Body, string_shorthand
from deployments.protocols.openai.messages import MAX_PARTS

Parts = list[str | ChatImage]

_BY_TYPE = Field(discriminator="type")
_BOUNDED = Field(max_length=MAX_PARTS, fail_fast=True)


def _as_blocks(text: str) -> list[Json]:
    return [{"type": "text", "text": text}]


class Text(Body):
    ignored = {"cache_control", "citations", "parsed_output"}

    type: Literal["text"]
    text: str

    def parts(self) -> Parts:
        return [self.text] if self.text else []


Texts = Annotated[list[Text], _BOUNDED, string_shorthand(_as_blocks, str | list[Text])]


class Base64Source(Body):
    ignored = {"media_type"}  # the file's own bytes say what it is

    type: Literal["base64"]
    data: str = Field(repr=False)

    @property
    def url(self) -> str:
        return f"data:;base64,{self.data}"


class UrlSource(Body):
    type: Literal["url"]
    url: str = Field(repr=False)


class Image(Body):
    ignored = {"cache_control"}

    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, _BY_TYPE]

    def parts(self) -> Parts:
        return [ChatImage(self.source.url)]


class TextSource(Body):
    ignored = {"media_type"}

    type: Literal["text"]
    data: str

    def parts(self) -> Parts:
        return [self.data]


class ContentSource(Body):
    type: Literal["content"]
    content: Annotated[
        list[Annotated[Text | Image, _BY_TYPE]], _BOUNDED, string_shorthand(_as_blocks, str | list[Text | Image])
    ]

    def parts(self) -> Parts:
        return [part for block in self.content for part in block.parts()]


def _refuse_files(source: Any) -> Any:
    if isinstance(source, dict) and source.get("type") in ("base64", "url", "file"):
        raise ValueError("PDFs and files are not read, so send their text")
    return source


class Document(Body):
    ignored = {"cache_control"}
    neutral = {"citations": ({}, {"enabled": False})}

    type: Literal["document"]
    source: Annotated[
        TextSource | ContentSource,
        _BY_TYPE,
        BeforeValidator(_refuse_files),
    ]
    title: str = ""
    context: str = ""

    def parts(self) -> Parts:
        return [*filter(None, [self.title, self.context]), *self.source.parts()]


class SearchResult(Body):
    ignored = {"cache_control"}
    neutral = Document.neutral

    type: Literal["search_result"]
    source: str
    title: str
    content: Texts

    def parts(self) -> Parts:
        return [self.title, self.source, *(block.text for block in self.content)]


class FoundTool(Body):
    """A result of the client's own search for tools. The model has been shown every tool, so the name is enough."""

    ignored = {"cache_control"}

    type: Literal["tool_reference"]
    tool_name: str

    def parts(self) -> Parts:
        return [self.tool_name]


Readable = Text | Image | Document | SearchResult | FoundTool


class ToolResult(Body):
    ignored = {"cache_control"}

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        list[Annotated[Readable, _BY_TYPE]], _BOUNDED, string_shorthand(_as_blocks, str | list[Readable])
    ] = []
    is_error: bool = False

    def to_message(self) -> ChatMessage:
        parts = [part for block in self.content for part in block.parts()]
        # No chat template has a place for `is_error`.
        return ChatMessage("tool", ["Error:", *parts] if self.is_error else parts, tool_call_id=self.tool_use_id)


class ToolUse(Body):
    ignored = {"cache_control", "caller"}

    type: Literal["tool_use"]
    id: str
    name: str
    input: Json = {}

    def to_call(self) -> ChatToolCall:
        return ChatToolCall(self.id, self.name, self.input)


class Thought(Body):
    """A redacted one has no text."""

    ignored = {"cache_control", "signature", "data"}

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


Block = Readable | ToolResult | ToolUse | Thought | ToolAddition | ToolRemoval
Blocks = Annotated[list[Annotated[Block, _BY_TYPE]], _BOUNDED, string_shorthand(_as_blocks, str | list[Block])]
