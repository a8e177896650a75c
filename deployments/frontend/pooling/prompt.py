"""What a request gives an embedding model or a reranker. It belongs to no protocol."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

MAX_INPUTS = 2048  # in a request, as in OpenAI's API


@dataclass(frozen=True, kw_only=True)
class PoolingPrompt:
    kind: ClassVar[str]  # of the model that takes it

    param: str  # the field that has the inputs, for errors
    prompt_name: str | None = None  # one of the folder's prompts
    use_activation: bool | None = None  # normalizes a vector, or takes a score's sigmoid. None leaves it to the folder.


@dataclass(frozen=True, kw_only=True)
class Texts(PoolingPrompt):
    kind = "embedding"

    inputs: Sequence[str | list[int]]
    input_type: str | None = None  # picks the folder's prompt for a query or a document, if it has one
    add_special_tokens: bool | None = None  # None adds them to a text, and expects them among token ids
    dimensions: int | None = None


@dataclass(frozen=True, kw_only=True)
class Pairs(PoolingPrompt):
    kind = "reranking"

    inputs: Sequence[tuple[str, str]]  # (query, document)
    max_query_tokens: int | None = None
    max_document_tokens: int | None = None
