"""Decides which node each shard of a group goes on, and with how many CPUs. It only counts, and knows no Ray."""

import math
from collections.abc import Iterable, Mapping

Resources = Mapping[str, float]


def room_for(bundle: Resources, resources: Resources) -> int:
    return min(math.floor(round(resources.get(name, 0) / amount, 6)) for name, amount in bundle.items())


def assign_nodes(room: Mapping[str, int], stages: int, ranks: int) -> list[str] | None:
    """Each shard's node, given how many shards each node has room for.

    Ranks meet twice in every layer and stages once in a step, so as many stages as possible stay whole. The roomiest
    node goes first, which keeps a group together and sends the next replica elsewhere.
    """
    if sum(room.values()) < stages * ranks:
        return None
    whole = [node for node in sorted(room, key=lambda node: -room[node]) for _ in range(room[node] // ranks * ranks)]
    rest = [node for node in sorted(room, key=lambda node: -(room[node] % ranks)) for _ in range(room[node] % ranks)]
    return [*whole, *rest][: stages * ranks]


def rounded_cpus(cpus: float) -> float:
    """Ray takes a whole number of CPUs, or a fraction of one."""
    return math.floor(cpus) if cpus >= 1 else max(math.floor(round(cpus * 100, 6)) / 100, 0.01)


def cpus_to_compute(nodes: Iterable[Resources], stages: int, ranks: int) -> float:
    """The largest equal share with which all these stages fit. A step is as slow as its slowest shard.

    A stage's ranks stay on one node, unless they can have a whole CPU each only apart.
    """
    cpus = [node.get("CPU", 0) for node in nodes]
    if not any(cpus):
        return 1  # for an autoscaler to find
    together, apart = rounded_cpus(_largest_share(cpus, stages) / ranks), _largest_share(cpus, stages * ranks)
    return rounded_cpus(apart) if together < 1 <= apart else together


def cpus_to_drive_a_gpu(nodes: Iterable[Resources]) -> float:
    """One, or less where that would leave GPUs unused."""
    return rounded_cpus(min([1, *(node["CPU"] / node["GPU"] for node in nodes if node.get("GPU") and node.get("CPU"))]))


def _largest_share(cpus: list[float], count: int) -> float:
    """Of which `count` fit, each within one node."""
    return sorted((total / parts for total in cpus for parts in range(1, count + 1)), reverse=True)[count - 1]
