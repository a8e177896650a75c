"""One group of shards: starting, watching, repairing and stopping them."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import remove_placement_group

from deployments.client.engine_client import EngineInfo
from deployments.cluster.actors import ANSWER_TIMEOUT_S, ShardActors, as_future
from deployments.cluster.placement import choose_device, reserve, watch_hosts
from deployments.settings.serve import ServeSettings
from engine_worker.checkpoints.weight_version import WeightVersion
from engine_worker.coord import ShardCoord, shard_coords
from engine_worker.errors import LoadError
from engine_worker.executor.restart import Restart
from engine_worker.executor.watchdog import HungError, Watchdog
from engine_worker.trace.snapshot import TraceQuery, TraceSnapshot

logger = logging.getLogger(__name__)

ACTOR_START_TIMEOUT_S = 600  # a node may first have to install a runtime environment
ABORT_TIMEOUT_S = 0.5  # the shard that is lost may never answer
LAST_STEP_TIMEOUT_S = 30  # a stage of one rank has no collective to interrupt, and computes its step to the end
SPARES_DELAY_S = 5  # they would slow the first requests, and the prefill of those that have just resumed


class ShardGroup:
    """Owns its shards and their placement group, so Ray removes them when this process ends."""

    async def start(self, settings: ServeSettings, replica: str | None = None, spared_cpus: float = 0) -> EngineInfo:
        """Given a Serve `replica`, the shards become named actors, so that an ingress can find them."""
        self._device = device = choose_device(settings)
        self._placement = await reserve(settings, device, spared_cpus)
        self._actors = ShardActors(settings, replica, device, self._placement)
        coords = shard_coords(settings.pipeline_parallel_stages, settings.tensor_parallel_shards)
        self._shards = {coord: self._actors.create(coord) for coord in coords}
        own_node = ray.get_runtime_context().get_node_id()
        self._is_spread = any(host.id != own_node for host in self._placement.hosts)
        try:
            await self._under_watch(self._start_shards)
        except BaseException:
            self._stop_shards()
            raise
        return self.info

    async def wait_for_loss(self) -> None:
        """Waits until a shard is lost, and then stops the others."""
        await self.stop(str(await self.next_loss()))

    async def next_loss(self) -> Exception:
        """Waits until a shard dies, fails or hangs. Then the group must `repair` or `stop`."""
        try:
            await asyncio.shield(self._loss)
        except Exception as error:
            return error
        raise AssertionError("the watch never returns")

    async def start_spares(self) -> None:
        await asyncio.sleep(SPARES_DELAY_S)
        await self._actors.start_spares(self._shards)

    async def repair(self, loss: Exception) -> None:
        """Replaces the lost shards, and starts a new engine. The others keep their processes and their weights."""
        await _first(self._repair(loss), watch_hosts(self._placement))

    async def stop(self, reason: str) -> None:
        logger.error("This group stops: %s", reason)
        if self._device == "cuda" and len(self._shards) > 1:
            # This stops the kernels that wait for a lost shard, so that no process is killed while its GPU spins.
            calls = [as_future(shard.interrupt.remote(reason)) for shard in self._shards.values()]
            await asyncio.wait(calls, timeout=ABORT_TIMEOUT_S)
        self._stop_shards()

    async def metrics(self) -> dict[str, Any]:
        return await self.leader.call_engine.remote("metrics")

    async def reset(self) -> None:
        await self.leader.call_engine.remote("reset")

    async def stage_weights(self, version: WeightVersion | None) -> None:
        await self._ask_all_for("stage_weights", version)

    async def load_weights(self, version: WeightVersion | None) -> None:
        """Call it through a `VersionGate`, so that no request is running."""
        await self.leader.call_engine.remote("clear")  # the last steps of aborted requests may still be in flight
        await self._ask_all_for("swap_weights", version)
        await self.leader.call_engine.remote("clear")  # a cancelled request may have reached the leader only now

    async def debug_call_func_on_all_workers(self, name: str, args: Sequence[Any] | None = None) -> list[Any]:
        return await self.leader.call_engine.remote("debug_call_func_on_all_workers", name, args)

    async def snapshots(self, query: TraceQuery) -> dict[str, TraceSnapshot]:
        return {str(coord): await shard.snapshot.remote(query) for coord, shard in self._shards.items()}

    async def _under_watch(self, bring_up: Callable[[], Awaitable[None]]) -> None:
        """Starts a watchdog for the present shards, which goes on after `bring_up` has returned."""
        watchdog = Watchdog(list(self._shards), ray.util.get_node_ip_address() if self._is_spread else None)
        self._loss = asyncio.create_task(self._watch(watchdog))
        try:
            await _first(bring_up(), asyncio.shield(self._loss))
        except BaseException:
            self._loss.cancel()
            raise
        watchdog.is_starting = False

    async def _watch(self, watchdog: Watchdog) -> None:
        """Raises when a shard dies, fails or hangs."""
        try:
            await asyncio.wait_for(self._ask_all("report_to", watchdog.address), ACTOR_START_TIMEOUT_S)
        except TimeoutError:
            raise HungError(f"Ray did not start every shard within {ACTOR_START_TIMEOUT_S} s") from None
        await _first(watchdog.watch(), self._ask_all("watch"))

    async def _start_shards(self) -> None:
        hosts = self._placement.hosts
        self._identity, *others = await self._ask_all("find_model", hosts, wait_all=True)
        if odd := {str(host) for host, each in zip(hosts[1:], others, strict=True) if each != self._identity}:
            cause = f"the model's config or shardserve's build on {', '.join(sorted(odd))} is not that on {hosts[0]}"
            raise LoadError("model discovery", cause, "give every node the same")
        await self._connect()
        self._fingerprints = await self._ask_all("load")
        config, self._limits = await self._start_engine(None)
        self.info = EngineInfo.of(config, self._fingerprints)

    async def _repair(self, loss: Exception) -> None:
        began = time.monotonic()
        next_steps = await asyncio.gather(*(self._keep_or_replace(coord, loss) for coord in self._shards))
        new = [coord for coord, step in zip(self._shards, next_steps, strict=True) if step is None]

        async def bring_up() -> None:
            await self._connect()
            if await self._ask_all("load", only=new) != [self._fingerprints[coord.index] for coord in new]:
                raise LoadError("weights", "a new shard has other weights or kernels than the one that it replaces")
            await self._start_engine(Restart(self._limits, max(step or 0 for step in next_steps)))

        await self._under_watch(bring_up)
        replaced = ", ".join(map(str, new)) or "no shard"
        logger.info("This group serves again after %.1f s, having replaced %s", time.monotonic() - began, replaced)

    async def _keep_or_replace(self, coord: ShardCoord, loss: Exception) -> int | None:
        """Keeps a shard that can end its steps, and returns a step number that it has not used. Else returns None."""
        shard = self._shards[coord]
        if not (isinstance(loss, HungError) and loss.lost == coord):
            with suppress(RayError, TimeoutError):
                await asyncio.wait_for(shard.interrupt.remote(str(loss)), ANSWER_TIMEOUT_S)
                return await asyncio.wait_for(shard.leave.remote(), LAST_STEP_TIMEOUT_S)
        ray.kill(shard)
        self._shards[coord], identity = await self._actors.replacement(coord)
        if identity != self._identity:
            raise LoadError("model discovery", "the model's config or shardserve's build has changed since start-up")
        return None

    async def _connect(self) -> None:
        if len(self._shards) > 1:
            await self._ask_all("join", await self._ask_all("peer_info"))

    async def _start_engine(self, restart: Restart | None) -> Any:
        self.leader: Any = next(shard for coord, shard in self._shards.items() if coord.is_leader)
        followers = {coord: shard for coord, shard in self._shards.items() if not coord.is_leader}
        following = await self._ask_all("follow", only=followers)
        return await self.leader.lead.remote(list(followers.values()), following, restart)

    async def _ask_all(
        self, method: str, *arguments: Any, only: Collection[ShardCoord] | None = None, wait_all: bool = False
    ) -> list[Any]:
        """Calls every shard. A `LoadError` names the nodes that raised it; `wait_all` makes that list complete."""
        coords = self._shards if only is None else only
        calls = [as_future(getattr(self._shards[coord], method).remote(*arguments)) for coord in coords]
        if calls:
            await asyncio.wait(calls, return_when=asyncio.ALL_COMPLETED if wait_all else asyncio.FIRST_EXCEPTION)
        by_host = zip((self._placement.hosts[coord.index] for coord in coords), calls, strict=True)
        errors = [(host, error) for host, call in by_host if call.done() and (error := call.exception())]
        if not errors:
            return [call.result() for call in calls]
        if not (self._is_spread and isinstance(first := getattr(errors[0][1], "cause", None), LoadError)):
            raise errors[0][1]
        stage, cause, remedy = first.args
        nodes = {str(host) for host, error in errors if str(getattr(error, "cause", None)) == str(first)}
        raise LoadError(stage, f"on {', '.join(sorted(nodes))}: {cause}", remedy)

    async def _ask_all_for(self, method: str, version: WeightVersion | None) -> None:
        """Waits for every shard even if one fails, so that none is still writing its weights afterwards."""
        try:
            await self._ask_all(method, version, wait_all=True)
        except RayTaskError as error:
            raise error.cause if isinstance(error.cause, LoadError) else error from None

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
