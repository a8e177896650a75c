"""Finds shard actors by name, and calls them and the ingresses. A call through a group would queue behind requests."""

import asyncio
import re
from collections.abc import Awaitable
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass
from typing import Any

import ray
from ray import serve
from ray.actor import ActorHandle

from deployments.cluster.ray_compat import broadcast_calls
from engine_worker.coord import ShardCoord

_NAME = re.compile(r"[^:]*: (.*): replica (\S+) stage (\d+) rank (\d+)(?: #(\d+))?", re.DOTALL)


@dataclass(frozen=True)
class ShardName:
    model: str
    replica: str
    stage: int
    rank: int

    def __str__(self) -> str:
        return f"replica {self.replica} stage {self.stage} rank {self.rank}"


def shard_name(replica: str, coord: ShardCoord, model: str = "", generation: int = 0) -> str:
    """Ray cannot rename an actor, so a spare has its shard's name with a higher generation. The lowest is the shard."""
    suffix = f" #{generation}" if generation else ""
    return f"{_prefix()}{serve.get_replica_context().deployment}: {model}: replica {replica} {coord}{suffix}"


async def find_shards(*deployments: str) -> dict[ShardName, ActorHandle]:
    """Returns the shard actors of these deployments, or of the whole application, sorted by name."""
    return await asyncio.to_thread(_find_shards, _prefix(), [f"{each}: " for each in deployments] or [""])


async def call_shards(method: str, timeout_s: float, *arguments: Any, deployment: str = "") -> dict[ShardName, Any]:
    """Calls a method on every shard. The result is None for a shard that fails or times out."""
    shards = await (find_shards(deployment) if deployment else find_shards())
    calls = [result_within(getattr(shard, method).remote(*arguments), timeout_s) for shard in shards.values()]
    return dict(zip(shards, await asyncio.gather(*calls), strict=True))


async def call_ingresses(method: str, timeout_s: float, *arguments: Any) -> dict[str, Any]:
    """From an ingress, calls a method on every ingress, itself included. A failure or a timeout gives None."""
    own = serve.get_replica_context()
    if own.world_size == 1:
        return {"ingress": await getattr(own.servable_object, method)(*arguments)}
    ingresses = serve.get_deployment_handle(own.deployment, own.app_name)
    # Serve identifies a call by the id of the current HTTP request. An empty context gives this one its own id.
    broadcast = Context().run(ingresses.broadcast, "call_with_name", method, *arguments)
    answers = await asyncio.gather(*(result_within(call, timeout_s) for call in await broadcast_calls(broadcast)))
    late = {f"other ingress {number + 1}": None for number in range(answers.count(None))}
    return dict(sorted(filter(None, answers))) | late


def ingress_name() -> str:
    own = serve.get_replica_context()
    return "ingress" if own.world_size == 1 else f"ingress {own.replica_id.unique_id}"


async def result_within(call: Awaitable[Any], timeout_s: float) -> Any:
    """Awaits an actor call. Returns None if it fails or times out."""
    with suppress(ray.exceptions.RayError, TimeoutError):
        return await asyncio.wait_for(call, timeout_s)


def _prefix() -> str:
    return f"shardserve {serve.get_replica_context().app_name}: "


def _find_shards(prefix: str, deployments: list[str]) -> dict[ShardName, ActorHandle]:
    beginnings = tuple(prefix + each for each in deployments)
    own = (name for name in ray.util.list_named_actors() if name.startswith(beginnings))
    names = filter(None, (_NAME.fullmatch(name, len(prefix)) for name in own))
    shards = {}
    for parts in sorted(names, key=lambda parts: (parts.string[: parts.end(4)], int(parts[5] or 0))):
        if (shard := ShardName(parts[1], parts[2], int(parts[3]), int(parts[4]))) not in shards:
            with suppress(ValueError):  # it has just died
                shards[shard] = ray.get_actor(parts.string)
    return shards
