"""The Ray Serve application: `serve run deployments.app:build model=MODEL key=value...`."""

from typing import Any

from pydantic import ValidationError
from ray import serve

from deployments.cluster.group import EngineGroup
from deployments.ingress.ingress import Ingress
from deployments.settings import ServeSettings
from engine_worker.errors import describe

# The engine has its own queue. Serve's default, 5, would keep requests out of its batches.
MAX_ONGOING_REQUESTS = 4096


def build(args: dict[str, Any]) -> serve.Application:
    """Runs before Ray is connected, and refuses whatever can be seen to be wrong from here."""
    try:
        settings = ServeSettings.model_validate(args).pinned()
    except ValidationError as error:
        raise ValueError(describe(error)) from None

    # Neither reserves a CPU, so the shards can have them all.
    options: dict[str, Any] = {
        "ray_actor_options": {"num_cpus": 0},
        "max_ongoing_requests": MAX_ONGOING_REQUESTS,
        "max_constructor_retry_count": 1,
        "graceful_shutdown_wait_loop_s": 0.2,
        "logging_config": {"enable_access_log": False},
    }
    engines = serve.deployment(EngineGroup, **options).bind(settings)
    return serve.deployment(serve.ingress()(Ingress), **options).bind(settings, engines)
