"""Anthropic's messages, as the messages of a chat."""

from collections.abc import Iterator
from itertools import groupby
from typing import Literal, Self

from pydantic import model_validator

from deployments.frontend.request import ChatMessage
from deployments.protocols.anthropic.blocks import Block, Blocks, Readable, Text, Thought, ToolResult, ToolUse
from deployments.protocols.body import Body
from deployments.protocols.openai.requests import ReasoningEffort

# Claude Code's first system block. It differs between requests, so it would spoil every cached prefix.
BILLING_HEADER = "x-anthropic-billing-header:"
ROLE_OF_BLOCK = {
    "tool_result": "user",
    "tool_use": "assistant",
    "thinking": "assistant",
    "redacted_thinking": "assistant",
    "tool_addition": "system",
    "tool_removal": "system",
}


class Effort(Body):
    effort: ReasoningEffort | None = None


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: Blocks = []
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: Effort = Effort()

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.role != "system" and "content" not in self.model_fields_set:
            raise ValueError(f"a message with the role {self.role} needs content")
        for block in self.content:
            if (role := ROLE_OF_BLOCK.get(block.type, self.role)) != self.role:
                raise ValueError(f"a {block.type} block belongs in a message with the role {role}")
        return self


def to_messages(system: list[Text], messages: list[Message]) -> Iterator[ChatMessage]:
    """As in Anthropic's API, neighbours with the same role are one turn."""
    last_user = max((number for number, message in enumerate(messages) if message.role == "user"), default=0)
    shown = [
        message
        for number, message in enumerate(messages)
        if not (message.role == "system" and message.clear_at == "next_user_message" and number < last_user)
    ]
    yield from _turn("system", [*system])
    for role, run in groupby(shown, lambda message: message.role):
        yield from _turn(role, [block for message in run for block in message.content])


def _turn(role: str, blocks: list[Block]) -> list[ChatMessage]:
    if role == "system":
        blocks = [_without_billing_header(block) if isinstance(block, Text) else block for block in blocks]
    parts = [part for block in blocks if isinstance(block, Readable) for part in block.parts()]
    if role == "assistant":
        calls = [block.to_call() for block in blocks if isinstance(block, ToolUse)]
        thoughts = [block.thinking for block in blocks if isinstance(block, Thought) and block.thinking]
        return [ChatMessage(role, parts, tool_calls=calls, reasoning="\n".join(thoughts) or None)]
    results = [block.to_message() for block in blocks if isinstance(block, ToolResult)]
    return [*results, ChatMessage(role, parts)] if parts or (role == "user" and not results) else results


def _without_billing_header(block: Text) -> Text:
    """Only its line goes, since a gateway may have joined the system blocks."""
    if not block.text.startswith(BILLING_HEADER):
        return block
    return block.model_copy(update={"text": block.text.partition("\n")[2]})
