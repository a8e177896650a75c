"""The routes that need only a model's text side and an engine."""

import json
import time
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from deployments.api_settings import ApiSettings
from deployments.ingress.openapi import add_schemas, takes
from deployments.ingress.responses import answer_errors_as_openai_does, event_stream, json_response, read_body
from deployments.openai.relay import EngineLink
from deployments.openai.reply_types import ChatCompletion, Completion
from deployments.openai.requests import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeChat, TokenizeText
from deployments.openai.responses_request import ResponsesRequest
from deployments.openai.service import RequestKind, Service
from deployments.prometheus import Metrics


def openai_app(service: Service, engine: EngineLink, settings: ApiSettings) -> FastAPI:
    app, started = FastAPI(title="shardserve", docs_url=None, redoc_url=None), int(time.time())
    answer_errors_as_openai_does(app)
    add_schemas(app, [ChatRequest, CompletionRequest, ResponsesRequest, TokenizeText, TokenizeChat, DetokenizeRequest])
    app.add_middleware(
        CORSMiddleware,
        allow_origins=settings.allow_origins,
        allow_methods=settings.allow_methods,
        allow_headers=settings.allow_headers,
        allow_credentials=settings.allow_credentials,
    )

    async def generate(kind: RequestKind, request: Request) -> Response:
        job = await service.accept(kind, await read_body(request))
        if job.reply.is_streamed:
            events = event_stream(job.reply, service.stream(job), has_named_events=kind is ResponsesRequest)
            return StreamingResponse(events, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")
        return await service.off_loop(json_response, await service.whole(job))

    def streams(whole: Any = dict) -> dict[int | str, dict[str, Any]]:
        return {200: {"model": whole, "content": {"text/event-stream": {}}}}

    @app.post("/v1/chat/completions", openapi_extra=takes(ChatRequest), responses=streams(ChatCompletion))
    async def chat(request: Request) -> Response:
        return await generate(ChatRequest, request)

    @app.post("/v1/completions", openapi_extra=takes(CompletionRequest), responses=streams(Completion))
    async def complete(request: Request) -> Response:
        return await generate(CompletionRequest, request)

    @app.post("/v1/responses", openapi_extra=takes(ResponsesRequest), responses=streams())
    async def respond(request: Request) -> Response:
        return await generate(ResponsesRequest, request)

    @app.post("/tokenize", openapi_extra=takes(TokenizeText, TokenizeChat))
    async def tokenize(request: Request) -> Response:
        return json_response(await service.tokenize(await read_body(request)))

    @app.post("/detokenize", openapi_extra=takes(DetokenizeRequest))
    async def detokenize(request: Request) -> Response:
        return json_response(await service.detokenize(await read_body(request)))

    @app.get("/v1/models")
    async def models() -> Response:
        model = {"id": service.name, "object": "model", "created": started, "owned_by": "shardserve"}
        return json_response({"object": "list", "data": [model | {"max_model_len": (await engine.describe()).context}]})

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        text = Metrics(json.loads(await engine.json_metrics())).prometheus_text()
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.post("/debug/dump_engine_metrics")
    async def dump_engine_metrics() -> Response:
        return json_response({"metrics": json.loads(await engine.json_metrics())})

    return app
