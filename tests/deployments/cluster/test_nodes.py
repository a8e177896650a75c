"""Groups across the nodes of one cluster: a head without CPUs, and two workers with one each."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from benchmarks import chaos
from tests.support import engines, tiny
from tests.support.clusters import several_nodes
from tests.support.servers import START_TIMEOUT_S, is_running, wait_until

pytestmark = pytest.mark.ray

PROMPT = tiny.random_tokens(150)
SAMPLED = {"temperature": 1.0, "seed": 7, "max_tokens": 20}

# Starts groups without Serve, which takes seconds less.
PRELUDE = """
import asyncio, json, os
from deployments.cluster.group import ShardGroup
from deployments.settings.serve import ServeSettings

async def start(**settings):
    group = ShardGroup()
    await group.start(ServeSettings(device="cpu", **settings))
    return group
"""


@pytest.fixture(scope="module")
def nodes():
    with several_nodes() as nodes:
        nodes.head, *nodes.workers = (nodes.add(num_cpus=cpus) for cpus in (0, 1, 1))
        yield nodes


@contextmanager
def signalled(nodes, code):
    """Runs the code, and enters when it calls `signal_test`. Gives a future of what it prints."""
    flag = nodes.homes[nodes.head] / "signal"
    flag.unlink(missing_ok=True)
    with ThreadPoolExecutor(1) as pool:
        printed = pool.submit(nodes.run, f"{PRELUDE}signal_test = lambda: open({str(flag)!r}, 'w'){code}")
        wait_until(lambda: flag.exists() or printed.done(), 120)
        yield printed


def on_one_host(model, stages, ranks):
    with engines.group(model, stages, ranks) as make_engine:
        return [each["logprob"] for each in engines.generate_one(make_engine(), PROMPT, **SAMPLED).logprobs]


def logprobs(server):
    reply = server.post("/v1/completions", {"prompt": PROMPT, "ignore_eos": True, "logprobs": 0, **SAMPLED})
    return reply.json()["choices"][0]["logprobs"]["token_logprobs"]


def shards(server):
    return [psutil.Process(worker["pid"]) for worker in server.get("/debug/workers").json()]


@pytest.mark.large
def test_ranks_on_two_nodes_give_one_hosts_bits_and_their_streams_outlive_a_hang_and_a_node(nodes, tiny_model):
    expected = on_one_host(tiny_model, 1, 2)
    with nodes.serve(tiny_model, "--tensor-parallel-shards", 2, "--engine-wait-s", START_TIMEOUT_S) as server:
        server.wait_for_output("Press Ctrl-C")
        assert {worker["node"] for worker in server.get("/debug/workers").json()} == set(nodes.workers)
        first, second = old = shards(server)
        assert {each.raddr for each in second.net_connections()} & {each.laddr for each in first.net_connections()}
        # Nothing of theirs has a name that could be left behind.
        assert not any(each.laddr.startswith("/") for shard in old for each in shard.net_connections("unix"))
        assert all("/memfd:shardserve (deleted)" in Path(f"/proc/{shard.pid}/maps").read_text() for shard in old)
        assert logprobs(server) == expected

        def replace_node(worker):
            nodes.workers[nodes.workers.index(worker["node"])] = nodes.add(num_cpus=1)
            nodes.kill(worker["node"])

        with (crowd := chaos.Crowd(server, streams=4, tokens=100)).running():
            assert chaos.strike(server, crowd, replicas=1, rank=1, kill=lambda _: second.send_signal(signal.SIGSTOP))
            server.wait_for_output("stage 0 rank 1 has been silent")
            assert shards(server)[0] == first and shards(server)[1] != second
            wait_until(lambda: not is_running(second))
            assert chaos.strike(server, crowd, replicas=1, rank=0, kill=replace_node)
        assert set(crowd.outcomes) == {"same"}
        server.wait_for_output("stage 0 rank 0 has died")
        server.wait_for_output("This group stops: it cannot be repaired: it has lost node")
        assert logprobs(server) == expected

        started = [*shards(server), *server.descendants()]
        server.process.kill()
        wait_until(lambda: not any(map(is_running, started)))
        assert nodes.run("print(ray.util.list_named_actors(all_namespaces=True))") == "[]\n"


def test_stages_on_two_nodes_give_one_hosts_bits_and_outlive_a_node(nodes, tiny_model):
    code = f"""
