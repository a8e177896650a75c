"""The monitor of an ingress that runs in Serve."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import asdict, replace
from typing import NoReturn

from ray.actor import ActorHandle

from deployments.cluster.directory import ShardName, call_ingresses, find_shards, result_within
from deployments.cluster.serve_client import ServeClient
from deployments.frontend.request import Json
from deployments.observability.metrics.families import application_families
from deployments.observability.metrics.monitor import ModelStats, Monitor, StatsByIngress
from deployments.observability.metrics.ray_metrics import RayMetrics
from deployments.observability.roster import Roster

logger = logging.getLogger(__name__)

# A scrape waits for the reports, then for the shards, and then for the ingresses. Prometheus gives it 10 s.
REPORT_WAIT_S = 2
ANSWER_TIMEOUT_S = 3
LONGEST_STEP_S = 600
EXPORT_PERIOD_S = 5  # Ray forgets a gauge that has not been set for two of its reports, which are 10 s apart


class LatestReport:
    """Caches a leader's metrics. A leader only answers between steps, and a step can take longer than a scrape."""

    def __init__(self, ask: Callable[[], Awaitable[Json | None]]) -> None:
        self._ask = ask
        self._asking: asyncio.Task[None] | None = None
        self._report: Json | None = None

    async def get(self) -> Json | None:
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._refresh())
        await asyncio.wait([self._asking], timeout=REPORT_WAIT_S)
        return self._report

    async def _refresh(self) -> None:
        self._report = await result_within(self._ask(), LONGEST_STEP_S)


class ClusterMonitor(Monitor):
    def __init__(self, engines: Mapping[str, ServeClient], own_stats: Callable[[], dict[str, ModelStats]]) -> None:
        super().__init__(engines, own_stats)
        self._clients = engines
        self._leaders: dict[str, dict[ActorHandle, LatestReport]] = {name: {} for name in self._clients}
        self.roster = Roster(*(client.groups.deployment_name for client in engines.values()))
        self._exporting = asyncio.create_task(self._export_to_ray())

    async def exchange_with_others(self, ingresses: StatsByIngress) -> list[StatsByIngress]:
        return list(filter(None, (await call_ingresses("exchange_stats", ANSWER_TIMEOUT_S, ingresses)).values()))

    async def engine_stats(self, model: str) -> ModelStats:
        client = self._clients[model]
        actors = await find_shards(client.groups.deployment_name)
        self.roster.forget_all_but(model, set(actors))
        engines = await self._reports(model, actors)
        # After the reports, which may wait for a step, so that the engines' levels are as new as the ingresses'.
        shards = await asyncio.gather(*(self._status(name, actor) for name, actor in actors.items()))
        occupancies = {shard["replica"]: shard.pop("occupancy") for shard in shards if "occupancy" in shard}
        for replica, occupancy in occupancies.items():
            engines[replica] = engines.get(replica, {}) | occupancy.levels
        serving = Counter(shard["replica"] for shard in shards if shard["state"] == "serving")
        ready = list(serving.values()).count(client.settings.shards)
        stats = ModelStats(engines=engines, occupancies=list(occupancies.values()), shards=shards, ready_replicas=ready)
        return stats if ready else replace(stats, sleep=await client.sleep.state())

    async def _status(self, name: ShardName, actor: ActorHandle) -> Json:
        status = await result_within(actor.status.remote(), ANSWER_TIMEOUT_S)
        if status and status["is_serving"]:
            self.roster.note_serving(name, actor)
            state = "serving"
        else:
            state = "starting" if status or self.roster.is_starting(name, actor) else "silent"
        return asdict(name) | {"name": str(name), "has_answered": status is not None, "state": state} | (status or {})

    async def _reports(self, model: str, actors: dict[ShardName, ActorHandle]) -> dict[str, Json]:
        known = self._leaders[model]
        last_stage = self._clients[model].settings.pipeline_parallel_stages - 1
        leaders = {name.replica: actor for name, actor in actors.items() if (name.stage, name.rank) == (last_stage, 0)}
        latest = self._leaders[model] = {
            actor: known.get(actor) or LatestReport(actor.metrics_if_leading.remote) for actor in leaders.values()
        }
        reports = await asyncio.gather(*(each.get() for each in latest.values()))
        return {replica: report for replica, report in zip(leaders, reports, strict=True) if report}

    async def _export_to_ray(self) -> NoReturn:
        """Exports only this ingress's request counts, because Ray keeps a separate series for each process."""
        metrics = RayMetrics()
        while True:
            await asyncio.sleep(EXPORT_PERIOD_S)
            try:
                self.remember(models := await self.stats())
                for model, own in self.own_stats().items():
                    levels = models[model].levels_of(own.states)
                    models[model] = replace(models[model], totals=own.totals, levels=levels)
                metrics.update(application_families(models))
            except Exception:
                logger.exception("Ray's metrics were not updated")
