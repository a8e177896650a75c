"""Decides which node each shard of a group goes on, and with how many CPUs. Pure arithmetic, with no Ray."""

import math
from collections.abc import Iterable, Mapping

Resources = Mapping[str, float]

MANY_CPUS = 8  # one of these is less to lose than the time that Ray and the ingress would take


def bundles_that_fit(bundle: Resources, resources: Resources) -> int:
    return min(math.floor(round(resources.get(name, 0) / amount, 6)) for name, amount in bundle.items())


def assign_nodes(free: Mapping[str, int], stages: int, ranks: int) -> list[str] | None:
    """Returns each shard's node, given how many bundles are free on each node. A shard takes one.

    Ranks communicate twice per layer and stages once per step, so as many stages as possible stay on one node. The
    node with the most free bundles fills first, which keeps a group together and sends the next replica elsewhere.
    """
    if sum(free.values()) < stages * ranks:
        return None
    whole = [node for node in sorted(free, key=lambda node: -free[node]) for _ in range(free[node] // ranks * ranks)]
    rest = [node for node in sorted(free, key=lambda node: -(free[node] % ranks)) for _ in range(free[node] % ranks)]
    return [*whole, *rest][: stages * ranks]


def rounded_cpus(cpus: float) -> float:
    """Ray takes a whole number of CPUs, or a fraction of one."""
    return math.floor(cpus) if cpus >= 1 else max(math.floor(round(cpus * 100, 6)) / 100, 0.01)


def cpus_to_compute(nodes: Iterable[Resources], stages: int, ranks: int, spared: float = 0) -> float:
    """Returns the most CPUs that every shard can have. Shares are equal, since a step waits for its slowest shard.

    A stage's ranks stay on one node, unless only spreading them out gives each a whole CPU. `spared` CPUs are left
    for other deployments, whose replicas Serve spreads over the nodes.
    """
    cpus = [node["CPU"] for node in nodes if node.get("CPU")]
    cpus = [max(0, each - min(spared, math.ceil(spared / len(cpus)))) for each in cpus]
    if not any(cpus):
        return 1  # ask for one CPU, so that an autoscaler adds a node
    together = rounded_cpus(_largest_share(cpus, stages) / ranks)
    apart = _largest_share(cpus, stages * ranks)
    return rounded_cpus(apart) if together < 1 <= apart else together


def default_threads(cpus: float) -> int:
    """A shard with many CPUs leaves one free, since all its threads wait whenever one of them is interrupted."""
    return max(1, int(cpus) - (cpus >= MANY_CPUS))


def cpus_to_drive_a_gpu(nodes: Iterable[Resources]) -> float:
    """Returns one CPU, or less if a node has fewer CPUs than GPUs and would leave some GPUs unused."""
    return rounded_cpus(min([1, *(node["CPU"] / node["GPU"] for node in nodes if node.get("GPU") and node.get("CPU"))]))


def _largest_share(cpus: list[float], count: int) -> float:
    """Returns the largest CPU share that fits `count` times, with no share spanning two nodes."""
    return sorted((total / parts for total in cpus for parts in range(1, count + 1)), reverse=True)[count - 1]
