"""The routes that need only a model's text side and an engine."""

import os
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from deployments.api_settings import ApiSettings
from deployments.ingress.api_key import RequireKey
from deployments.ingress.catalog import Catalog, Offer
from deployments.ingress.event_stream import EventStream
from deployments.ingress.openapi import add_schemas, takes
from deployments.ingress.responses import HeldResponse, answer_errors_as_openai_does, json_response, read_body
from deployments.openai.body import Json
from deployments.openai.reply_types import ChatCompletion, Completion
from deployments.openai.requests import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeChat, TokenizeText
from deployments.openai.responses_request import ResponsesRequest
from deployments.openai.service import RequestKind
from deployments.prometheus import LabelledMetrics


def openai_app(catalog: Catalog, settings: ApiSettings) -> FastAPI:
    app, started = FastAPI(title="shardserve", docs_url=None, redoc_url=None), int(time.time())
    answer_errors_as_openai_does(app)
    add_schemas(app, [ChatRequest, CompletionRequest, ResponsesRequest, TokenizeText, TokenizeChat, DetokenizeRequest])
    if key := settings.required_key():
        app.add_middleware(RequireKey, key=key)
    # Added last, this comes first: a browser asks for leave without the key.
    app.add_middleware(
        CORSMiddleware,
        allow_origins=settings.allow_origins,
        allow_methods=settings.allow_methods,
        allow_headers=settings.allow_headers,
        allow_credentials=settings.allow_credentials,
    )

    async def read(request: Request) -> tuple[Offer, bytes]:
        body = await read_body(request)
        return catalog.asked_for(body), body

    async def generate(kind: RequestKind, request: Request) -> Response:
        return HeldResponse(_generating(kind, *await read(request)))

    async def describe(offer: Offer) -> Json:
        model = {"id": offer.service.name, "object": "model", "created": started, "owned_by": "shardserve"}
        return model | {"max_model_len": (await offer.service.engine.describe()).context}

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
        offer, body = await read(request)
        with offer.admission.slot():
            return json_response(await offer.service.tokenize(body))

    @app.post("/detokenize", openapi_extra=takes(DetokenizeRequest))
    async def detokenize(request: Request) -> Response:
        offer, body = await read(request)
        with offer.admission.slot():
            return json_response(await offer.service.detokenize(body))

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [await describe(offer) for offer in catalog]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(await describe(catalog.named(name)))

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        reports, ingress = [], {"ingress": str(os.getpid())} if settings.ingress_replicas > 1 else {}
        for offer in catalog:
            labels = {"model": offer.service.name} if len(catalog) > 1 else {}
            engines = await offer.service.engine.metrics()
            reports += [(labels | ({"replica": name} if len(engines) > 1 else {}), engines[name]) for name in engines]
            reports.append((labels | ingress, offer.metrics()))
        return Response(LabelledMetrics(reports).prometheus_text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.post("/debug/dump_engine_metrics")
    async def dump_engine_metrics(request: Request) -> Response:
        offer, _ = await read(request)
        return json_response({"metrics": await offer.service.metrics()})

    return app


@asynccontextmanager
async def _generating(kind: RequestKind, offer: Offer, body: bytes) -> AsyncIterator[Response]:
    service, admission = offer.service, offer.admission
    with admission.slot(), admission.running(job := await service.accept(kind, body)):
        if job.reply.is_streamed:
            async with aclosing(service.stream(job)) as steps:
                yield EventStream(job.reply, steps, has_named_events=kind is ResponsesRequest)
        else:
            yield await service.off_loop(json_response, await service.whole(job))
