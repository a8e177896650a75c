"""What all the models' routes share, whatever their protocol: taking an HTTP request through the `Pipeline`."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, aclosing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from deployments.frontend.frontend import Frontend
from deployments.frontend.request import Json
from deployments.frontend.workers import Load
from deployments.ingress.api_key import tenant_of
from deployments.ingress.event_stream import EventStream
from deployments.ingress.pipeline import Arrival, Pipeline
from deployments.ingress.registry import ModelRegistry, ServedModel
from deployments.ingress.responses import json_response
from deployments.ingress.whole_replies import whole_response
from deployments.protocols import ignored_fields
from deployments.protocols.adapter import GenerationBody, Reply
from deployments.protocols.body import body_load

ID_HEADER = "X-Reply-Id"  # Serve's proxy fills X-Request-Id itself, with the client's value or a new one
IGNORED_HEADER = "X-Ignored-Fields"
VERSION_HEADER = "X-Weight-Version"


class Intake:
    def __init__(self, registry: ModelRegistry, ingresses: int) -> None:
        self._pipeline = Pipeline(registry, ingresses)

    async def read(self, request: Request, needs_slot: bool = True) -> tuple[ServedModel, bytes]:
        """Returns the model that the body names, and the body."""
        arrival = await self._receive(request, needs_slot)
        return arrival.served, arrival.body

    async def answer(self, work: Callable[[bytes, Frontend, Load], Awaitable[Json]], request: Request) -> Response:
        """For a route that generates nothing."""
        request.state.reply_headers = headers = dict[str, str]()
        return AnsweringResponse(self._pipeline, work, await self._receive(request), headers)

    async def generate(self, body_type: type[GenerationBody], request: Request) -> Response:
        ids = body_type.new_id(), _client_id(request)
        request.state.reply_headers = headers = {ID_HEADER: ids[0]}  # so that an error response carries them too
        read_body = partial(self._pipeline.bodies.read, request)
        arrival = await self._pipeline.receive_logged(body_type.model_kind, tenant_of(request.scope), read_body, *ids)
        return GeneratingResponse(self._pipeline, body_type, arrival, ids, headers)

    async def _receive(self, request: Request, needs_slot: bool = True) -> Arrival:
        read_body = partial(self._pipeline.bodies.read, request)
        return await self._pipeline.receive(tenant_of(request.scope), read_body, needs_slot)


@dataclass(eq=False)
class AnsweringResponse(Response):
    """Holds its slot until it has been sent, so that unread replies cannot pile up."""

    _pipeline: Pipeline
    _work: Callable[[bytes, Frontend, Load], Awaitable[Json]]
    _arrival: Arrival
    _reply_headers: dict[str, str]

    def __post_init__(self) -> None:
        super().__init__()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body, frontend = self._arrival.body, self._arrival.served.frontend
        with self._pipeline.slot(self._arrival):
            with _naming_ignored_fields(self._reply_headers):
                response = json_response(await self._work(body, frontend, body_load(self._arrival.tenant.name, body)))
            response.headers.update(self._reply_headers)
            await response(scope, receive, send)


@dataclass(eq=False)
class GeneratingResponse(Response):
    """Runs the request while it is being sent, so its slot is held until the last byte or a disconnect."""

    _pipeline: Pipeline
    _body_type: type[GenerationBody]
    _arrival: Arrival
    _ids: tuple[str, str]
    _reply_headers: dict[str, str]

    def __post_init__(self) -> None:
        super().__init__()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with AsyncExitStack() as held:
            with _naming_ignored_fields(self._reply_headers):
                generating = self._pipeline.generating(self._body_type, self._arrival, *self._ids)
                reply = await held.enter_async_context(generating)
            if version := reply.stream.version:
                self._reply_headers[VERSION_HEADER] = version.name
            events = await held.enter_async_context(aclosing(reply.events()))
            response = EventStream(reply, events) if reply.is_streamed else await self._whole(reply)
            response.headers.update(self._reply_headers)
            await response(scope, receive, send)

    async def _whole(self, reply: Reply) -> Response:
        """A method of its own, so that a slow reader holds only the bytes."""
        async with self._pipeline.whole(reply, self._arrival.tenant) as whole:
            return await reply.frontend.workers.run(reply.load, whole_response, whole)


@contextmanager
def _naming_ignored_fields(headers: dict[str, str]) -> Iterator[None]:
    with ignored_fields.collecting() as names:
        try:
            yield
        finally:
            if names:
                headers[IGNORED_HEADER] = ignored_fields.header_value(names)


def _client_id(request: Request) -> str:
    """Starlette decodes headers as Latin-1. Decode the id as UTF-8, to match a later lookup by URL parameter."""
    given = request.headers.get("X-Request-Id", "")
    with suppress(UnicodeError):
        return given.encode("latin-1").decode()
    return given
