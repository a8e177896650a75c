"""Keeps loaded adapters in Ray's key-value store, so that all ingresses agree, and a new one knows them too."""

import asyncio

import msgspec
from ray import serve

from deployments.cluster.ray_compat import kv_delete, kv_get, kv_keys, kv_put
from deployments.frontend.adapters.loaded import LoadedAdapters
from engine_worker.checkpoints.served_adapter import Adapter


class SharedAdapters(LoadedAdapters):
    def __init__(self, deployment: str, model_version: str) -> None:
        """Another base under the same deployment starts with none."""
        self._prefix = repr(("shardserve adapters", serve.get_replica_context().app_name, deployment, model_version))

    async def names(self) -> list[str]:
        return [key.removeprefix(self._prefix) for key in await asyncio.to_thread(kv_keys, self._prefix)]

    async def get(self, name: str) -> Adapter | None:
        value = await asyncio.to_thread(kv_get, self._prefix + name)
        return None if value is None else msgspec.json.decode(value, type=Adapter)

    async def put(self, adapter: Adapter, may_replace: bool) -> bool:
        return await asyncio.to_thread(kv_put, self._prefix + adapter.name, msgspec.json.encode(adapter), may_replace)

    async def remove(self, name: str) -> bool:
        return await asyncio.to_thread(kv_delete, self._prefix + name)
