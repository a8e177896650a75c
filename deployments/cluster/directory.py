"""Names shard actors, and finds them by name. A call to a Serve replica would queue behind its requests."""

import asyncio
from contextlib import suppress
from typing import Any

import ray
from ray import serve
from ray.actor import ActorHandle

from engine_worker.models.layout import Place


def shard_name(replica: str, place: Place, model: str = "") -> str:
    return f"{_prefix()}{serve.get_replica_context().deployment}: {model}: replica {replica} {place}"


async def ask_shards(method: str, timeout_s: float, deployment: str | None = None) -> dict[str, Any]:
    """Each shard's answer, by its short name, in order. One that fails or is late gives None."""

    async def ask(shard: ActorHandle) -> Any:
        with suppress(ray.exceptions.RayError, TimeoutError):
            return await asyncio.wait_for(getattr(shard, method).remote(), timeout_s)

    shards = await asyncio.to_thread(_find_shards, _prefix() + (f"{deployment}: " if deployment else ""))
    return dict(zip(shards, await asyncio.gather(*map(ask, shards.values())), strict=True))


def _prefix() -> str:
    return f"shardserve {serve.get_replica_context().app_name}: "


def _find_shards(prefix: str) -> dict[str, ActorHandle]:
    shards = {}
    for name in sorted(ray.util.list_named_actors()):
        if name.startswith(prefix):
            with suppress(ValueError):  # it has just died
                shards[name.rpartition(": ")[2]] = ray.get_actor(name)
    return shards
