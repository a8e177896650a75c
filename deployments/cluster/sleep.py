"""Tells a model that has scaled to zero from one whose engines have failed. Asking does not wake it."""

import asyncio
import time
from contextlib import suppress
from typing import Any, Literal

from ray.exceptions import RayError

from deployments.cluster.ray_compat import own_deployments

SleepState = Literal["asleep", "waking"] | None

FRESH_S = 1  # how long one answer of Serve's controller serves every caller
ANSWER_TIMEOUT_S = 2


def sleep_state(deployment: dict[str, Any]) -> SleepState:
    """Takes Serve's details and not our settings, because a config file may override `replicas`."""
    scaling = deployment["deployment_config"].get("autoscaling_config")
    if not scaling or scaling["min_replicas"] or any(each["state"] == "RUNNING" for each in deployment["replicas"]):
        return None
    if not deployment["target_num_replicas"]:
        return "asleep"
    return None if deployment["status"] in ("UNHEALTHY", "DEPLOY_FAILED") else "waking"


class SleepWatch:
    def __init__(self, deployment: str) -> None:
        self._deployment = deployment
        self._state: SleepState = None
        self._asking: asyncio.Task[None] | None = None
        self._answered_at = 0.0

    async def state(self) -> SleepState:
        """The last known, if the controller is slow. It is None for a model that is awake or has failed."""
        if self._asking is None or (self._asking.done() and time.monotonic() > self._answered_at + FRESH_S):
            self._asking = asyncio.create_task(self._ask())
        await asyncio.shield(self._asking)
        return self._state

    async def _ask(self) -> None:
        try:
            with suppress(TimeoutError):  # a controller that is only slow must not fail the requests that wait
                async with asyncio.timeout(ANSWER_TIMEOUT_S):
                    self._state = sleep_state((await own_deployments())[self._deployment])
        except (RayError, ValueError, KeyError):  # the controller or the deployment is gone, so nothing can wake
            self._state = None
        self._answered_at = time.monotonic()