from deployments.cluster.output_sockets import OutputReceiver
from deployments.cluster.group import cancellable
from engine_worker.data import Request, TokenData
from engine_worker.generation_config import GenerationConfig

async def start_and_generate():
    group = await start(model={str(tiny_model)!r}, pipeline_parallel_stages=2)
    receiver = OutputReceiver(ray.get_runtime_context().get_node_id(), "127.0.0.1")
    outputs = []
    receiver.start(outputs.extend)
    config = GenerationConfig(ignore_eos=True, logprobs=True, **{SAMPLED})
    await cancellable(group.leader.generate.remote(Request("r", [TokenData({PROMPT})], config), receiver.address))
    while not (outputs and outputs[-1].usage):
        await asyncio.sleep(0.01)
    print(json.dumps([sample.logprob for each in outputs for sample in each.choices[0].logprobs]))
    return group

async def main():
    group = await start_and_generate()
    signal_test()
    await group.wait_for_loss()
    group = await start_and_generate()
    print(await group.debug_call_func_on_all_workers("shardserve.process_id"))
    os._exit(0)  # with no more tidying up than after SIGKILL

asyncio.run(main())
"""
    expected = on_one_host(tiny_model, 2, 1)
    with signalled(nodes, code) as printed:
        nodes.workers.append(nodes.add(num_cpus=1))
        nodes.kill(nodes.workers.pop(0))
    before, after, pids = map(json.loads, printed.result().splitlines())
    assert before == after == expected
    wait_until(lambda: not any(map(psutil.pid_exists, pids)))


def test_a_node_that_lacks_the_folder_is_named(nodes, tiny_model):
    having, lacking = nodes.workers
    (nodes.homes[having] / "tiny").symlink_to(tiny_model)
    code = """
try:
    asyncio.run(start(model="~/tiny", pipeline_parallel_stages=2))
except RuntimeError as error:
    print(error)
"""
    assert f"on node 127.0.0.1 ({lacking[:8]}): '~/tiny' is neither a folder" in nodes.run(PRELUDE + code)


@pytest.mark.large
def test_four_shards_on_two_cpus_fail_and_leave_nothing(nodes, tiny_model):
    with nodes.serve(tiny_model, "--tensor-parallel-shards", 4, "--cpus-per-shard", 1) as server:
        assert server.process.wait(120) == 1
        (error,) = [line for line in server.output.splitlines() if line.startswith("error: ")]
    assert "4 shard(s) need 1 CPU each" in error
    assert all(f"1 CPU on node 127.0.0.1 ({node[:8]})" in error for node in nodes.workers)
    code = """
import time
while alive := [actor for actor in ray._private.state.actors().values() if actor["State"] != "DEAD"]:
    time.sleep(0.1)
print({group["state"] for group in ray.util.placement_group_table().values()} - {"REMOVED"})
"""
    assert nodes.run(code) == "set()\n"


@pytest.mark.large
def test_an_autoscaling_cluster_is_asked_for_nodes_and_waited_for(nodes):
    labelled = nodes.add(num_cpus=0, labels={"ray.io/node-group": "workers"})
    code = """
from deployments.cluster import placement

async def main():
    placement.logger.info = lambda message, *values: print(message % values)
    placement.TOO_SMALL_TIMEOUT_S = 0
    settings = ServeSettings(model="m", pipeline_parallel_stages=2, tensor_parallel_shards=2, cpus_per_shard=1)
    reserving = asyncio.create_task(placement.reserve(settings, "cpu"))
    while "PENDING" not in {group["state"] for group in ray.util.placement_group_table().values()}:
        await asyncio.sleep(0.1)
    signal_test()
    print(*(host.id for host in (await reserving).hosts))

asyncio.run(main())
"""
    with signalled(nodes, code) as printed:
        added = nodes.add(num_cpus=2)
    *logged, hosts = printed.result().splitlines()
    nodes.kill(labelled)
    nodes.kill(added)
    assert any(line.startswith("Waiting for the autoscaler: 4 shard(s) need 1 CPU each") for line in logged)
    assert hosts.split()[:2] == [added, added] and set(hosts.split()[2:]) == set(nodes.workers)
