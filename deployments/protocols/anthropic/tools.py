"""Anthropic's tools, the choice among them, and the blocks that add and remove one within a conversation."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from deployments.frontend.conventions.arguments import to_json
from deployments.frontend.request import ChatTool, Json
from deployments.protocols.body import Body
from deployments.protocols.openai.messages import MAX_TOOLS, ToolName
from deployments.protocols.openai.responses_tools import refuse_other_tools
from engine_worker.errors import RequestError


class Tool(Body):
    ignored = {"cache_control", "eager_input_streaming", "defer_loading"}
    neutral = {"allowed_callers": (["direct"],)}

    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Json
    input_examples: list[Json] = Field(default=[], fail_fast=True)
    strict: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_anthropics_own(cls, given: Any) -> Any:
        return refuse_other_tools(given, ("custom",))

    def to_tool(self) -> ChatTool:
        examples = [f"Example input: {to_json(example)}" for example in self.input_examples]
        description = "\n".join(filter(None, [self.description, *examples])) or None
        return ChatTool(self.name, description, self.input_schema, self.strict)


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("the type tool and the field name go together")
        return self

    @property
    def mode(self) -> Literal["none", "auto", "required"]:
        return "none" if self.type == "none" else "auto" if self.type == "auto" else "required"


class ToolReference(Body):
    type: Literal["tool_reference"]
    name: str


class ToolDefinition(Body):
    type: Literal["tool_definition"]
    definition: Tool

    @property
    def name(self) -> str:
        return self.definition.name


class ToolAddition(Body):
    ignored = {"cache_control"}

    type: Literal["tool_addition"]
    tool: ToolReference | ToolDefinition = Field(discriminator="type")


class ToolRemoval(Body):
    ignored = {"cache_control"}

    type: Literal["tool_removal"]
    tool: ToolReference


def tools_after(changes: list[ToolAddition | ToolRemoval], declared: list[Tool]) -> list[Tool]:
    """A template takes one list of tools, so it gets those that are in force at the end."""
    defined = {
        change.tool.name: change.tool.definition for change in changes if isinstance(change.tool, ToolDefinition)
    }
    tools = [*(tool for tool in declared if tool.name not in defined), *defined.values()]
    is_removed = {change.tool.name: isinstance(change, ToolRemoval) for change in changes}
    if unknown := is_removed.keys() - {tool.name for tool in tools}:
        raise RequestError(
            f"messages: the tool {min(unknown)[:128]!r} is added or removed, but is not in tools", "messages"
        )
    if len(tools) > MAX_TOOLS:
        raise RequestError(f"tools: there may be up to {MAX_TOOLS}, with those that messages add", "tools")
    return [tool for tool in tools if not is_removed.get(tool.name)]
