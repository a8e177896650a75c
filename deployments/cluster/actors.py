"""Creates the actors of a group's shards, and the spares that wait to replace them."""

import asyncio
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from deployments.cluster.directory import shard_name
from deployments.cluster.placement import Placement
from deployments.cluster.plan import default_threads
from deployments.cluster.shard import Shard
from deployments.settings.serve import ServeSettings
from engine_worker.coord import ShardCoord

ANSWER_TIMEOUT_S = 5  # as long as a shard may be silent
FIND_TIMEOUT_S = 120  # for a process to start on a node that has run the model


@dataclass(frozen=True)
class Replacement:
    """An actor that finds the model, but loads nothing."""

    actor: Any
    identity: "asyncio.Future[str]"  # the result of its `find_model`


class ShardActors:
    """Most of a small shard's start is its process and its imports. A spare has those behind it.

    GPU shards have no spares, because Ray gives an actor its GPU only as it starts.
    """

    def __init__(self, settings: ServeSettings, replica: str | None, device: str, placement: Placement) -> None:
        self._settings = settings
        self._replica = replica
        self._device = device
        self._placement = placement
        self._generations = Counter[ShardCoord]()
        self._spares: dict[ShardCoord, Replacement] = {}

    def create(self, coord: ShardCoord) -> Any:
        """Returns the handle of an actor that has loaded nothing yet. In a Serve replica, it has a name."""
        settings, group = self._settings, self._placement.group
        bundle = group.bundle_specs[0]
        generation = self._generations[coord]
        self._generations[coord] += 1
        model = settings.served_model_name or settings.model
        actor = ray.remote(Shard).options(
            name=self._replica and shard_name(self._replica, coord, model, generation),
            num_cpus=0 if generation else bundle["CPU"],  # the bundle goes on reserving them
            num_gpus=bundle.get("GPU", 0),
            max_concurrency=10_000,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, self._placement.bundles[coord.index]),
        )
        threads = max(1, int(bundle["CPU"])) if settings.cpus_per_shard else default_threads(bundle["CPU"])
        return actor.remote(settings, self._replica, coord, self._device, threads)

    async def start_spares(self, coords: Iterable[ShardCoord]) -> None:
        """Starts those that are missing, one at a time, since they take CPU from running requests."""
        for coord in coords if self._device == "cpu" else ():
            if coord not in self._spares:
                self._spares[coord] = self._start_replacement(coord)
            await asyncio.wait([self._spares[coord].identity])

    async def replacement(self, coord: ShardCoord) -> tuple[Any, str]:
        """Returns an actor that has found the model, and the result of that. It is the spare, if that is alive."""
        if spare := self._spares.pop(coord, None):
            with suppress(RayError, TimeoutError):
                identity = await asyncio.wait_for(spare.identity, FIND_TIMEOUT_S)
                await asyncio.wait_for(spare.actor.clock.remote(), ANSWER_TIMEOUT_S)
                return spare.actor, identity
            ray.kill(spare.actor)
        new = self._start_replacement(coord)
        return new.actor, await asyncio.wait_for(new.identity, FIND_TIMEOUT_S)

    def _start_replacement(self, coord: ShardCoord) -> Replacement:
        actor = self.create(coord)
        return Replacement(actor, as_future(actor.find_model.remote(self._placement.hosts, is_replacement=True)))


def as_future(call: ray.ObjectRef) -> asyncio.Future[Any]:
    """An actor call as a future whose error asyncio does not log, if nobody waits for it any more."""
    future = asyncio.ensure_future(call)
    future.add_done_callback(lambda done: done.cancelled() or done.exception())
    return future
