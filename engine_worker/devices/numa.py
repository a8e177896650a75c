"""Keeps a CPU shard on one NUMA node. Linux gives a page to the node that first writes it, so its memory follows."""

import fcntl
import logging
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

logger = logging.getLogger(__name__)

NODES = Path("/sys/devices/system/node")
CLAIMS_PER_NODE = 2**16  # bytes of the claims file
TRIES, PAUSE_S = 10, 0.1  # a shard that is being replaced may still be dying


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


def settle(nodes: Mapping[int, set[int]], threads: int, claims_file: Path) -> IO[bytes] | None:
    """Moves this process to one of several nodes, if one has room. The claim lasts while the result is kept."""
    try:
        claims = claims_file.open("ab")
        for _ in range(TRIES):
            if (number := claim_node(nodes, threads, claims)) is not None:
                _move_to(nodes[number])
                logger.info("Running %d threads on NUMA node %d", threads, number)
                return claims
            time.sleep(PAUSE_S)
        claims.close()
        reason = f"none has room for them; a multiple of {len(nodes)} shards or replicas on this host would be faster"
    except OSError as error:
        reason = str(error)
    logger.warning("This shard's %d threads span %d NUMA nodes: %s", threads, len(nodes), reason)
    return None


def _move_to(cores: set[int]) -> None:
    for thread in psutil.Process().threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)
