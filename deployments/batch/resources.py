"""What the actors of the Ray Data stage ask Ray for."""

from typing import Any

import ray

from deployments.cluster.placement import choose_device
from deployments.cluster.plan import bundles_that_fit, cpus_to_compute, cpus_to_drive_a_gpu, rounded_cpus
from deployments.settings.serve import ServeSettings


def actor_resources(settings: ServeSettings) -> tuple[ServeSettings, dict[str, Any]]:
    """Returns the settings with their device and CPUs filled in, and each actor's options."""
    device = choose_device(settings)
    nodes = [node for node in ray.nodes() if node["Alive"]]
    totals = sorted((dict(node["Resources"]) for node in nodes), key=lambda total: -total.get("CPU", 0))
    # Ray Data's other tasks need a CPU, and would wait for ever if the actors held them all.
    totals[0]["CPU"] = max(0, totals[0].get("CPU", 0) - 1)
    if device == "cpu":
        stages = settings.most_groups * settings.pipeline_parallel_stages
        share, gpus = cpus_to_compute(totals, stages, settings.tensor_parallel_shards), {}
    else:
        share, gpus = cpus_to_drive_a_gpu(totals), {"GPU": 1}
    bundle = {"CPU": rounded_cpus(settings.cpus_per_shard or share), **gpus}
    needed = max(1, settings.replica_range[0]) * settings.shards
    can_grow = any("ray.io/node-group" in node["Labels"] for node in nodes)
    if not can_grow and (fitting := sum(bundles_that_fit(bundle, total) for total in totals)) < needed:
        each = " and ".join(f"{amount:g} {name}" for name, amount in bundle.items())
        raise ValueError(
            f"{needed} shard(s) need {each} each, and {fitting} fit beside the CPU that Ray Data needs; "
            "add nodes, or lower replicas, the shard counts or cpus_per_shard"
        )
    settings = settings.model_copy(update={"device": device, "cpus_per_shard": bundle["CPU"]})
    if settings.shards > 1:  # each is an actor of its own, which the replica places
        return settings, {"num_cpus": 0}
    kind = {"accelerator_type": settings.accelerator_type} if gpus and settings.accelerator_type else {}
    return settings, {"num_cpus": bundle["CPU"], "num_gpus": bundle.get("GPU", 0), **kind}
