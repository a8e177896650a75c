"""The routes of embedding models and rerankers."""

from typing import Any

from fastapi import APIRouter, Request, Response

from deployments.ingress.generation import Intake
from deployments.ingress.openapi import takes
from deployments.protocols.adapter import GenerationBody
from deployments.protocols.pooling.embeddings import (
    CohereEmbedRequest,
    CohereEmbedRequestV2,
    EmbeddingList,
    EmbeddingRequest,
)
from deployments.protocols.pooling.scores import Reranking, RerankRequest, ScoreRequest

ROUTES: dict[str, tuple[type[GenerationBody], Any]] = {
    "/v1/embeddings": (EmbeddingRequest, EmbeddingList),
    "/v1/rerank": (RerankRequest, Reranking),
    "/v2/rerank": (RerankRequest, Reranking),
    "/v1/score": (ScoreRequest, dict),
    "/v1/embed": (CohereEmbedRequest, dict),
    "/v2/embed": (CohereEmbedRequestV2, dict),
}
POOLING_BODIES = list(dict.fromkeys(body for body, _ in ROUTES.values()))


def pooling_routes(intake: Intake) -> APIRouter:
    routes = APIRouter()

    def add(path: str, body: type[GenerationBody], reply: Any) -> None:
        @routes.post(path, name=path.rpartition("/")[2], openapi_extra=takes(body), responses={200: {"model": reply}})
        async def route(request: Request) -> Response:
            return await intake.generate(body, request)

    for path, types in ROUTES.items():
        add(path, *types)
    return routes
