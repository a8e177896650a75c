"""The HTTP application, with the routes that need no Ray."""

from fastapi import FastAPI, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from deployments.ingress.adapter_routes import ADAPTER_BODIES
from deployments.ingress.anthropic_routes import anthropic_routes
from deployments.ingress.api_key import RequireKey
from deployments.ingress.generation import ID_HEADER, IGNORED_HEADER, VERSION_HEADER, Intake
from deployments.ingress.openai_routes import openai_routes
from deployments.ingress.openapi import add_schemas
from deployments.ingress.paths import CanonicalPaths, no_such_route
from deployments.ingress.pooling_routes import POOLING_BODIES, pooling_routes
from deployments.ingress.registry import ModelRegistry
from deployments.ingress.responses import add_error_handlers, json_response
from deployments.ingress.tenants import KeysFile
from deployments.ingress.weight_routes import weight_routes
from deployments.observability.console.page import console_page
from deployments.observability.metrics.families import application_families, engine_families
from deployments.observability.metrics.monitor import Monitor
from deployments.observability.metrics.prometheus import exposition
from deployments.protocols.anthropic.requests import CountTokensRequest, MessagesRequest
from deployments.protocols.body import Body
from deployments.protocols.openai.requests import ChatRequest, CompletionRequest
from deployments.protocols.openai.responses_request import ResponsesRequest
from deployments.protocols.openai.tokenize import DetokenizeRequest, TokenizeChat, TokenizeText
from deployments.protocols.weight_updates import UpdateWeightsRequest
from deployments.settings.api import ApiSettings

BODIES: list[type[Body]] = [
    ChatRequest,
    CompletionRequest,
    ResponsesRequest,
    MessagesRequest,
    CountTokensRequest,
    TokenizeText,
    TokenizeChat,
    DetokenizeRequest,
    UpdateWeightsRequest,
    *POOLING_BODIES,
    *ADAPTER_BODIES,
]


def http_app(registry: ModelRegistry, settings: ApiSettings, monitor: Monitor) -> FastAPI:
    app = FastAPI(title="shardserve", docs_url=None, redoc_url=None, redirect_slashes=False)
    app.router.default = no_such_route
    add_error_handlers(app)
    add_schemas(app, BODIES)
    keys, metrics_key = settings.required_keys(), settings.required_metrics_key()
    keys_file = KeysFile(settings.keys_file) if settings.keys_file else None
    if keys or metrics_key or keys_file:
        app.add_middleware(RequireKey, keys=keys, metrics_key=metrics_key, keys_file=keys_file)
    app.add_middleware(CanonicalPaths)  # runs before the key is checked, so every spelling of a route is guarded alike
    # The last middleware added runs first. CORS must be first, because a CORS preflight carries no key.
    app.add_middleware(
        CORSMiddleware,
        allow_origins=settings.allow_origins,
        allow_methods=settings.allow_methods,
        allow_headers=settings.allow_headers,
        allow_credentials=settings.allow_credentials,
        expose_headers=[ID_HEADER, IGNORED_HEADER, VERSION_HEADER, "X-Request-Id"],
    )
    app.get("/", include_in_schema=False)(console_page)

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        models = await monitor.stats()
        text = exposition([*application_families(models), *engine_families(models)])
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/debug/status")
    async def status(since: float = 0) -> Response:
        kinds = {served.frontend.name: served.frontend.inputs.kind for served in registry}
        return json_response(await monitor.status(since) | {"kinds": kinds})

    intake = Intake(registry, settings.ingress_replicas)
    app.include_router(openai_routes(registry, intake))
    app.include_router(anthropic_routes(intake))
    app.include_router(pooling_routes(intake))
    app.include_router(weight_routes(registry, intake))
    return app
