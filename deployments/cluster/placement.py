"""Reserves CPUs and GPUs for a group's shards, all on one node."""

import asyncio
import math
from typing import Literal

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from deployments.settings import ServeSettings

PLACEMENT_TIMEOUT_S = 30


def cpus_for_each(shards: int, wanted: float | None, node_cpus: float) -> float:
    """Ray takes a whole number of CPUs, or a fraction of one."""
    share = wanted or node_cpus / shards
    return math.floor(share) if share >= 1 else max(math.floor(round(share * 100, 6)) / 100, 0.01)


def choose_device(settings: ServeSettings) -> Literal["cpu", "cuda"]:
    if ":" in settings.device:
        raise ValueError(
            f"{settings.device} needs a Ray that `shardserve serve` starts; use cuda, and Ray picks the GPUs"
        )
    if settings.device == "auto":
        return "cuda" if settings.accelerator_type or ray.cluster_resources().get("GPU") else "cpu"
    return "cuda" if settings.device == "cuda" else "cpu"


async def reserve(settings: ServeSettings, device: str) -> PlacementGroup:
    """One bundle for each shard."""
    shards = settings.shards
    gpu: dict[str, float] = {"GPU": 1} if device == "cuda" else {}
    if gpu and settings.accelerator_type:
        gpu[f"accelerator_type:{settings.accelerator_type}"] = 0.001  # how Ray asks for a kind
    largest = max(node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"])
    # A shard with a GPU needs only a CPU to drive it.
    cpus = cpus_for_each(shards, settings.cpus_per_shard, min(largest, shards) if gpu else largest)
    bundle = {"CPU": cpus, **gpu}
    group = placement_group([bundle] * shards, strategy="STRICT_PACK")
    if not await asyncio.to_thread(group.wait, PLACEMENT_TIMEOUT_S):
        remove_placement_group(group)
        free = {name: ray.available_resources().get(name, 0) for name in bundle}
        raise TimeoutError(f"{shards} shard(s) on one node need {bundle} each, and the whole cluster has {free} free")
    return group
