"""One group of shards: starting, watching and stopping them."""

import asyncio
import logging
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.util.placement_group import remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from deployments.client.engine_client import EngineInfo
from deployments.cluster.directory import shard_name
from deployments.cluster.placement import choose_device, reserve
from deployments.cluster.shard import Shard
from deployments.settings.serve import ServeSettings
from engine_worker.coord import ShardCoord, shard_coords
from engine_worker.errors import LoadError
from engine_worker.executor.watchdog import HungError, Watchdog
from engine_worker.trace.snapshot import TraceQuery, TraceSnapshot

logger = logging.getLogger(__name__)

ACTOR_START_TIMEOUT_S = 600  # a node may first have to install a runtime environment
ABORT_TIMEOUT_S = 0.5  # the shard that is lost may never answer


class ShardGroup:
    """Owns its shards and their placement group, so Ray removes them when this process ends."""

    async def start(self, settings: ServeSettings, replica: str | None = None) -> EngineInfo:
        """Given a Serve `replica`, the shards become named actors, so that an ingress can find them."""
        self._device = device = choose_device(settings)
        self._placement = await reserve(settings, device)
        coords = shard_coords(settings.pipeline_parallel_stages, settings.tensor_parallel_shards)
        self._shards = {coord: self._create_shard(settings, replica, coord, device) for coord in coords}
        self.leader: Any = next(shard for coord, shard in self._shards.items() if coord.is_leader)
        own_node = ray.get_runtime_context().get_node_id()
        self._is_spread = any(host.id != own_node for host in self._placement.hosts)
        watchdog = Watchdog(list(self._shards), ray.util.get_node_ip_address() if self._is_spread else None)
        self._loss = asyncio.create_task(self._watch(watchdog))
        try:
            self.info = await _first(self._load(), asyncio.shield(self._loss))
        except BaseException:
            self._loss.cancel()
            self._stop_shards()
            raise
        watchdog.is_starting = False
        return self.info

    async def wait_for_loss(self) -> None:
        """Waits until a shard is lost, and then stops the others, which are useless without it."""
        try:
            await asyncio.shield(self._loss)
        except Exception as error:
            logger.error("This group stops: %s", error)
            if self._device == "cuda" and len(self._shards) > 1:
                await self._abort_collectives(str(error))
        self._stop_shards()

    async def metrics(self) -> dict[str, Any]:
        return await self.leader.call_engine.remote("metrics")

    async def reset(self) -> None:
        await self.leader.call_engine.remote("reset")

    async def debug_call_func_on_all_workers(self, name: str, args: Sequence[Any] | None = None) -> list[Any]:
        return await self.leader.call_engine.remote("debug_call_func_on_all_workers", name, args)

    async def snapshots(self, query: TraceQuery) -> dict[str, TraceSnapshot]:
        return {str(coord): await shard.snapshot.remote(query) for coord, shard in self._shards.items()}

    def _create_shard(self, settings: ServeSettings, replica: str | None, coord: ShardCoord, device: str) -> Any:
        """Returns the handle of an actor that has loaded nothing yet."""
        group = self._placement.group
        bundle = group.bundle_specs[0]
        actor = ray.remote(Shard).options(
            name=replica and shard_name(replica, coord, settings.served_model_name or settings.model),
            num_cpus=bundle["CPU"],
            num_gpus=bundle.get("GPU", 0),
            max_concurrency=10_000,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, self._placement.bundles[coord.index]),
        )
        return actor.remote(settings, replica, coord, device, max(1, int(bundle["CPU"])))

    async def _watch(self, watchdog: Watchdog) -> None:
        """Raises when a shard dies, fails or hangs."""
        try:
            await asyncio.wait_for(self._ask_all("report_to", watchdog.address), ACTOR_START_TIMEOUT_S)
        except TimeoutError:
            raise HungError(f"Ray did not start every shard within {ACTOR_START_TIMEOUT_S} s") from None
        await _first(watchdog.watch(), self._ask_all("watch"))

    async def _load(self) -> EngineInfo:
        hosts = self._placement.hosts
        found = await self._ask_all("find_model", hosts, wait_all=True)
        if odd := {str(host) for host, each in zip(hosts, found, strict=True) if each.identity != found[0].identity}:
            cause = f"the model's config or shardserve's build on {', '.join(sorted(odd))} is not that on {hosts[0]}"
            raise LoadError("model discovery", cause, "give every node the same")
        loaded = await self._ask_all("load", [each.peer_info for each in found])
        followers = [shard for shard in self._shards.values() if shard is not self.leader]
        addresses = [each.step_address for each in loaded if each.step_address]
        capacities = await asyncio.gather(*(follower.cache_capacity.remote() for follower in followers))
        config = await self.leader.lead.remote(followers, addresses, capacities)
        return EngineInfo.of(config, [each.fingerprint for each in loaded])

    async def _ask_all(self, method: str, *arguments: Any, wait_all: bool = False) -> list[Any]:
        """Calls every shard. A `LoadError` names the nodes that raised it; `wait_all` makes that list complete."""
        calls = [asyncio.ensure_future(getattr(shard, method).remote(*arguments)) for shard in self._shards.values()]
        for call in calls:
            call.add_done_callback(lambda call: call.cancelled() or call.exception())  # or asyncio logs late errors
        await asyncio.wait(calls, return_when=asyncio.ALL_COMPLETED if wait_all else asyncio.FIRST_EXCEPTION)
        by_host = zip(self._placement.hosts, calls, strict=True)
        errors = [(host, error) for host, call in by_host if call.done() and (error := call.exception())]
        if not errors:
            return [call.result() for call in calls]
        if not (self._is_spread and isinstance(first := getattr(errors[0][1], "cause", None), LoadError)):
            raise errors[0][1]
        stage, cause, remedy = first.args
        nodes = {str(host) for host, error in errors if str(getattr(error, "cause", None)) == str(first)}
        raise LoadError(stage, f"on {', '.join(sorted(nodes))}: {cause}", remedy)

    async def _abort_collectives(self, reason: str) -> None:
        """Stops the kernels that wait for the lost shard, so that no process is killed while its GPU spins."""
        calls = [shard.abort_collectives.remote(reason) for shard in self._shards.values()]
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), ABORT_TIMEOUT_S)

    def _stop_shards(self) -> None:
        """Removing the placement group makes Ray kill every shard, even a suspended one or one in a collective."""
        remove_placement_group(self._placement.group)


async def cancellable(call: ray.ObjectRef) -> None:
    """Awaits an actor call, and cancels it too if this is cancelled."""
    try:
        await call
    except asyncio.CancelledError:
        ray.cancel(call)
        raise


async def _first(*awaitables: Awaitable[Any]) -> Any:
    """Returns or raises as the first to finish does, and cancels the others."""
    tasks = [asyncio.ensure_future(each) for each in awaitables]
    try:
        return await next(asyncio.as_completed(tasks))
    finally:
        for task in tasks:
            task.cancel()
