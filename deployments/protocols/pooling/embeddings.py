"""OpenAI's /v1/embeddings with vLLM's further fields, and Cohere's /v1/embed and /v2/embed."""

import base64
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, BeforeValidator, Discriminator, Field, PositiveInt, StrictInt, Tag

from deployments.frontend.pooling.prompt import Texts
from deployments.frontend.request import Json
from deployments.protocols.pooling.common import SOME, PoolingBody, PoolingReply, Strings

Encoding = Literal["float", "base64"]
_Ids = Annotated[list[StrictInt], Field(fail_fast=True)]


def _as_batch(given: Any) -> Any:
    is_one = isinstance(given, str) or (isinstance(given, list) and given and isinstance(given[0], int))
    return [given] if is_one else given


def _form(given: Any) -> str:
    return "ids" if isinstance(given, list) and given and isinstance(given[0], list) else "texts"


Inputs = Annotated[
    Annotated[list[str], SOME, Tag("texts")] | Annotated[list[_Ids], SOME, Tag("ids")],
    Discriminator(_form),
    BeforeValidator(_as_batch, json_schema_input_type=str | list[str] | list[int] | list[list[int]]),
]


class EmbeddingRequest(PoolingBody):
    id_prefix = "embd-"
    model_kind = Texts.kind
    neutral = PoolingBody.neutral | {"embed_dtype": ("float32",), "endianness": ("native", "little"), "messages": ()}
    neutral |= {"task": ("embed",), "output_dtype": ("float",)}
    other_names = {"normalize": "use_activation", "output_dimension": "dimensions"}

    input: Inputs
    encoding_format: Encoding = "float"
    dimensions: PositiveInt | None = None
    input_type: str | None = None
    add_special_tokens: bool | None = None

    def to_prompt(self, **common: Any) -> Texts:
        options = self.model_dump(include={"dimensions", "input_type", "add_special_tokens"})
        return Texts(param="input", inputs=self.input, **options, **common)

    def write(self, reply: PoolingReply, vectors: list[np.ndarray]) -> Json:
        encoded = (_encoded(vector, self.encoding_format) for vector in vectors)
        return reply.listing([{"index": n, "object": "embedding", "embedding": each} for n, each in enumerate(encoded)])


class CohereEmbedRequest(PoolingBody):
    """Without `embedding_types`, the reply has the first version's form."""

    id_prefix = "embd-"
    model_kind = Texts.kind
    neutral = PoolingBody.neutral | {"images": ([],), "inputs": ([],), "max_tokens": ()}
    other_names = {"normalize": "use_activation", "dimensions": "output_dimension"}

    texts: Strings
    input_type: str | None = None
    output_dimension: PositiveInt | None = None
    embedding_types: list[Encoding] = Field(default=[], max_length=2)

    def to_prompt(self, **common: Any) -> Texts:
        options: Json = {"input_type": self.input_type, "dimensions": self.output_dimension}
        return Texts(param="texts", inputs=self.texts, **options, **common)

    def write(self, reply: PoolingReply, vectors: list[np.ndarray]) -> Json:
        by_type = {kind: [_encoded(vector, kind) for vector in vectors] for kind in self.embedding_types or ["float"]}
        return {
            "id": reply.id,
            "response_type": "embeddings_by_type" if self.embedding_types else "embeddings_floats",
            "embeddings": by_type if self.embedding_types else by_type["float"],
            "texts": self.texts,
            "meta": {"billed_units": {"input_tokens": reply.tokens}},
        }


class CohereEmbedRequestV2(CohereEmbedRequest):
    embedding_types: list[Encoding] = Field(default=["float"], min_length=1, max_length=2)


class PoolingUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int


class Embedding(BaseModel):
    index: int
    object: Literal["embedding"]
    embedding: list[float] | str


class EmbeddingList(BaseModel):
    id: str
    object: Literal["list"]
    created: int
    model: str
    system_fingerprint: str
    weight_version: str | None = None
    data: list[Embedding]
    usage: PoolingUsage


def _encoded(vector: np.ndarray, encoding: str) -> list[float] | str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode() if encoding == "base64" else vector.tolist()
