"""What the bodies and replies of embeddings and reranking share."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, PositiveInt

from deployments.client.engine_client import GenerationError
from deployments.frontend.delta import Delta
from deployments.frontend.frontend import Frontend
from deployments.frontend.pooling.prompt import MAX_INPUTS, Pairs, Texts
from deployments.frontend.request import GenerationRequest, Json
from deployments.frontend.stream import DeltaStream
from deployments.frontend.truncation import Truncation
from deployments.frontend.workers import Load
from deployments.protocols.adapter import GenerationBody, Reply
from deployments.protocols.body import string_shorthand
from deployments.protocols.openai.requests import Scheduling
from engine_worker.errors import RequestError

SOME = Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True)
Strings = Annotated[list[str], SOME, string_shorthand(lambda text: [text], str | list[str])]
_CUT_ENDS: dict[str | bool, Literal["left", "right"]] = {"START": "left", "END": "right"}


@dataclass
class PoolingReply(Reply):
    """It is never streamed."""

    write: Callable[["PoolingReply", list[np.ndarray]], Json]

    @property
    def tokens(self) -> int:
        return self.stream.usage["prompt_tokens"]

    @property
    def usage(self) -> Json:
        return {"prompt_tokens": self.tokens, "total_tokens": self.tokens}

    def listing(self, data: list[Json]) -> Json:
        head = {"id": self.id, "object": "list", "created": self.created, "model": self.frontend.name}
        return head | self.stream.provenance() | {"data": data, "usage": self.usage}

    def whole(self, choices: list[Delta]) -> Json:
        if any(part.finish_reason == "abort" for part in choices):
            raise GenerationError("The request was aborted.")
        return self.write(self, [vector for part in choices for vector in part.vectors])

    def events_for(self, delta: Delta) -> list[Json]:
        return []

    def closing(self) -> list[Json]:
        return []

    def _load_of(self, deltas: list[Delta], of_prompts: int = 0) -> Load:
        return replace(self.load, size=sum(vector.size for delta in deltas for vector in delta.vectors))


class PoolingBody(Scheduling, GenerationBody):
    ignored = {"user", "request_id"}
    neutral = {"stream": (False,), "padding": ("do_not_pad",), "chat_template_kwargs": ({},)}
    neutral |= dict.fromkeys(("instruction", "prompt", "truncation_direction"), ())
    other_names: ClassVar[dict[str, str]] = {}  # of fields, in vLLM's other versions or on other routes

    model: str | None = None
    truncate_prompt_tokens: PositiveInt | Literal[-1] | None = None
    truncation_side: Literal["left", "right"] | None = None
    truncate: Literal["NONE", "START", "END", True, False] = False  # Cohere's, and Text Embeddings Inference's
    prompt_name: str | None = None
    use_activation: bool | None = None

    @classmethod
    def from_fields(cls, fields: Any) -> Self:
        if not isinstance(fields, dict):
            return super().from_fields(fields)
        renamed: Json = {}
        for name, value in fields.items():
            own = cls.other_names.get(name) or name
            if value is not None and renamed.setdefault(own, value) is not value and renamed[own] != value:
                raise RequestError(f"{own} is given twice, under two of its names, with different values.", name)
        return super().from_fields(renamed)

    def to_request(self) -> GenerationRequest:
        truncation = None
        if self.truncate_prompt_tokens or self.truncate not in ("NONE", False):
            tokens = None if self.truncate_prompt_tokens == -1 else self.truncate_prompt_tokens
            truncation = Truncation(tokens, _CUT_ENDS.get(self.truncate, self.truncation_side))
        prompt = self.to_prompt(prompt_name=self.prompt_name, use_activation=self.use_activation)
        return GenerationRequest(prompt, owner=self.owner(), truncation=truncation)

    async def reply(self, reply_id: str, frontend: Frontend, stream: DeltaStream) -> Reply:
        return PoolingReply(reply_id, frontend, stream, is_streamed=False, write=self.write)

    @abstractmethod
    def to_prompt(self, **common: Any) -> Texts | Pairs: ...

    @abstractmethod
    def write(self, reply: PoolingReply, vectors: list[np.ndarray]) -> Json:
        """The whole reply. A score is a vector of one."""
