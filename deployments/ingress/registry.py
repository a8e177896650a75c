"""The models that an ingress serves, and how a request selects one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

import msgspec

from deployments.frontend.adapters.catalog import UnknownModelError
from deployments.frontend.frontend import Frontend
from deployments.ingress.admission import Admission
from deployments.observability.metrics.monitor import ModelStats
from deployments.observability.metrics.request_log import RequestLog
from deployments.protocols.body import body_load, read_json


class ServedModel:
    def __init__(self, frontend: Frontend, admission: Admission) -> None:
        self.frontend = frontend
        self.admission = admission
        self.log = RequestLog(frontend.name, frontend.dispatcher.recorder)
        frontend.dispatcher.on_usage = self.log.count_usage

    @property
    def names(self) -> list[str]:
        """Requests may use any of these. The first is the one in replies and metrics."""
        return list(dict.fromkeys([self.frontend.name, *self.admission.settings.model_aliases]))

    def stats(self) -> ModelStats:
        totals = self.log.totals_so_far()
        totals.counts["turned_away"] = self.admission.refused  # unlike the log's count, this includes /tokenize
        return ModelStats(totals, Counter(held=self.admission.held), self.log.recent(), self.log.open_states())


class _ModelField(msgspec.Struct):
    model: str | None = None


class ModelRegistry:
    def __init__(self, served_models: Sequence[ServedModel]) -> None:
        self._models = {served.frontend.name: served for served in served_models}
        self.by_name = {name: served for served in served_models for name in served.names}
        self.first = served_models[0]

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models.values())

    def __len__(self) -> int:
        return len(self._models)

    def stats(self) -> dict[str, ModelStats]:
        return {name: served.stats() for name, served in self._models.items()}

    async def names(self) -> list[str]:
        """Of the models, and then of their adapters."""
        catalogs = [served.frontend.adapters for served in self if served.frontend.adapters]
        return list(dict.fromkeys([*self.by_name, *[name for each in catalogs for name in await each.names()]]))

    async def find(self, name: str) -> ServedModel | None:
        """The model that has this name, or the base of the adapter that has."""
        if name in self.by_name:
            return self.by_name[name]
        for served in self:
            if served.frontend.adapters and await served.frontend.adapters.has(name):
                return served
        return None

    async def named(self, name: str) -> ServedModel:
        if (served := await self.find(name)) is None:
            raise UnknownModelError.among(name, await self.names())
        return served

    def first_for(self, kind: str) -> ServedModel:
        """If there is none of this kind, it is the first of all, whose refusal names its own kind."""
        return next((served for served in self if served.frontend.inputs.kind == kind), self.first)

    async def for_body(self, body: bytes, tenant: str, kind: str = "generation") -> tuple[ServedModel, str | None]:
        """Also returns the body's `model`, which is ignored if there is no choice. Without one, `kind` chooses."""
        if not body or (len(self) == 1 and self.first.frontend.adapters is None):
            return self.first_for(kind), None
        name = await self.first.frontend.workers.run(body_load(tenant, body), model_field, body)
        return self.first_for(kind) if name is None else await self.named(name), name


def model_field(body: bytes) -> str | None:
    """Decodes only the `model` field."""
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(body, type=_ModelField).model
    fields = read_json(body)  # the full parser accepts a little more, such as a BOM, and explains its errors
    return name if isinstance(fields, dict) and isinstance(name := fields.get("model"), str) else None
