"""One group of shards, and the Serve replica that owns one."""

import asyncio
import logging
import os
from collections.abc import Sequence
from typing import Any

import ray
from ray import serve
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from deployments.cluster.directory import shard_name
from deployments.cluster.placement import choose_device, reserve
from deployments.cluster.shard import Shard
from deployments.deltas import ReturnAddress
from deployments.logs import show_logs
from deployments.openai.relay import EngineInfo
from deployments.settings import ServeSettings
from engine_worker.data import Request
from engine_worker.models.layout import Place

logger = logging.getLogger(__name__)


async def _place_shards(settings: ServeSettings, replica: str | None) -> dict[Place, Any]:
    """Places the actors, which have loaded nothing yet."""
    stages, ranks, device = settings.pipeline_parallel_stages, settings.tensor_parallel_shards, choose_device(settings)
    places = [Place(stage, rank, stages, ranks) for stage in range(stages) for rank in range(ranks)]
    placement = await reserve(settings, device)
    bundle = placement.bundle_specs[0]
    return {
        place: ray.remote(Shard)
        .options(
            name=replica and shard_name(replica, place),
            num_cpus=bundle["CPU"],
            num_gpus=bundle.get("GPU", 0),
            max_concurrency=10_000,
            scheduling_strategy=PlacementGroupSchedulingStrategy(placement, place.index),
        )
        .remote(settings, replica, place, device, max(1, int(bundle["CPU"])))
        for place in places
    }


class ShardGroup:
    """Owns its shards and their placement group, so Ray removes them when this process ends."""

    async def start(self, settings: ServeSettings, replica: str | None = None) -> EngineInfo:
        """The shards of a Serve replica get names, by which an ingress finds them."""
        self._shards = await _place_shards(settings, replica)
        self._leader: Any = next(shard for place, shard in self._shards.items() if place.is_leader)
        self._info = await self._load(list(self._shards.values()))
        return self._info

    async def wait_for_loss(self) -> None:
        """A group is no use without any one shard."""

        async def watch(place: Place, shard: Any) -> None:
            try:
                await shard.watch.remote()
            except ray.exceptions.RayError as error:
                logger.error("Lost %s, so this group stops: %s", place, error)

        await next(asyncio.as_completed([watch(place, shard) for place, shard in self._shards.items()]))

    async def describe(self) -> EngineInfo:
        return self._info

    async def generate(self, request: Request, reply_to: ReturnAddress) -> None:
        """Lasts as long as the request, so that Serve can count, drain and cancel it."""
        call = self._leader.generate.remote(request, reply_to)
        try:
            await call
        except asyncio.CancelledError:
            ray.cancel(call)
            raise

    async def json_metrics(self) -> str:
        return await self._leader.call_engine.remote("json_metrics")

    async def reset(self) -> None:
        await self._leader.call_engine.remote("reset")

    async def debug_call_func_on_all_workers(self, name: str, args: Sequence[Any] | None = None) -> list[Any]:
        return await self._leader.call_engine.remote("debug_call_func_on_all_workers", name, args)

    async def shard_traces(self) -> dict[str, str]:
        return {str(place): await shard.dump_event_trace.remote() for place, shard in self._shards.items()}

    async def _load(self, shards: list[Any]) -> EngineInfo:
        await asyncio.gather(*(shard.find_model.remote() for shard in shards))
        meeting = await self._leader.host_meeting.remote() if len(shards) > 1 else None
        loaded = await asyncio.gather(*(shard.load.remote(meeting) for shard in shards))
        followers = [shard for shard in shards if shard is not self._leader]
        addresses = [each.step_address for each in loaded if each.step_address]
        rooms = await asyncio.gather(*(follower.cache_room.remote() for follower in followers))
        # A follower that fails now would leave the leader waiting in its first step.
        leading = self._leader.lead.remote(followers, addresses, rooms)
        config = await next(asyncio.as_completed([leading, *(follower.watch.remote() for follower in followers)]))
        return EngineInfo.of(config, [each.fingerprint for each in loaded])


class EngineGroup(ShardGroup):
    async def __init__(self, settings: ServeSettings) -> None:  # type: ignore[misc]  # Serve awaits it
        show_logs()
        await self.start(settings, serve.get_replica_context().replica_id.unique_id)
        self._watcher = asyncio.create_task(self._exit_on_loss())

    async def _exit_on_loss(self) -> None:
        """Serve replaces a dead replica sooner than a sick one."""
        await self.wait_for_loss()
        os._exit(1)
