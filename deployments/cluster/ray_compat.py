"""Every use of Ray's private interfaces. Check these when Ray is upgraded."""

from collections.abc import Awaitable
from typing import Any

from ray import serve
from ray._private.state import available_resources_per_node
from ray.serve.handle import DeploymentBroadcastResponse

HEAD_NODE = "node:__internal_head__"  # a resource that only the head node has


def free_resources_by_node() -> dict[str, dict[str, float]]:
    return available_resources_per_node()


async def broadcast_calls(broadcast: DeploymentBroadcastResponse) -> list[Awaitable[Any]]:
    """Returns an awaitable for each replica. The public `results_async` returns nothing if one replica is late."""
    return [call.get_async() for call in await broadcast._fetch_replica_results_async()]


def with_version(deployment: serve.Deployment, version: str) -> serve.Deployment:
    """`serve.run` keeps the replicas of a deployment whose version is unchanged. A config file overrides it."""
    return deployment.options(version=version, _internal=True)


def begin_deleting(application: str) -> None:
    serve.delete(application, _blocking=False)
