"""Watches Ray and Serve for `shardserve serve`. What stays broken ends the command, with the cause."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from typing import NoReturn
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import ray

from deployments.cluster.ray_compat import actor_names
from deployments.launch.pings import CHECK_S, Pings

logger = logging.getLogger(__name__)

TROUBLED_CHECKS = 90  # longer than it takes to kill and replace an actor that never starts
STORE_CHECKS = 25  # after 60 s without its control store, Ray ends this process itself


@contextmanager
def supervised(application: str, url: str, owns_serve: bool) -> Iterator[threading.Event]:
    """Gives an event to set once the server has started. Unless it `owns_serve`, it kills only its own replicas."""
    supervisor = _Supervisor(application, url, owns_serve)
    threads = [threading.Thread(target=each, daemon=True) for each in (supervisor.watch, supervisor.keep_time)]
    for thread in threads:
        thread.start()
    try:
        yield supervisor.has_started
    finally:
        supervisor.stopped.set()
        for thread in threads:
            thread.join(2 * CHECK_S)  # they must not call Ray while it shuts down


class _Supervisor:
    def __init__(self, application: str, url: str, owns_serve: bool) -> None:
        self.has_started = threading.Event()
        self.stopped = threading.Event()
        self._application = application
        self._url = url
        self._owns_serve = owns_serve
        self._pings = Pings()
        self._proxy_answers: bool | None = None  # None until it first does
        self._trouble = ""
        self._troubled_checks = self._checks_without_store = 0

    def watch(self) -> None:
        while not self.stopped.wait(CHECK_S):
            try:
                self._check()
            except Exception as error:
                self._trouble = f"Ray fails with {error!r}"

    def keep_time(self) -> None:
        """On a thread of its own, because a call to a broken Ray may never return."""
        while not self.stopped.wait(CHECK_S):
            self._troubled_checks += 1
            self._checks_without_store += 1
            if self._checks_without_store > STORE_CHECKS:
                _exit(f"Ray's control store has not answered for {STORE_CHECKS * CHECK_S} s")
            if self._troubled_checks > TROUBLED_CHECKS:
                _exit(f"the server has not recovered in {TROUBLED_CHECKS * CHECK_S} s: {self._trouble}")

    def _check(self) -> None:
        """Notes beforehand what it means if a step fails or never ends."""
        self._trouble = "Ray does not answer"
        own_node = ray.get_runtime_context().get_node_id()
        if not any(node["Alive"] for node in ray.nodes() if node["NodeID"] == own_node):
            _exit("Ray's node on this machine has died")
        self._checks_without_store = 0
        names = actor_names(self._application, with_controller_and_proxies=self._owns_serve)
        self._pings.check(names, is_starting=not self.has_started.is_set())
        self._trouble = f"the proxy at {self._url} does not answer"
        if self._check_proxy():
            self._trouble = "Serve's controller does not answer"
            if not self._pings.is_controller_silent:
                self._troubled_checks = 0

    def _check_proxy(self) -> bool:
        try:
            build_opener(ProxyHandler({})).open(f"{self._url}/-/healthz", timeout=CHECK_S).close()
        except HTTPError as error:  # it has no ingress yet
            error.close()
        except (OSError, HTTPException) as error:
            if self._proxy_answers:
                logger.error("The proxy at %s does not answer (%s). Serve will start another.", self._url, error)
                self._proxy_answers = False
            return False
        if self._proxy_answers is False:
            logger.info("The proxy answers again.")
        self._proxy_answers = True
        return True


def _exit(cause: str) -> NoReturn:
    """An orderly stop would need Ray. The helpers that clean up after SIGKILL do so now."""
    logger.error("error: %s", cause)
    os._exit(1)
