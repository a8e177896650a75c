"""OpenAI's routes, and those that vLLM and MLC-LLM add to them."""

import time

from fastapi import APIRouter, Request, Response

from deployments.frontend.request import Json
from deployments.ingress.adapter_routes import adapter_routes
from deployments.ingress.generation import Intake
from deployments.ingress.openapi import streams, takes
from deployments.ingress.registry import ModelRegistry
from deployments.ingress.responses import json_response
from deployments.protocols.anthropic.models import anthropic_model, anthropic_page
from deployments.protocols.openai.reply_types import ChatCompletion, Completion
from deployments.protocols.openai.requests import ChatRequest, CompletionRequest
from deployments.protocols.openai.responses_request import ResponsesRequest
from deployments.protocols.openai.tokenize import DetokenizeRequest, TokenizeChat, TokenizeText, detokenize, tokenize


def openai_routes(registry: ModelRegistry, intake: Intake) -> APIRouter:
    routes = APIRouter()
    started = int(time.time())

    async def describe(name: str) -> Json:
        base = (await registry.named(name)).frontend
        context = (await base.engine.profile()).context
        model = {"id": name, "object": "model", "created": started, "owned_by": "shardserve", "max_model_len": context}
        if name not in registry.by_name:
            model["parent"] = base.name
        return model | anthropic_model(name, started, context)

    @routes.post("/v1/chat/completions", openapi_extra=takes(ChatRequest), responses=streams(ChatCompletion))
    async def chat(request: Request) -> Response:
        return await intake.generate(ChatRequest, request)

    @routes.post("/v1/completions", openapi_extra=takes(CompletionRequest), responses=streams(Completion))
    async def complete(request: Request) -> Response:
        return await intake.generate(CompletionRequest, request)

    @routes.post("/v1/responses", openapi_extra=takes(ResponsesRequest), responses=streams())
    async def respond(request: Request) -> Response:
        return await intake.generate(ResponsesRequest, request)

    @routes.post("/tokenize", name="tokenize", openapi_extra=takes(TokenizeText, TokenizeChat))
    async def tokenize_route(request: Request) -> Response:
        return await intake.answer(tokenize, request)

    @routes.post("/detokenize", name="detokenize", openapi_extra=takes(DetokenizeRequest))
    async def detokenize_route(request: Request) -> Response:
        return await intake.answer(detokenize, request)

    @routes.get("/v1/models")
    async def models() -> Response:
        listed = [await describe(name) for name in await registry.names()]
        return json_response({"object": "list", "data": listed} | anthropic_page(listed))

    @routes.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        # The name of a folder may itself begin or end with a slash.
        return json_response(await describe(name if name in registry.by_name else name.strip("/")))

    @routes.post("/debug/dump_engine_metrics")
    async def dump_engine_metrics(request: Request) -> Response:
        served, _ = await intake.read(request, needs_slot=False)
        return json_response({"metrics": await served.frontend.metrics()})

    routes.include_router(adapter_routes(registry, intake))
    return routes
