"""What a protocol's route provides: a body that becomes a `GenerationRequest`, and a reply that writes `Delta`s."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import ClassVar

from deployments.frontend.delta import Delta
from deployments.frontend.frontend import Frontend
from deployments.frontend.request import GenerationRequest, Json
from deployments.frontend.stream import DeltaStream
from deployments.frontend.workers import Load
from deployments.protocols.body import Body, body_load
from engine_worker.errors import RequestError
from engine_worker.scheduling.owner import Owner
from engine_worker.trace.recorder import record, span

NO_TENANT = Owner()
MANY_TOKENS = 32  # a delta with the logprobs of this many is an echo, and is written off the event loop
LOGPROB_COST = 4  # in bytes of text


@dataclass
class Reply(ABC):
    """A streamed reply is `opening`, then `events_for` for each delta, and then `closing` or `failure`."""

    id: str
    frontend: Frontend
    stream: DeltaStream
    is_streamed: bool
    created: int = field(init=False, default_factory=lambda: int(time.time()))
    load: Load = field(init=False, default=Load())  # of its latest work

    has_named_events: ClassVar[bool] = False

    async def collect(self) -> Json:
        """Runs the request, and returns the whole reply."""
        choices = [Delta(index) for index in range(self.stream.choices)]
        async with aclosing(self.stream.deltas()) as steps:
            async for deltas in steps:
                for delta in deltas:
                    choices[delta.index].extend(delta)
        scored = sum(each.echoed_logprobs for each in self.stream.processors.values() if each.prompt_scores)
        self.load = self._load_of(choices, scored)
        return await self.frontend.workers.run(self.load, self.whole, choices)

    async def events(self) -> AsyncGenerator[list[Json]]:
        """Runs the request, and yields each step's events. Closing the generator early aborts it."""
        yield self.opening()
        async with aclosing(self.stream.deltas()) as steps:
            async for deltas in steps:
                if len(deltas[0].tokens) < MANY_TOKENS:
                    yield [chunk for delta in deltas for chunk in self.events_for(delta)]
                    continue
                for delta in deltas:
                    yield await self.frontend.workers.run(self._load_of([delta]), self.events_for, delta)
        yield self.closing()

    def _load_of(self, deltas: list[Delta], of_prompts: int = 0) -> Load:
        logprobs = sum(len(delta.tokens) * (1 + len(delta.tokens[-1].alternatives)) for delta in deltas if delta.tokens)
        return replace(self.load, size=LOGPROB_COST * (logprobs + of_prompts))

    @abstractmethod
    def whole(self, choices: list[Delta]) -> Json: ...

    def opening(self) -> list[Json]:
        return []

    @abstractmethod
    def events_for(self, delta: Delta) -> list[Json]: ...

    @abstractmethod
    def closing(self) -> list[Json]: ...

    def failure(self, error: Json) -> list[Json]:
        return [error]


class GenerationBody(Body):
    id_prefix: ClassVar[str]
    model_kind: ClassVar[str] = "generation"  # of the model that takes it

    @classmethod
    def new_id(cls) -> str:
        return cls.id_prefix + uuid.uuid4().hex

    @classmethod
    async def accept(
        cls, content: bytes, frontend: Frontend, reply_id: str, client_id: str | None = None, sender: Owner = NO_TENANT
    ) -> Reply:
        """Raises `RequestError`. Nothing runs until the reply is read. `sender` gives the tenant and its weight."""
        record(frontend.dispatcher.recorder, reply_id, "receive request", client_id=client_id)
        load = body_load(sender.tenant, content)
        with span(frontend.dispatcher.recorder, reply_id, "reading the request"):
            engine = await frontend.engine.profile()
            body, request = await frontend.workers.run(load, lambda: (body := cls.parse(content), body.to_request()))
        if sender.tenant and body.asks_about_server:
            raise RequestError("A tenant's key does not open the engine's metrics.", code="permission_denied")
        owner = replace(request.owner, tenant=sender.tenant, weight=sender.weight, request=reply_id)
        stream = await frontend.accept(reply_id, replace(request, owner=owner), engine, load)
        reply = await body.reply(reply_id, frontend, stream)
        reply.load = load
        return reply

    @property
    def asks_about_server(self) -> bool:
        return False

    @abstractmethod
    def to_request(self) -> GenerationRequest: ...

    @abstractmethod
    async def reply(self, reply_id: str, frontend: Frontend, stream: DeltaStream) -> Reply: ...
