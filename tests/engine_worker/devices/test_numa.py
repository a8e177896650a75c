"""This machine may have one NUMA node, so these describe others."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from engine_worker.devices import numa

CORES = sorted(os.sched_getaffinity(0))
SHARD = """
import json, os, pathlib, sys, threading
from engine_worker.devices import numa
nodes, threads = {int(n): set(cores) for n, cores in json.loads(sys.argv[1]).items()}, int(sys.argv[2])
earlier = threading.Thread(target=sys.stdin.read)
earlier.start()
claims = open(sys.argv[3], "ab")
print(json.dumps(%s), flush=True)
"""


@pytest.fixture
def start(tmp_path):
    """Starts a process that holds its claim until it is ended, and gives it with its answer."""
    with ExitStack() as stack:

        def start(expression, nodes, threads):
            command = [sys.executable, "-c", SHARD % expression, json.dumps(nodes), str(threads), tmp_path / "claims"]
            process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            return process, json.loads(process.stdout.readline())

        yield start


def test_nodes_have_only_the_cores_that_the_process_may_use(tmp_path):
    for name in (f"node2/cpu{CORES[0]}", "node2/cpu9000", "node2/cpulist", "node0/cpu9001", "node1/memory3", "power"):
        (tmp_path / name).mkdir(parents=True)
    assert numa.usable_nodes(tmp_path) == {2: {CORES[0]}}
    assert numa.usable_nodes(tmp_path / "absent") == {}


def test_shards_spread_over_the_nodes_and_a_replacement_takes_the_room_of_a_lost_one(start):
    def claim(threads):
        return start("numa.claim_node(nodes, threads, claims)", {0: [*range(8)], 1: [*range(8, 16)]}, threads)

    shards = [claim(threads) for threads in (9, 4, 4, 4, 3, 2)]
    assert [node for _, node in shards] == [None, 0, 1, 0, 1, None]
    shards[2][0].kill()
    shards[2][0].wait()
    assert claim(4)[1] == 1


@pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")
def test_every_thread_moves_unless_no_node_has_room(start):
    settled = "bool(kept := numa.settle(nodes, threads, pathlib.Path(sys.argv[3])))"
    affinities = f"[{settled}, *(sorted(os.sched_getaffinity(thread)) for thread in (0, earlier.native_id))][1:]"
    cores = [start(affinities, {0: CORES[:1], 1: CORES[1:2]}, 1)[1] for _ in range(3)]
    assert cores == [[CORES[:1]] * 2, [CORES[1:2]] * 2, [CORES] * 2]


def test_without_a_claims_file_it_stays_where_it_is(tmp_path, caplog):
    assert numa.settle({0: {CORES[0]}, 1: {9000}}, 1, tmp_path / "absent" / "claims") is None
    assert sorted(os.sched_getaffinity(0)) == CORES and "span 2 NUMA nodes: [Errno 2]" in caplog.text
