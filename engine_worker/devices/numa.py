"""Keeps a CPU shard on one NUMA node. Linux gives a page to the node that first writes it, so its memory follows."""

import fcntl
import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

logger = logging.getLogger(__name__)

NODES = Path("/sys/devices/system/node")
CLAIMS_PER_NODE = 2**16  # bytes of the claims file


def usable_nodes(folder: Path = NODES) -> dict[int, set[int]]:
    """Each node's cores, of those that this process may use."""
    cores = {int(node.name[4:]): _cores_of(node) & os.sched_getaffinity(0) for node in folder.glob("node[0-9]*")}
    return {number: cores[number] for number in sorted(cores) if cores[number]}


def _cores_of(node: Path) -> set[int]:
    return {int(core.name[3:]) for core in node.glob("cpu[0-9]*")}


def claim_node(nodes: Mapping[int, set[int]], threads: int, claims: IO[bytes]) -> int | None:
    """The emptiest node that has room for these threads.

    A host's shards lock one byte of the same file for each thread, so a claim ends when its process does.
    """
    for first in range(max(map(len, nodes.values()))):
        for number, cores in nodes.items():
            with suppress(BlockingIOError):
                if first + threads <= len(cores):
                    fcntl.lockf(claims, fcntl.LOCK_EX | fcntl.LOCK_NB, threads, number * CLAIMS_PER_NODE + first)
                    return number
    return None


def settle(nodes: Mapping[int, set[int]], threads: int, claims: IO[bytes]) -> None:
    """Moves this process to one of several nodes, if one has room. Call it before the weights are loaded."""
    if (number := claim_node(nodes, threads, claims)) is None:
        advice = f"use a multiple of {len(nodes)} shards or replicas on this host, which is faster"
        logger.warning("No NUMA node has room for %d threads, so they span all %d; %s", threads, len(nodes), advice)
        return
    for thread in psutil.Process().threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, nodes[number])
    logger.info("Running %d threads on NUMA node %d", threads, number)
