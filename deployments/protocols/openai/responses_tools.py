"""The tools of /v1/responses. A model knows only functions, so custom tools and namespaces are shown to it as those."""

import re
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from deployments.frontend.request import ChatTool
from deployments.protocols import ignored_fields
from deployments.protocols.body import Body, from_json
from deployments.protocols.openai.messages import MAX_TOOLS, Function, ToolName
from engine_worker.errors import RequestError

CUSTOM_ARGUMENT = "input"


def refuse_other_tools(given: Any, known: tuple[str, ...] = ("function", "custom", "namespace")) -> Any:
    if isinstance(given, dict) and isinstance(kind := given.get("type"), str) and kind not in known:
        raise ValueError(f"tools of the type {kind[:40]!r} are not supported, so turn them off in the client")
    return given


def _without_cached_search(tools: Any) -> Any:
    """Codex offers this tool to every server, unless its user turns it off."""

    def is_cached_search(tool: Any) -> bool:
        return isinstance(tool, dict) and tool.get("type") == "web_search" and tool.get("external_web_access") is False

    if not (isinstance(tools, list) and any(map(is_cached_search, tools))):
        return tools
    ignored_fields.report(["tools[].web_search"])
    return [tool for tool in tools if not is_cached_search(tool)]


class FunctionTool(Function):
    ignored = {"defer_loading", "output_schema"}

    type: Literal["function"]


class CustomFormat(Body):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class CustomTool(Body):
    ignored = {"defer_loading"}

    type: Literal["custom"]
    name: ToolName
    description: str | None = None
    format: CustomFormat = CustomFormat()

    def to_tool(self) -> ChatTool:
        """It is strict, so that `CustomInput` can rely on the form of its arguments."""
        argument, grammar = {"type": "string"}, self.format.definition
        if grammar and self.format.syntax == "regex":
            argument["pattern"] = f"^(?:{grammar})$"
        elif grammar:  # Lark cannot constrain the inside of a JSON string
            argument["description"] = f"Text that follows this Lark grammar:\n{grammar}"
        schema = {"type": "object", "properties": {CUSTOM_ARGUMENT: argument}, "required": [CUSTOM_ARGUMENT]}
        return ChatTool(self.name, self.description, schema | {"additionalProperties": False}, strict=True)


class Namespace(Body):
    type: Literal["namespace"]
    name: ToolName
    description: str | None = None
    tools: list[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]] = Field(
        max_length=MAX_TOOLS, fail_fast=True
    )


AnyTool = FunctionTool | CustomTool | Namespace
Tools = Annotated[
    list[Annotated[AnyTool, Field(discriminator="type"), BeforeValidator(refuse_other_tools)]],
    Field(max_length=MAX_TOOLS, fail_fast=True),
    BeforeValidator(_without_cached_search),
]


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


@dataclass(frozen=True)
class ShownTool:
    """A function that the model sees, and the client's tool that it stands for."""

    function: ChatTool
    name: str
    namespace: str | None
    is_custom: bool


def shown_tools(tools: list[AnyTool]) -> list[ShownTool]:
    shown = []
    for tool in tools:
        namespace = tool.name if isinstance(tool, Namespace) else None
        for number, member in enumerate(tool.tools if isinstance(tool, Namespace) else [tool]):
            function = replace(member.to_tool(), name=flat_name(namespace, member.name))
            if namespace and tool.description and number == 0:  # once is enough, and it may be long
                about = f"About the {namespace} tools: {tool.description}"
                function = replace(function, description="\n\n".join(filter(None, [function.description, about])))
            shown.append(ShownTool(function, member.name, namespace, isinstance(member, CustomTool)))
    if len(shown) > MAX_TOOLS:
        raise RequestError(f"tools: there may be up to {MAX_TOOLS}, with those in namespaces", "tools")
    return shown


class NamedChoice(Body):
    type: Literal["function", "custom", "namespace"]
    name: str
    namespace: str | None = None

    def functions(self, tools: list[ShownTool]) -> list[str]:
        """A name without a namespace is that of a tool outside any, if there is one."""
        if self.type == "namespace":
            found = [tool for tool in tools if tool.namespace == self.name]
        else:
            named = [tool for tool in tools if tool.name == self.name]
            found = [tool for tool in named if tool.namespace == self.namespace] or ([] if self.namespace else named)
        if not found:
            raise RequestError("tool_choice asks for a tool that is not in tools", "tool_choice")
        return [tool.function.name for tool in found]


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedChoice] = Field(max_length=MAX_TOOLS, fail_fast=True)


class CustomInput:
    """Reads a custom tool's input out of its function's arguments, as they arrive."""

    _OPENING = re.compile(r'[^:]*:\s*"')
    # Whole characters of a JSON string. The first half of a surrogate pair waits for what follows it.
    _CHARACTERS = re.compile(
        r'(?:[^"\\]+|\\[^u]|\\u(?!d[89ab])....|\\u....(?:\\ud[c-f]..|(?=[^\\]|\\[^u]|\\u....)))*+', re.I
    )

    def __init__(self) -> None:
        self._unread = ""
        self._has_begun = False

    def add(self, arguments: str) -> str:
        self._unread += arguments
        if not self._has_begun:
            if not (opening := self._OPENING.match(self._unread)):
                return ""
            self._unread, self._has_begun = self._unread[opening.end() :], True
        whole = self._CHARACTERS.match(self._unread)
        assert whole  # it may be empty
        self._unread = self._unread[whole.end() :]
        return from_json(f'"{whole[0]}"')
