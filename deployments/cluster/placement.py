"""Reserves CPUs and GPUs for a group's shards, on as few nodes as they fit."""

import asyncio
import logging
import random
import time
from collections import Counter
from dataclasses import dataclass
from itertools import compress
from typing import Any, Literal, NoReturn

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group

from deployments.cluster.plan import assign_nodes, bundles_that_fit, cpus_to_compute, cpus_to_drive_a_gpu, rounded_cpus
from deployments.cluster.ray_compat import free_resources_by_node
from deployments.settings.serve import ServeSettings
from engine_worker.distributed.sockets import Host

logger = logging.getLogger(__name__)

# How long to wait for resources on a cluster that has no autoscaler.
TOO_SMALL_TIMEOUT_S = 3
BUSY_TIMEOUT_S = 40  # added to the grace period, during which a stopping group may still hold its resources
PLACEMENT_WAIT_S = 2
REMINDER_S = 30

Node = dict[str, Any]  # an entry of `ray.nodes()`


class PlacementError(RuntimeError):
    pass


@dataclass(frozen=True)
class Placement:
    group: PlacementGroup
    bundles: list[int]  # each shard's bundle index
    hosts: list[Host]


def choose_device(settings: ServeSettings) -> Literal["cpu", "cuda"]:
    if ":" in settings.device:
        advice = "use cuda, and Ray picks the GPUs"
        raise ValueError(f"{settings.device} needs a Ray that `shardserve serve` starts; {advice}")
    if settings.device == "auto":
        return "cuda" if settings.accelerator_type or ray.cluster_resources().get("GPU") else "cpu"
    return "cuda" if settings.device == "cuda" else "cpu"


async def reserve(settings: ServeSettings, device: str, spared_cpus: float = 0) -> Placement:
    """Reserves one bundle for each shard, waiting for free resources or for the autoscaler if need be."""
    began = remind_at = time.monotonic()
    demand: PlacementGroup | None = None  # not pinned to nodes, so that an autoscaler adds nodes for it
    is_met = False
    while True:
        alive = [node for node in ray.nodes() if node["Alive"]]
        nodes = await _reachable(alive)
        bundle = _bundle(settings, device, nodes, spared_cpus)
        free = free_resources_by_node()
        if demand and demand.bundle_specs[0] != bundle:  # new nodes have changed each shard's share of CPUs
            remove_placement_group(demand)
            demand = None
        elif demand and is_met:
            return _placement(settings, demand)
        plan = _assign(settings, {node: bundles_that_fit(bundle, free.get(node, {})) for node in nodes})
        if plan and (group := await _reserve_on(plan, bundle)):
            if demand:
                remove_placement_group(demand)
            return _placement(settings, group)

        waited = time.monotonic() - began
        shortage = _shortage(settings, bundle, nodes, free)
        # The cluster launcher and KubeRay label every node with the group that they scale it in.
        if any("ray.io/node-group" in node["Labels"] for node in alive):
            demand = demand or placement_group([bundle] * settings.shards, strategy="PACK")
        else:
            could_fit = sum(bundles_that_fit(bundle, node["Resources"]) for node in alive) >= settings.shards
            if waited > (settings.grace_period_s + BUSY_TIMEOUT_S if could_fit else TOO_SMALL_TIMEOUT_S):
                raise PlacementError(f"{shortage}; add nodes, or lower the shard counts or cpus_per_shard")
        if time.monotonic() >= remind_at and not plan:
            logger.info("Waiting for %s: %s", "the autoscaler" if demand else "room", shortage)
            remind_at += REMINDER_S
        if demand:
            is_met = await asyncio.to_thread(demand.wait, PLACEMENT_WAIT_S)
        else:
            await asyncio.sleep(0.25)


async def watch_hosts(placement: Placement) -> NoReturn:
    """Raises when a node of the placement is lost."""
    while True:
        own = {host.id for host in placement.hosts}
        left = await _reachable([node for node in ray.nodes() if node["Alive"] and node["NodeID"] in own])
        if lost := {str(host) for host in placement.hosts if host.id not in left}:
            raise PlacementError(f"it has lost {', '.join(sorted(lost))}")
        await asyncio.sleep(1)


async def _reachable(nodes: list[Node]) -> dict[str, Node]:
    """Drops lost nodes, which Ray lists as alive for many seconds. Shuffles the rest, so that replicas spread out."""

    async def is_reachable(node: Node) -> bool:
        if node["NodeID"] == ray.get_runtime_context().get_node_id():
            return True
        try:
            async with asyncio.timeout(1):
                (await asyncio.open_connection(node["NodeManagerAddress"], node["NodeManagerPort"]))[1].close()
        except OSError:
            return False
        return True

    nodes = random.sample(nodes, len(nodes))
    reachable = await asyncio.gather(*map(is_reachable, nodes))
    return {node["NodeID"]: node for node in compress(nodes, reachable)}


def _bundle(settings: ServeSettings, device: str, nodes: dict[str, Node], spared_cpus: float) -> dict[str, float]:
    totals = [node["Resources"] for node in nodes.values()]
    if device == "cpu":
        stages, ranks = settings.most_groups * settings.pipeline_parallel_stages, settings.tensor_parallel_shards
        return {"CPU": rounded_cpus(settings.cpus_per_shard or cpus_to_compute(totals, stages, ranks, spared_cpus))}
    # Ray selects a GPU type by a request for a tiny amount of this resource.
    kind = {f"accelerator_type:{settings.accelerator_type}": 0.001} if settings.accelerator_type else {}
    return {"CPU": rounded_cpus(settings.cpus_per_shard or cpus_to_drive_a_gpu(totals)), "GPU": 1, **kind}


def _assign(settings: ServeSettings, free_bundles: dict[str, int]) -> list[str] | None:
    return assign_nodes(free_bundles, settings.pipeline_parallel_stages, settings.tensor_parallel_shards)


async def _reserve_on(nodes: list[str], bundle: dict[str, float]) -> PlacementGroup | None:
    """Reserves a bundle on each listed node. Returns None if another replica took the resources first."""
    group = placement_group([bundle] * len(nodes), bundle_label_selector=[{"ray.io/node-id": node} for node in nodes])
    if await asyncio.to_thread(group.wait, PLACEMENT_WAIT_S):
        return group
    remove_placement_group(group)
    return None


def _placement(settings: ServeSettings, group: PlacementGroup) -> Placement:
    """Assigns bundles to shards, keeping each stage on one node if possible. Bundles are interchangeable."""
    unused: dict[int, str] = placement_group_table(group)["bundles_to_node_id"]
    plan = _assign(settings, Counter(unused.values()))
    assert plan is not None
    bundles = []
    for node in plan:
        bundles.append(min(bundle for bundle, its_node in unused.items() if its_node == node))
        del unused[bundles[-1]]
    hosts = {node["NodeID"]: _host(node) for node in ray.nodes()}
    return Placement(group, bundles, [hosts[node] for node in plan])


def _host(node: Node) -> Host:
    return Host(node["NodeID"], node["NodeManagerAddress"])


def _shortage(settings: ServeSettings, bundle: dict[str, float], nodes: dict[str, Node], free: dict[str, Any]) -> str:
    def amounts(resources: dict[str, float]) -> str:
        return " and ".join(f"{resources.get(name, 0):g} {name}" for name in bundle)

    available = sorted(f"{amounts(free.get(name, {}))} on {_host(node)}" for name, node in nodes.items())
    return f"{settings.shards} shard(s) need {amounts(bundle)} each, and free are {', '.join(available)}"
