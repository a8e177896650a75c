"""The Ray Data stage, in a user's pipeline and under the command."""

import json
import os
import signal
from unittest.mock import patch

import psutil
import pytest

from deployments.batch.replica import Replica
from deployments.settings.serve import ServeSettings
from engine_worker.devices.cpu import CpuDevice
from engine_worker.errors import LoadError
from tests.support.batches import request, results, run, started, texts, wait_for_lines, write
from tests.support.clusters import several_nodes
from tests.support.local_api import HI
from tests.support.servers import is_running, wait_until

PIPELINE = """
import json
from deployments.batch import generate

rows = [{{"name": number, "body": json.dumps(body)}} for number, body in enumerate({bodies})]
answered = generate(ray.data.from_items(rows), {model!r}, device="cpu", cpus_per_shard=1)
print(json.dumps(answered.map(lambda row: row | {{"later": True}}).take_all()))
try:
    generate(ray.data.from_items(rows), {model!r}, cpus_per_shard=2)
except ValueError as error:
    print(error)
"""


@pytest.mark.parametrize(("cpus", "allowed", "threads"), [(0.5, 8, 1), (3, 8, 3), (3, 2, 2), (None, 8, 8)])
def test_a_replica_keeps_to_its_cpus(cpus, allowed, threads, tiny_model):
    settings = ServeSettings(model=str(tiny_model), device="cpu", cpus_per_shard=cpus)
    with (
        patch.object(os, "sched_getaffinity", lambda _: set(range(allowed))),
        patch.object(CpuDevice, "__init__", side_effect=InterruptedError) as opened,
        pytest.raises(LoadError, match="InterruptedError"),
    ):
        Replica(settings)
    assert opened.call_args.args[0] == threads


@pytest.mark.ray
@pytest.mark.large
def test_the_stage_in_a_users_pipeline(tiny_model, api):
    bodies = [{"messages": HI, "seed": seed, "max_tokens": 5} for seed in range(20)] + [{"messages": 1}]
    with several_nodes() as nodes:
        nodes.add(num_cpus=2)
        printed, refusal = nodes.run(PIPELINE.format(bodies=bodies, model=str(tiny_model))).splitlines()
    rows = sorted(json.loads(printed), key=lambda row: row["name"])
    assert [row["status_code"] for row in rows] == [200] * 20 + [400] and all(row["later"] for row in rows)
    for row, body in zip(rows[:20], bodies, strict=False):
        assert json.loads(row["response"])["choices"] == api.post("/v1/chat/completions", body).json()["choices"]
    assert "0 fit beside the CPU that Ray Data needs" in refusal


def replicas_of(process):
    return [each for each in psutil.Process(process.pid).children(recursive=True) if "Generate" in each.cmdline()[0]]


@pytest.mark.ray
@pytest.mark.large
def test_two_replicas_go_on_from_one_and_answer_the_same(tiny_model, tmp_path):
    lines = [request(number) for number in range(600)]
    source, target = write(tmp_path / "in", [*lines, request(600, temperature=-1)]), tmp_path / "out"
    assert run(tiny_model, source, tmp_path / "alone").exit_code == 3
    target.write_bytes(b"".join((tmp_path / "alone").read_bytes().splitlines(keepends=True)[:50]))
    with started(tiny_model, source, target, "--replicas", "2", env=os.environ | {"RAY_ADDRESS": "local"}) as process:
        assert process.wait() == 3, process.log.read_text()
    assert process.log.read_text().count("Loaded stage 0") == 2 and "Line 601: " in process.log.read_text()
    assert texts(target) == texts(tmp_path / "alone") and len(results(target)) == 601


@pytest.mark.ray
@pytest.mark.large
def test_a_replica_is_killed_and_then_the_command(tiny_model, tmp_path):
    source, target = write(tmp_path / "in", map(request, range(2000))), tmp_path / "out"
    with started(tiny_model, source, target, "--replicas", "2") as process:
        wait_for_lines(process, target, 100)
        replicas_of(process)[0].kill()
        wait_for_lines(process, target, 1000)
        left = replicas_of(process)
    wait_until(lambda: not any(map(is_running, left)))
    with started(tiny_model, source, target, "--replicas", "2") as process:
        assert process.wait() == 0, process.log.read_text()
    assert run(tiny_model, source, tmp_path / "alone").exit_code == 0
    assert texts(target) == texts(tmp_path / "alone")


@pytest.mark.ray
@pytest.mark.large
@pytest.mark.parametrize("stop", [lambda pid: os.killpg(pid, signal.SIGINT), lambda pid: os.kill(pid, signal.SIGTERM)])
def test_a_signal_stops_several_replicas(stop, tiny_model, tmp_path):
    source, target = write(tmp_path / "in", map(request, range(10_000))), tmp_path / "out"
    with started(tiny_model, source, target, "--replicas", "2") as process:
        wait_for_lines(process, target, 50)
        replicas = replicas_of(process)
        stop(process.pid)
        assert process.wait() == 130, process.log.read_text()
    assert f"{10_000 - len(texts(target))} are left" in process.log.read_text()
    wait_until(lambda: not any(map(is_running, replicas)))


@pytest.mark.ray
@pytest.mark.large
def test_replicas_that_cannot_load_say_why(tiny_model, tmp_path):
    flags = "--replicas", "2", "--max-single-sequence-length", "99999"
    with started(tiny_model, write(tmp_path / "in", [request(1)]), tmp_path / "out", *flags) as process:
        assert process.wait() == 1
    log = process.log.read_text()
    assert "error: loading failed at the KV cache stage" in log and "Traceback" not in log, log


@pytest.mark.ray
@pytest.mark.large
@pytest.mark.parametrize("replicas", ["1", "2"])
def test_replicas_of_two_shards(replicas, tiny_model, tmp_path):
    source, target = write(tmp_path / "in", map(request, range(100))), tmp_path / "out"
    with started(tiny_model, source, target, "--replicas", replicas, "--pipeline-parallel-stages", "2") as process:
        assert process.wait() == 0, process.log.read_text()
    assert len(texts(target)) == 100 and process.log.read_text().count("Loaded stage 1") == int(replicas)
