"""Every use of Ray's private interfaces. Check these when Ray is upgraded."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import ray
from ray import serve
from ray._private import parameter, services, state
from ray._private.services import start_ray_process
from ray.actor import ActorHandle
from ray.experimental import internal_kv
from ray.serve._private.common import REPLICA_ID_FULL_ID_STR_PREFIX
from ray.serve._private.constants import SERVE_CONTROLLER_NAME, SERVE_NAMESPACE, SERVE_PROXY_NAME
from ray.serve.handle import DeploymentBroadcastResponse

if TYPE_CHECKING:
    from ray.data import Dataset

HEAD_NODE = "node:__internal_head__"  # a resource that only the head node has
CONTROLLER = SERVE_CONTROLLER_NAME
KV_NAMESPACE = "shardserve"


def start_local_ray(choose_port: Callable[[], int]) -> str | None:
    """Returns the dashboard's address.

    A node that is not given its agents' ports dies if they have not reported theirs in 15 s. `ray.init` takes only one.
    """

    def start_process(command: list[str], kind: str, **options: Any) -> Any:
        # Ray gives this port to the agent, but not to the raylet.
        flags = [f"--dashboard_agent_listen_port={ports['dashboard_agent_listen_port']}"] if kind == "raylet" else []
        return start_ray_process([*command, *flags], kind, **options)

    names = "metrics_agent_port", "runtime_env_agent_port", "dashboard_agent_listen_port"
    ports: dict[str, Any] = {name: choose_port() for name in names}
    with (
        patch.object(parameter, "RayParams", partial(parameter.RayParams, **ports)),
        patch.object(services, "start_ray_process", start_process),
    ):
        return ray.init(address="local", _metrics_export_port=choose_port()).dashboard_url


def free_resources_by_node() -> dict[str, dict[str, float]]:
    return state.available_resources_per_node()


async def broadcast_calls(broadcast: DeploymentBroadcastResponse) -> list[Awaitable[Any]]:
    """Returns an awaitable for each replica. The public `results_async` returns nothing if one replica is late."""
    return [call.get_async() for call in await broadcast._fetch_replica_results_async()]


def with_version(deployment: serve.Deployment, version: str) -> serve.Deployment:
    """`serve.run` keeps the replicas of a deployment whose version is unchanged. A config file overrides it."""
    return deployment.options(version=version, _internal=True)


async def own_deployments() -> dict[str, dict[str, Any]]:
    """From a replica, the `DeploymentDetails` of its application, by name. `serve.status` has no configs."""
    application = serve.get_replica_context().app_name
    controller = await asyncio.to_thread(find_serve_actor, CONTROLLER)
    details = await controller.get_serve_instance_details.remote()
    return details["applications"][application]["deployments"]


def begin_deleting(application: str) -> None:
    serve.delete(application, _blocking=False)


def replica_names(application: str, deployment: str) -> list[str]:
    """The names of the replicas' actors, whatever their state."""
    return _serve_actors(f"{_replica_prefix(application)}{deployment}#")


def actor_names(application: str, with_controller_and_proxies: bool) -> list[str]:
    """Those of all the application's replicas, whatever their state."""
    serves_own = (CONTROLLER, SERVE_PROXY_NAME) if with_controller_and_proxies else ()
    return _serve_actors(_replica_prefix(application), *serves_own)


def find_serve_actor(name: str) -> ActorHandle:
    return ray.get_actor(name, SERVE_NAMESPACE)


def ping(actor: ActorHandle) -> ray.ObjectRef:
    """Every actor has this method, which an async actor runs on its event loop."""
    return actor.__ray_ready__.remote()


def local_pid(actor: ActorHandle) -> int | None:
    """The process that the actor has or last had, if that is on this node."""
    record = state.actors(actor._actor_id.hex())
    is_local = record and record["Address"]["NodeID"] == ray.get_runtime_context().get_node_id()
    return record["Pid"] or None if is_local else None


def kv_keys(prefix: str) -> list[str]:
    """The key-value store is the cluster's, and lasts as long as its head."""
    return [key.decode() for key in internal_kv._internal_kv_list(prefix, namespace=KV_NAMESPACE)]


def kv_get(key: str) -> bytes | None:
    return internal_kv._internal_kv_get(key, namespace=KV_NAMESPACE)


def kv_put(key: str, value: bytes, may_replace: bool) -> bool:
    """Returns whether it did."""
    was_there = internal_kv._internal_kv_put(key, value, may_replace, namespace=KV_NAMESPACE)
    return may_replace or not was_there


def kv_delete(key: str) -> bool:
    return internal_kv._internal_kv_del(key, namespace=KV_NAMESPACE) > 0


def _replica_prefix(application: str) -> str:
    return f"{REPLICA_ID_FULL_ID_STR_PREFIX}{application}#"


def _serve_actors(*prefixes: str) -> list[str]:
    actors: list[Any] = ray.util.list_named_actors(all_namespaces=True)
    return [
        each["name"] for each in actors if each["namespace"] == SERVE_NAMESPACE and each["name"].startswith(prefixes)
    ]


def split_blocks(dataset: "Dataset", rows: int) -> "Dataset":
    """`repartition`, whose task would otherwise pause after every second block, and give about ten a second."""
    split = dataset.repartition(target_num_rows_per_block=rows)
    operator: Any = split._logical_plan.dag
    operator.ray_remote_args["_generator_backpressure_num_objects"] = -1
    return split
