"""The Serve deployments of an application."""

from collections.abc import Sequence
from typing import Any

from ray import serve

from deployments.cluster.neighbours import GROUP_DEPLOYMENT
from deployments.cluster.ray_compat import HEAD_NODE, with_version
from deployments.cluster.replica import EngineGroup
from deployments.ingress.ingress import Ingress
from deployments.ingress.service import Service
from deployments.launch.versions import group_version
from deployments.observability.otlp.environment import otlp_variables
from deployments.settings.serve import ServeSettings

# The ingress bounds the queue. Serve's default, 5, would limit the batch size and make health checks wait.
MAX_ONGOING_REQUESTS = 100_000
# An ingress that is being replaced keeps its streams, which move to new groups if they outlast the old ones.
INGRESS_DRAIN_S = 3600
WAKE_ATTEMPTS = 3  # after so many failed starts, Serve tries no more until the model has scaled to zero again

_SHARED_OPTIONS: dict[str, Any] = {
    # No CPU, so the shards can have them all. On the head node, so that the loss of a worker node takes only shards.
    "ray_actor_options": {"num_cpus": 0, "resources": {HEAD_NODE: 0.001}},
    "max_ongoing_requests": MAX_ONGOING_REQUESTS,
    "graceful_shutdown_wait_loop_s": 0.2,
    "health_check_period_s": 1,  # Serve learns that a replica has exited only from a health check
    "logging_config": {"enable_access_log": False},
}


def application(settings: ServeSettings, start_attempts: int, given_up: Sequence[str] = ()) -> serve.Application:
    """`settings` must be pinned. `given_up` names a deployment once for each time that Serve has given up on it."""
    return _bind(serve.ingress()(Ingress), settings, start_attempts, given_up, has_neighbours=False)


def service(settings: ServeSettings, start_attempts: int) -> serve.Application:
    """The same without HTTP, to be bound into a user's application."""
    return _bind(Service, settings, start_attempts, (), has_neighbours=True)


def group_name(number: int) -> str:
    """The deployment of the model with this number, from 1."""
    return GROUP_DEPLOYMENT if number == 1 else f"{GROUP_DEPLOYMENT}{number}"


def _bind(
    ingress_class: Any, settings: ServeSettings, start_attempts: int, given_up: Sequence[str], has_neighbours: bool
) -> serve.Application:
    options: dict[str, Any] = _SHARED_OPTIONS | {"max_constructor_retry_count": start_attempts}
    groups = [
        _groups(own, number, options, given_up).bind(own, has_neighbours)
        for number, own in enumerate(settings.each_model(), start=1)
    ]
    ingress = serve.deployment(
        ingress_class,
        num_replicas=settings.ingress_replicas,
        max_surge_percent=100,  # in an update, the old ingress serves until the new one is ready
        graceful_shutdown_timeout_s=INGRESS_DRAIN_S,
        **options,
    )
    return ingress.bind(settings, *groups, otlp=otlp_variables(settings))


def _groups(settings: ServeSettings, number: int, options: dict[str, Any], given_up: Sequence[str]) -> serve.Deployment:
    name = group_name(number)
    fewest, most = settings.replica_range
    target = min(settings.target_ongoing_requests, settings.sequences)
    scaling: dict[str, Any] = {"min_replicas": fewest, "max_replicas": most, "target_ongoing_requests": target}
    if not fewest:
        scaling["policy"] = {"policy_function": "deployments.cluster.sleep_policy:scale_to_zero"}
        options = options | {"max_constructor_retry_count": max(options["max_constructor_retry_count"], WAKE_ATTEMPTS)}
    scaling |= settings.autoscaling_config
    size: dict[str, Any] = {"num_replicas": most} if fewest == most else {"autoscaling_config": scaling}
    groups = serve.deployment(
        EngineGroup,
        name=name,
        request_router_config={"request_router_class": "deployments.cluster.router:EngineRouter"},
        graceful_shutdown_timeout_s=settings.grace_period_s,
        health_check_timeout_s=10,
        **options | size,
    )
    # Serve tries again only for a new version.
    return with_version(groups, f"{group_version(settings)}.{given_up.count(name)}")
