"""/v1/rerank as vLLM, Cohere and Jina have it, and vLLM's /v1/score."""

from typing import Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, NonNegativeInt, model_validator

from deployments.frontend.pooling.prompt import Pairs
from deployments.frontend.request import Json
from deployments.protocols.body import Body, string_shorthand
from deployments.protocols.pooling.common import SOME, PoolingBody, PoolingReply, Strings
from deployments.protocols.pooling.embeddings import PoolingUsage

# vLLM's other names for the two sides of /v1/score.
_SIDES = {"text_1": "queries", "data_1": "queries", "text_2": "documents", "data_2": "documents", "items": "documents"}


class Document(Body):
    text: str


_Document = Annotated[Document, string_shorthand(lambda text: {"text": text}, str | Document)]


class _ScoringBody(PoolingBody):
    model_kind = Pairs.kind
    neutral = PoolingBody.neutral | {"add_special_tokens": (True,), "rank_fields": ([], ["text"]), "raw_scores": ()}
    other_names = {"activation": "use_activation"}

    max_tokens_per_query: NonNegativeInt = 0
    max_tokens_per_doc: NonNegativeInt = 0

    def pairs(self, inputs: list[tuple[str, str]], common: Json) -> Pairs:
        most: Json = {"max_query_tokens": self.max_tokens_per_query, "max_document_tokens": self.max_tokens_per_doc}
        return Pairs(param="documents", inputs=inputs, **most, **common)


class RerankRequest(_ScoringBody):
    id_prefix = "rerank-"

    query: str
    documents: Annotated[list[_Document], SOME, string_shorthand(lambda text: [text], str | list[str | Document])]
    top_n: NonNegativeInt = 0  # 0 gives all
    return_documents: bool = True

    def to_prompt(self, **common: Any) -> Pairs:
        return self.pairs([(self.query, each.text) for each in self.documents], common)

    def write(self, reply: PoolingReply, vectors: list[np.ndarray]) -> Json:
        scores = [vector.item() for vector in vectors]
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: self.top_n or None]
        results: list[Json] = [{"index": index, "relevance_score": scores[index]} for index in best]
        for result in results if self.return_documents else ():
            result["document"] = {"text": self.documents[result["index"]].text}
        head = {"id": reply.id, "model": reply.frontend.name}
        return head | reply.stream.provenance() | {"results": results, "usage": reply.usage}


class ScoreRequest(_ScoringBody):
    id_prefix = "score-"
    other_names = _ScoringBody.other_names | _SIDES

    queries: Strings
    documents: Strings

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        if len(self.queries) not in (1, len(self.documents)):
            raise ValueError("there must be one query, or one for each document")
        return self

    def to_prompt(self, **common: Any) -> Pairs:
        queries = self.queries * (len(self.documents) // len(self.queries))
        return self.pairs(list(zip(queries, self.documents, strict=True)), common)

    def write(self, reply: PoolingReply, vectors: list[np.ndarray]) -> Json:
        return reply.listing([{"index": n, "object": "score", "score": each.item()} for n, each in enumerate(vectors)])


class RankedText(BaseModel):
    text: str


class RerankResult(BaseModel):
    index: int
    relevance_score: float
    document: RankedText | None = None


class Reranking(BaseModel):
    id: str
    model: str
    system_fingerprint: str
    weight_version: str | None = None
    results: list[RerankResult]
    usage: PoolingUsage
