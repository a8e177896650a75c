"""The steps that all generation routes share, whatever their protocol: admit, log and stream a request."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial

from fastapi import Request, Response
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from deployments.frontend.frontend import Frontend
from deployments.frontend.request import Json
from deployments.frontend.workers import Load
from deployments.ingress.api_key import tenant_of
from deployments.ingress.bodies import BodyReader
from deployments.ingress.event_stream import EventStream
from deployments.ingress.quotas import Quotas
from deployments.ingress.registry import ModelRegistry, ServedModel
from deployments.ingress.responses import json_response
from deployments.ingress.tenants import Tenant
from deployments.ingress.whole_replies import HeldLogprobs, whole_response
from deployments.protocols.adapter import GenerationBody, Reply
from deployments.protocols.body import body_load
from engine_worker.errors import RequestError
from engine_worker.scheduling.owner import Owner

ID_HEADER = "X-Reply-Id"  # Serve's proxy fills X-Request-Id itself, with the client's value or a new one


class Intake:
    def __init__(self, registry: ModelRegistry, ingresses: int) -> None:
        self._registry = registry
        self._bodies = BodyReader(max(served.frontend.inputs.max_image_bytes for served in registry))
        self._quotas = Quotas(ingresses)
        self._logprobs = HeldLogprobs()

    async def read(self, request: Request, needs_slot: bool = True) -> tuple[ServedModel, bytes]:
        """Returns the model that the body names, and the body."""
        if needs_slot:
            self._quotas.check(tenant := tenant_of(request.scope))
            # The model is not known yet, so refuse only if every queue is full.
            max((served.admission for served in self._registry), key=lambda each: each.has_room(tenant)).check(tenant)
        body = await self._bodies.read(request)
        return await self._registry.for_body(body, tenant_of(request.scope).name), body

    async def answer(self, work: Callable[[bytes, Frontend, Load], Awaitable[Json]], request: Request) -> Response:
        """For a route that generates nothing."""
        served, body = await self.read(request)
        return AnsweringResponse(work, served, body, self._quotas)

    async def generate(self, body_type: type[GenerationBody], request: Request) -> Response:
        reply_id = body_type.new_id()
        ids = reply_id, _client_id(request)
        request.state.reply_headers = {ID_HEADER: reply_id}  # so that an error response carries the id too
        try:
            served, body = await self.read(request)
        except (HTTPException, RequestError) as error:
            refused = self._registry.first.log.open(*ids, tenant_of(request.scope).name)
            refused.model = refused.model if len(self._registry) == 1 else None
            refused.on_error(error)
            raise
        return GeneratingResponse(body_type, served, body, ids, self._quotas, self._logprobs)


@dataclass(eq=False)
class AnsweringResponse(Response):
    """Holds its slot until it has been sent, so that unread replies cannot pile up."""

    _work: Callable[[bytes, Frontend, Load], Awaitable[Json]]
    _served: ServedModel
    _request_body: bytes
    _quotas: Quotas

    def __post_init__(self) -> None:
        super().__init__()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        served, body, tenant = self._served, self._request_body, tenant_of(scope)
        with self._quotas.running(tenant), served.admission.slot(tenant, body):
            response = json_response(await self._work(body, served.frontend, body_load(tenant.name, body)))
            await response(scope, receive, send)


@dataclass(eq=False)
class GeneratingResponse(Response):
    """Runs the request while it is being sent, so its slot is held until the last byte or a disconnect."""

    _body_type: type[GenerationBody]
    _served: ServedModel
    _request_body: bytes
    _ids: tuple[str, str]
    _quotas: Quotas
    _logprobs: HeldLogprobs

    def __post_init__(self) -> None:
        super().__init__()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        served, tenant = self._served, tenant_of(scope)
        logged = served.log.open(*self._ids, tenant.name)
        try:
            with self._quotas.running(tenant), served.admission.slot(tenant, self._request_body):
                sender = Owner(tenant.name, tenant.weight)
                reply = await self._body_type.accept(
                    self._request_body, served.frontend, logged.id, logged.client_id, sender
                )
                reply.stream.observer = logged
                with served.admission.running(tenant, reply.stream):
                    await self._send(reply, tenant, scope, receive, send)
        except Exception as error:
            logged.on_error(error)
            raise
        finally:
            logged.end("cancelled")  # unless it has already ended another way

    async def _send(self, reply: Reply, tenant: Tenant, scope: Scope, receive: Receive, send: Send) -> None:
        if tenant.tokens_per_minute:
            self._quotas.begin(tenant, reply.stream.usage["prompt_tokens"])
            reply.stream.meters.append(partial(self._quotas.spend, tenant))
        async with aclosing(reply.events()) as events:
            if reply.is_streamed:
                response: Response = EventStream(reply, events)
            else:
                with self._logprobs.gathering(tenant, reply.stream):
                    whole = await reply.collect()
                    response = await reply.frontend.workers.run(reply.load, whole_response, whole)
                    del whole  # a slow reader holds only the bytes
            response.headers[ID_HEADER] = reply.id
            await response(scope, receive, send)


def _client_id(request: Request) -> str:
    """Starlette decodes headers as Latin-1. Decode the id as UTF-8, to match a later lookup by URL parameter."""
    given = request.headers.get("X-Request-Id", "")
    with suppress(UnicodeError):
        return given.encode("latin-1").decode()
    return given
