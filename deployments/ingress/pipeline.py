"""The steps that every request takes, by HTTP or through a Serve handle: quotas, admission and the request log."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial

from starlette.exceptions import HTTPException

from deployments.frontend.frontend import Frontend
from deployments.frontend.request import Json
from deployments.ingress.bodies import BodyReader
from deployments.ingress.quotas import Quotas
from deployments.ingress.registry import ModelRegistry, ServedModel
from deployments.ingress.tenants import Tenant
from deployments.ingress.whole_replies import HeldLogprobs
from deployments.protocols.adapter import GenerationBody, Reply
from engine_worker.errors import RequestError
from engine_worker.scheduling.owner import Owner

ReadBody = Callable[[], Awaitable[bytes]]


@dataclass(frozen=True)
class Arrival:
    """A request whose body has been read and whose model is known. It holds no slot yet."""

    tenant: Tenant
    served: ServedModel
    body: bytes
    model: str | None  # as the body names it

    async def frontend(self) -> Frontend:
        """This may download an adapter, so the request must hold its slot."""
        return await self.served.frontend.for_model(self.model, self.tenant.name)


class Pipeline:
    def __init__(self, registry: ModelRegistry, ingresses: int) -> None:
        self._registry = registry
        self.bodies = BodyReader(max(served.frontend.inputs.max_image_bytes for served in registry))
        self._quotas = Quotas(ingresses)
        self._logprobs = HeldLogprobs()

    async def receive(
        self, tenant: Tenant, read_body: ReadBody, needs_slot: bool = True, kind: str = "generation"
    ) -> Arrival:
        if needs_slot:
            self._quotas.check(tenant)
            # The model is not known yet, so refuse only if every queue is full.
            max((served.admission for served in self._registry), key=lambda each: each.has_room(tenant)).check(tenant)
        body = await read_body()
        served, model = await self._registry.for_body(body, tenant.name, kind)
        return Arrival(tenant, served, body, model)

    async def receive_logged(
        self, kind: str, tenant: Tenant, read_body: ReadBody, reply_id: str, client_id: str | None
    ) -> Arrival:
        """For a request to generate, which the log records even if it is refused here. `kind` is of its model."""
        try:
            return await self.receive(tenant, read_body, kind=kind)
        except (HTTPException, RequestError) as error:
            refused = self._registry.first.log.open(reply_id, client_id, tenant.name)
            refused.model = refused.model if len(self._registry) == 1 else None
            refused.on_error(error)
            raise

    @contextmanager
    def slot(self, arrival: Arrival) -> Iterator[None]:
        with self._quotas.running(arrival.tenant), arrival.served.admission.slot(arrival.tenant, arrival.body):
            yield

    @asynccontextmanager
    async def generating(
        self, body_type: type[GenerationBody], arrival: Arrival, reply_id: str, client_id: str | None
    ) -> AsyncIterator[Reply]:
        """Gives the reply to read. The request holds its slot until the block ends, and its outcome is logged."""
        served, tenant = arrival.served, arrival.tenant
        logged = served.log.open(reply_id, client_id, tenant.name)
        try:
            with self.slot(arrival):
                sender = Owner(tenant.name, tenant.weight)
                reply = await body_type.accept(
                    arrival.body, await arrival.frontend(), logged.id, logged.client_id, sender
                )
                reply.stream.observer = logged
                with served.admission.running(tenant, reply.stream):
                    if tenant.tokens_per_minute:
                        self._quotas.begin(tenant, reply.stream.usage["prompt_tokens"])
                        reply.stream.meters.append(partial(self._quotas.spend, tenant))
                    yield reply
        except Exception as error:
            logged.on_error(error)
            raise
        finally:
            logged.end("cancelled")  # unless it has already ended another way

    @asynccontextmanager
    async def whole(self, reply: Reply, tenant: Tenant) -> AsyncIterator[Json]:
        """Runs a request that is not streamed. Its logprobs count against the limit until the block ends."""
        with self._logprobs.gathering(tenant, reply.stream):
            yield await reply.collect()
