"""The Ray Serve application: `serve run deployments.app:build model=MODEL key=value...`."""

from typing import Any

from pydantic import ValidationError
from ray import serve

from deployments.ingress.service_errors import ServiceError
from deployments.launch.application import application, service
from deployments.settings.llm_configs import own_settings
from deployments.settings.serve import KEYS, ServeSettings
from engine_worker.errors import describe

__all__ = ["ServiceError", "build", "build_service"]

# Serve gives up a deploy after this many failures, or three for each replica. A lost node must not be enough.
START_ATTEMPTS = 20


def build(args: dict[str, Any]) -> serve.Application:
    """Runs before Ray is connected, so it makes only the checks that need no cluster."""
    args = own_settings(args)
    for name in KEYS:
        if args.get(name) is not None:
            raise ValueError(f"{name}: Ray's dashboard shows these arguments, so set SHARDSERVE_{name.upper()} instead")
    return application(_settings(args).with_keys(), START_ATTEMPTS)


def build_service(args: dict[str, Any]) -> serve.Application:
    """An application without HTTP routes, to bind into another deployment. Its handle has the methods of `Service`."""
    args = own_settings(args)
    for name in KEYS:
        if args.get(name) is not None:
            raise ValueError(f"{name}: a service has no routes to guard, so check keys in the deployment that calls it")
    return service(_settings(args), START_ATTEMPTS)


def _settings(args: dict[str, Any]) -> ServeSettings:
    try:
        return ServeSettings.model_validate(args).pinned()
    except ValidationError as error:
        raise ValueError(describe(error)) from None
