"""Anthropic's routes."""

from fastapi import APIRouter, Request, Response

from deployments.ingress.generation import Intake
from deployments.ingress.openapi import streams, takes
from deployments.protocols.anthropic.requests import CountTokensRequest, MessagesRequest, count_tokens


def anthropic_routes(intake: Intake) -> APIRouter:
    routes = APIRouter()

    @routes.post("/v1/messages", openapi_extra=takes(MessagesRequest), responses=streams())
    async def messages(request: Request) -> Response:
        return await intake.generate(MessagesRequest, request)

    @routes.post("/v1/messages/count_tokens", name="count_tokens", openapi_extra=takes(CountTokensRequest))
    async def count_tokens_route(request: Request) -> Response:
        return await intake.answer(count_tokens, request)

    return routes
