"""Finds a server's processes by their roles, among its own descendants, and tells whether it has recovered."""

import secrets
from contextlib import suppress
from functools import partial

import psutil
import requests

from tests.support.servers import START_TIMEOUT_S, is_running, wait_until

# How the command line of each begins, or for HAProxy and Ray's own, the name of its program.
TITLES = {
    "shard": "ray::Shard",
    "group": "ray::ServeReplica:shardserve:EngineGroup",
    "ingress": "ray::ServeReplica:shardserve:Ingress",
    "haproxy": "haproxy",
    "manager": "ray::HAProxyManager",
    "controller": "ray::ServeController",
    "raylet": "raylet",
    "gcs": "gcs_server",
}
BODY = {"prompt": [1, 2, 3], "max_tokens": 20, "temperature": 1, "seed": 3, "ignore_eos": True, "logprobs": 0}


def find(server, role):
    """The oldest come first, so a shard comes before its spare. A `helper` is any child of an ingress."""
    if role == "helper":
        return [child for ingress in find(server, "ingress") for child in ingress.children() if is_running(child)]
    found = []
    for process in server.descendants():
        with suppress(psutil.Error, IndexError):
            if process.cmdline()[0].startswith(TITLES[role]) or process.name() == TITLES[role]:
                found.append(process)
    return sorted(filter(is_running, found), key=psutil.Process.create_time)


def strike(server, **signals):
    """Sends a signal to one process of each role, or to every helper. Gives (role, process) pairs."""
    found = {role: wait_until(partial(find, server, role), START_TIMEOUT_S) for role in signals}
    struck = [(role, process) for role in found for process in found[role][: None if role == "helper" else 1]]
    for role, process in struck:
        process.send_signal(signals[role])
    return struck


def answer(server):
    """The choices of a seeded request, or None. Its schema has a new title each time, so no cache holds it."""
    schema = {"title": secrets.token_hex(8), "type": "array", "items": {"type": "boolean"}, "minItems": 20}
    body = BODY | {"response_format": {"type": "json_schema", "json_schema": {"name": "flags", "schema": schema}}}
    with suppress(requests.RequestException):
        if (reply := server.post("/v1/completions", body, timeout=10)).ok:
            return reply.json()["choices"]
    return None


def error_line(server):
    return next((line for line in server.output.splitlines() if line.startswith("error: ")), None)


def wait_for_recovery(server, struck, timeout_s=240):
    """Gives the answer once all that were struck are replaced, or None if the server has exited."""

    def is_replaced(role, process):
        # A helper may be replaced only when it is next needed.
        return role == "helper" or (not is_running(process) and find(server, role))

    def outcome():
        if server.process.poll() is not None:
            return [None]
        with suppress(psutil.NoSuchProcess):
            return all(is_replaced(*each) for each in struck) and (choices := answer(server)) and [choices]

    try:
        return wait_until(outcome, timeout_s)[0]
    except AssertionError as error:
        error.add_note(f"Not replaced: {[each for each in struck if not is_replaced(*each)]}\n{server.output[-4000:]}")
        raise
