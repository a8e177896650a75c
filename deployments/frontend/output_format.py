"""What the model may generate for one request. Both the grammar and the message parser follow it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from deployments.frontend.conventions.calls import GENERIC, CallConvention
from deployments.frontend.conventions.schemas import ToolSchema
from deployments.frontend.conventions.thinking import THINK, ThinkingConvention
from deployments.frontend.request import ChatTool, Json
from deployments.frontend.text_constraints import TextConstraint
from engine_worker.generation_config import Preamble
from engine_worker.text.marks import Marks


@dataclass(frozen=True)
class OutputFormat:
    schema: Json | None = None  # a JSON schema for the content
    tools: tuple[ChatTool, ...] = ()
    must_call: bool = False
    several_calls: bool = True
    calls: CallConvention = GENERIC
    thinking: ThinkingConvention = THINK
    thought: Literal["unwanted", "may begin", "has begun"] = "unwanted"
    special_tokens: dict[str, int] = field(default_factory=dict)  # those that the two conventions use
    is_schema_strict: bool = True
    constraint: TextConstraint | None = None  # in place of a schema, and never beside tools
    has_answer_begun: bool = False  # in the prompt

    @property
    def is_free(self) -> bool:
        """Whether there is no grammar."""
        return self.allows_prose and not self.tools

    @property
    def allows_prose(self) -> bool:
        return self.schema is None and self.constraint is None and not self.must_call

    @cached_property
    def enforced_schemas(self) -> dict[str, ToolSchema]:
        """By the tools' names."""
        return {tool.name: ToolSchema.enforced(tool, self.must_call) for tool in self.tools}

    @cached_property
    def marks(self) -> Marks:
        return Marks(self.special_tokens)

    @property
    def preamble(self) -> Preamble:
        return Preamble(
            thought_openings=self.thinking.openings,
            thought_closing=self.thinking.closing,
            answer_openings=self.thinking.answer_openings,
            answer_closings=self.thinking.answer_closings,
            # A grammar allows only the headers that the markers list, and leaves those of calls to the message parser.
            channels=self.thinking.channels if self.is_free else None,
            is_in_thought=self.thought == "has begun",
            special_tokens=self.special_tokens,
        )
