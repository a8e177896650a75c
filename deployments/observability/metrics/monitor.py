"""Gathers the stats of the whole application, whichever ingress is asked."""

import asyncio
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from deployments.client.engine_client import EngineClient
from deployments.frontend.request import Json
from deployments.observability.metrics.request_states import LEVELS, refined
from deployments.observability.metrics.totals import BOUNDS, Totals
from engine_worker.data.occupancy import Occupancy

SILENCE_S = 15  # an ingress whose stats are older than this is considered gone
HISTORY = 60  # samples


@dataclass
class ModelStats:
    totals: Totals = field(default_factory=Totals)
    levels: Counter[str] = field(default_factory=Counter)  # gauges: requests that are running, waiting and held
    requests: list[Json] = field(default_factory=list)
    states: dict[str, str] = field(default_factory=dict)  # of every open request, by its id
    engines: dict[str, Json] = field(default_factory=dict)  # metrics by replica, for those that answered
    occupancies: list[Occupancy] = field(default_factory=list)  # of the same engines
    shards: list[Json] = field(default_factory=list)
    ready_replicas: int = 0
    sleep: str | None = None  # "asleep" or "waking", if it has scaled to zero

    def levels_of(self, ids: Iterable[str]) -> Counter[str]:
        """How many of these requests are running, and how many waiting."""
        states = Counter(self.states.get(id_) for id_ in ids)
        return Counter({level: sum(states[each] for each in own) for level, own in LEVELS.items()})


@dataclass(frozen=True)
class IngressStats:
    written_at: float
    models: dict[str, ModelStats]


StatsByIngress = dict[str, IngressStats]


class Monitor:
    """Serves a single ingress without shard actors. `ClusterMonitor` extends it for Serve.

    Ingresses keep copies of each other's stats, so counters never decrease when an ingress is late or is replaced.
    """

    def __init__(self, engines: Mapping[str, EngineClient], own_stats: Callable[[], dict[str, ModelStats]]) -> None:
        """Both `engines` and the result of `own_stats` are keyed by model name."""
        self._engines = engines
        self.own_stats = own_stats
        self._name = uuid.uuid4().hex
        self._ingresses: StatsByIngress = {}
        self.history: deque[Json] = deque(maxlen=HISTORY)  # so that the console opens with its charts drawn

    def exchange(self, ingresses: StatsByIngress) -> StatsByIngress:
        """Merges in another ingress's copies of the stats, and returns ours."""
        self._merge(ingresses)
        self._ingresses[self._name] = IngressStats(time.time(), self.own_stats())
        return dict(self._ingresses)

    async def status(self, since: float) -> Json:
        """What the console shows. If it knows none of the `ingresses`, the server has restarted."""
        history = [each for each in self.history if each["now"] > since]
        models = {name: replace(stats, states={}, occupancies=[]) for name, stats in (await self.stats()).items()}
        ingresses = list(self._ingresses)
        return {"now": time.time(), "ingresses": ingresses, "bounds": BOUNDS, "models": models, "history": history}

    async def stats(self) -> dict[str, ModelStats]:
        models = await asyncio.gather(*map(self.engine_stats, self._engines))
        # After the engines have answered, so that the totals are current when this returns.
        for ingresses in await self.exchange_with_others(self.exchange({})):
            self._merge(ingresses)
        return {name: self._with_every_ingress(name, stats) for name, stats in zip(self._engines, models, strict=True)}

    def remember(self, models: dict[str, ModelStats]) -> None:
        sample = {model: {"totals": own.totals, "levels": own.levels} for model, own in models.items()}
        self.history.append({"now": time.time(), "models": sample})

    async def exchange_with_others(self, ingresses: StatsByIngress) -> list[StatsByIngress]:
        return []

    async def engine_stats(self, model: str) -> ModelStats:
        engines = await self._engines[model].metrics()
        return ModelStats(engines=engines, ready_replicas=len(engines))

    def _merge(self, ingresses: StatsByIngress) -> None:
        for name, ingress in ingresses.items():
            if name not in self._ingresses or self._ingresses[name].written_at < ingress.written_at:
                self._ingresses[name] = ingress
        for name, ingress in self._ingresses.items():
            if ingress.written_at < time.time() - SILENCE_S:
                only_totals = {model: ModelStats(stats.totals) for model, stats in ingress.models.items()}
                self._ingresses[name] = replace(ingress, models=only_totals)

    def _with_every_ingress(self, model: str, stats: ModelStats) -> ModelStats:
        for ingress in self._ingresses.values():
            if own := ingress.models.get(model):
                stats.totals += own.totals
                stats.levels += own.levels
                stats.requests += own.requests
                stats.states |= own.states
        stats.states = refined(stats.states, stats.occupancies)
        stats.levels.update(stats.levels_of(stats.states))
        stats.requests = [each | {"state": stats.states.get(each["id"], each["state"])} for each in stats.requests]
        return stats
