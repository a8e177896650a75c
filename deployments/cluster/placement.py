"""Reserves CPUs for a group's shards, all on one node."""

import asyncio
import math

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

PLACEMENT_TIMEOUT_S = 30


def cpus_for_each(shards: int, wanted: float | None, node_cpus: float) -> float:
    """Ray takes a whole number of CPUs, or a fraction of one."""
    share = wanted or node_cpus / shards
    return math.floor(share) if share >= 1 else max(math.floor(round(share * 100, 6)) / 100, 0.01)


async def reserve(shards: int, cpus_per_shard: float | None) -> PlacementGroup:
    largest = max(node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"])
    cpus = cpus_for_each(shards, cpus_per_shard, largest)
    group = placement_group([{"CPU": cpus}] * shards, strategy="STRICT_PACK")
    if not await asyncio.to_thread(group.wait, PLACEMENT_TIMEOUT_S):
        remove_placement_group(group)
        raise TimeoutError(
            f"{shards} shard(s) need {cpus:g} CPU(s) each on one node. The largest node has {largest:g}, and "
            f"{ray.available_resources().get('CPU', 0):g} are free in the cluster; set cpus_per_shard lower"
        )
    return group
