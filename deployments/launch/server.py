"""`shardserve serve`: deploys the application, and takes it down again on a signal."""

import asyncio
import json
import logging
import os
import shlex
import signal
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NoReturn
from urllib.request import ProxyHandler, build_opener

from deployments.launch.errors import StartupError, root_cause
from deployments.launch.failed_starts import FailedStarts
from deployments.launch.private_ray import prepare_driver, private_cluster, running_cluster
from deployments.launch.reaper import if_killed
from deployments.settings.api import KEY_VARIABLE
from deployments.settings.serve import ServeSettings
from engine_worker.checkpoints.source import find_checkpoint

logger = logging.getLogger(__name__)

APP_NAME = "shardserve"
PROXY_TIMEOUT_S = 30
STOP_MARGIN_S = 10
STATUS_PERIOD_S = 3
CALM_STATUS_PERIOD_S = 12  # asking costs this process and the controller CPU that the shards could use
# A route and a body to try, for each kind of model.
SAMPLES: dict[str, tuple[str, dict[str, object]]] = {
    "generation": ("chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}),
    "embedding": ("embeddings", {"input": "Hello!"}),
    "reranking": ("rerank", {"query": "A river", "documents": ["The Nile", "The Alps"]}),
}


def serve_until_signalled(settings: ServeSettings, host: str, port: int) -> None:
    """Never returns. A failure raises `StartupError`, and SIGINT, SIGTERM and SIGHUP raise `KeyboardInterrupt`."""
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    settings = settings.with_keys()
    address = running_cluster()
    prepare_driver()
    if address is None:
        _check_port_is_free(host, port)
        settings = _restrict_visible_gpus(settings)
    with _joined_cluster(address, settings.grace_period_s) if address else private_cluster() as dashboard:
        from ray import serve

        from deployments.launch.supervisor import supervised

        _interrupt_on_signals()  # only now, because connecting to Ray sets a handler of its own
        owns_serve = not serve.status().proxies
        with supervised(APP_NAME, url, owns_serve) as has_started, _deployed(settings, host, port):
            _wait_for_proxy(url)
            has_started.set()
            print(_greeting(settings, url, dashboard), flush=True)
            _keep_deployed(settings)


def _restrict_visible_gpus(settings: ServeSettings) -> ServeSettings:
    """For cuda:N, lets the new Ray see only one GPU for each shard, from N up. Returns settings with plain cuda."""
    if ":" not in settings.device:
        return settings
    first = int(settings.device[5:])
    shards = sum(each.shards * each.replica_range[1] for each in settings.each_model())
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible is not None else [str(number) for number in range(first + shards)]
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(names[first : first + shards])
    others = [own | {"device": "cuda"} if own["device"] == settings.device else own for own in settings.other_models]
    return settings.model_copy(update={"device": "cuda", "other_models": others})


def _interrupt_on_signals() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it, and that must hold
        signal.signal(signal.SIGHUP, signal.default_int_handler)


@contextmanager
def _deployed(settings: ServeSettings, host: str, port: int) -> Iterator[None]:
    from ray import serve
    from ray.exceptions import RayError

    try:
        serve.start(http_options={"host": host, "port": port})
    except (RayError, TimeoutError) as error:
        raise StartupError(f"Serve did not start: {root_cause(error)}") from error
    has_started = False
    try:
        _deploy(settings)
        has_started = True
        yield
    finally:
        asyncio.run(_take_down(settings.grace_period_s, has_started))


def _deploy(settings: ServeSettings, given_up: Sequence[str] = ()) -> None:
    from ray import serve
    from ray.exceptions import RayError

    from deployments.launch.application import application

    try:
        # One attempt, since a user is waiting for the error. Once a group has run, Serve retries without limit.
        serve.run(application(settings, start_attempts=1, given_up=given_up), name=APP_NAME)
    except (RuntimeError, RayError, TimeoutError) as error:
        deployments = status.deployments.values() if (status := serve.status().applications.get(APP_NAME)) else []
        raise StartupError(root_cause(error, *(each.message for each in deployments))) from error


def _keep_deployed(settings: ServeSettings) -> NoReturn:
    from ray import serve

    from deployments.cluster.ray_compat import replica_names
    from deployments.launch.application import group_name

    # A request starts these, and so must not be able to end the command, as by asking for a model that has no room.
    models = enumerate(settings.each_model(), start=1)
    wake_faults = {group_name(number): "" for number, own in models if not own.replica_range[0]}
    failed_starts = FailedStarts()
    given_up: list[str] = []
    is_calm = True
    while True:
        time.sleep(CALM_STATUS_PERIOD_S if is_calm else STATUS_PERIOD_S)
        if (status := serve.status().applications.get(APP_NAME)) is None:
            raise StartupError(f"the application {APP_NAME} has been deleted from the cluster")
        is_calm = status.status == "RUNNING"
        for name, each in status.deployments.items():
            is_running = any(state == "RUNNING" and count for state, count in each.replica_states.items())
            if name in wake_faults:
                fault = root_cause(each.message) if "failed to start" in each.message else ""
                if fault and fault != wake_faults[name]:
                    logger.error("%s fails to start: %s", name, fault)
                wake_faults[name] = fault
            elif failed_starts.is_hopeless(name, set(replica_names(APP_NAME, name)), is_running, each.message):
                raise StartupError(f"{name} was lost, and fails to start again: {root_cause(each.message)}")
        # A new controller has seen no replica start, and so gives up at the first that fails.
        if failed := {name: it.message for name, it in status.deployments.items() if it.status == "DEPLOY_FAILED"}:
            logger.error("Serve has given up, so the application is deployed again: %s", root_cause(*failed.values()))
            given_up += failed
            _deploy(settings, given_up)


async def _take_down(grace_s: float, has_started: bool) -> None:
    from ray import serve
    from ray.serve.exceptions import RayServeException

    from deployments.cluster.ray_compat import begin_deleting

    try:
        if has_started:
            logger.info("Stopping. Running requests have %g s to finish.", grace_s)
            with suppress(RayServeException, TimeoutError):  # an ingress that is lost has nothing to drain
                async with asyncio.timeout(grace_s + STOP_MARGIN_S):
                    await serve.get_app_handle(APP_NAME).broadcast("drain").results_async(return_exceptions=True)
    finally:
        with suppress(RayServeException):  # Serve has been shut down
            begin_deleting(APP_NAME)
    # Serve gives a group that is still starting the grace period too, and a stalled client far longer.
    deadline = time.monotonic() + grace_s + STOP_MARGIN_S
    while APP_NAME in serve.status().applications and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
    # The handle's poller outlives this event loop, and would report that as an error.
    logging.getLogger("ray.serve").setLevel(logging.CRITICAL)


@contextmanager
def _joined_cluster(address: str, grace_s: float) -> Iterator[str | None]:
    import ray
    from ray import serve

    logger.info("Joining the Ray cluster at %s", address)
    with ray.init(address=address) as context:
        if APP_NAME in (status := serve.status()).applications:
            advice = "if its command has just been killed, try again once its requests have had their grace period"
            raise StartupError(f"this cluster already has an application named {APP_NAME}; {advice}")
        owns_serve = not status.proxies
        with if_killed([sys.executable, "-P", "-m", __name__, json.dumps([address, grace_s, owns_serve])]):
            try:
                yield context.dashboard_url
            finally:
                _leave_serve(owns_serve)


def _leave_serve(owns_serve: bool) -> None:
    from ray import serve

    if owns_serve and not serve.status().applications:
        serve.shutdown()


def _clear_up_after_sigkill(address: str, grace_s: float, owns_serve: bool) -> None:
    """Deletes the application, which would otherwise outlive the process that deployed it."""
    import ray
    from ray import serve

    with ray.init(address=address, log_to_driver=False):
        if APP_NAME in serve.status().applications:
            asyncio.run(_take_down(grace_s, has_started=True))
        _leave_serve(owns_serve)


def _check_port_is_free(host: str, port: int) -> None:
    """HAProxy would silently share a port that is in use."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise StartupError(f"cannot listen on {host} port {port}: {error.strerror}") from error


def _wait_for_proxy(url: str) -> None:
    """Serve reports the application as running a moment before its proxy routes to it."""
    direct = build_opener(ProxyHandler({}))
    deadline = time.monotonic() + PROXY_TIMEOUT_S
    while True:
        try:
            direct.open(f"{url}/health", timeout=PROXY_TIMEOUT_S).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                raise StartupError(f"the application started, but {url} does not reach it: {error}") from error
            time.sleep(0.1)


def _greeting(settings: ServeSettings, url: str, dashboard: str | None) -> str:
    names = [str(each.served_model_name) for each in settings.each_model()]
    key = f' -H "Authorization: Bearer ${KEY_VARIABLE}"' if settings.api_key else ""
    pooling = find_checkpoint(settings).model.pooling
    route, fields = SAMPLES[pooling.kind if pooling else "generation"]
    sample = {"model": names[0], **fields}
    lines = [
        f"\nServing {', '.join(names)} at {url}/v1\n",
        f"  curl {url}/v1/{route} -H 'Content-Type: application/json'{key} \\",
        f"    -d {shlex.quote(json.dumps(sample))}\n",
        f"Console: {url}/",
    ]
    if dashboard:
        lines.append(f"Ray dashboard: http://{dashboard} (`ray get-auth-token` prints its token)")
    return "\n".join([*lines, "Press Ctrl-C to stop."])


if __name__ == "__main__":
    _clear_up_after_sigkill(*json.loads(sys.argv[1]))
