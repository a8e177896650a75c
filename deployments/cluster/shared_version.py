"""Keeps the current version of the weights in Ray's key-value store, for every ingress and every new replica."""

import asyncio

import msgspec
from ray import serve

from deployments.client.versions import CurrentVersion
from deployments.cluster.ray_compat import kv_get, kv_put
from engine_worker.checkpoints.weight_version import WeightVersion


class SharedVersion(CurrentVersion):
    def __init__(self, deployment: str, model_version: str) -> None:
        """Another model under the same deployment starts with none."""
        self._key = repr(("shardserve weights", serve.get_replica_context().app_name, deployment, model_version))

    async def get(self) -> WeightVersion | None:
        value = await asyncio.to_thread(kv_get, self._key)
        return None if value is None else msgspec.json.decode(value, type=WeightVersion)

    async def put(self, version: WeightVersion) -> None:
        await asyncio.to_thread(kv_put, self._key, msgspec.json.encode(version), True)
