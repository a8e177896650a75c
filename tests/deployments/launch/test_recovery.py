"""Whatever is killed or stopped under `shardserve serve`, it serves again or exits with the cause."""

import shutil
from signal import SIGKILL, SIGSTOP

import pytest

from deployments.launch.failed_starts import MAX_FAILED_STARTS, FailedStarts
from deployments.launch.private_ray import free_port
from tests.support import victims
from tests.support.servers import BIN, is_running, running, shardserve_serve, shared, wait_until

large = pytest.mark.large


@pytest.fixture(scope="module")
def running_server(tiny_model):
    with shared(lambda: shardserve_serve(tiny_model, "--grace-period-s", 1)) as running_server:
        yield running_server


def cases(*marks, **by_name):
    return [pytest.param(signals, marks=marks, id=name) for name, signals in by_name.items()]


@pytest.mark.ray
@pytest.mark.parametrize(
    "signals",
    cases(killed_haproxy_and_group={"haproxy": SIGKILL, "group": SIGKILL})
    + cases(
        large,
        killed_haproxy={"haproxy": SIGKILL},
        killed_manager={"manager": SIGKILL},
        killed_controller_and_ingress={"controller": SIGKILL, "ingress": SIGKILL},
        killed_controller_and_stopped_group={"controller": SIGKILL, "group": SIGSTOP},
        stopped_controller_and_killed_group={"controller": SIGSTOP, "group": SIGKILL},
        stopped_haproxy_and_shard={"haproxy": SIGSTOP, "shard": SIGSTOP},
        stopped_manager_and_ingress={"manager": SIGSTOP, "ingress": SIGSTOP},
    ),
)
def test_it_serves_again(running_server, signals):
    server = running_server()
    expected, earlier = wait_until(lambda: victims.answer(server)), server.output
    assert victims.wait_for_recovery(server, victims.strike(server, **signals)) == expected, server.output
    if "haproxy" in signals:
        wait_until(lambda: "The proxy answers again" in server.output.removeprefix(earlier))
    wait_until(lambda: len(victims.find(server, "haproxy")) == 1)  # an orphan would share the port


@pytest.mark.ray
@large
def test_a_shard_is_replaced_though_its_spare_has_died_too(running_server):
    server = running_server()
    expected = wait_until(lambda: victims.answer(server))
    group = victims.find(server, "group")
    wait_until(lambda: len(victims.find(server, "shard")) == 2)
    shard, spare = victims.find(server, "shard")
    assert [worker["pid"] for worker in server.get("/debug/workers").json()] == [shard.pid]
    spare.kill()
    assert victims.wait_for_recovery(server, victims.strike(server, shard=SIGKILL)) == expected
    assert victims.find(server, "group") == group


@pytest.mark.ray
@large
def test_it_deploys_again_when_a_new_controller_gives_up(running_server):
    server = running_server()
    expected = wait_until(lambda: victims.answer(server))
    struck = victims.strike(server, controller=SIGKILL, group=SIGKILL, shard=SIGKILL)
    wait_until(lambda: not any(is_running(process) for _, process in struck) and not victims.find(server, "shard"))
    struck += victims.strike(server, shard=SIGKILL)  # of the new group, as it starts
    assert victims.wait_for_recovery(server, struck) == expected, server.output
    assert "Serve has given up, so the application is deployed again" in server.output


@pytest.mark.ray
@large
@pytest.mark.parametrize("role", ["raylet", "gcs"])
def test_it_exits_when_ray_dies(running_server, role):
    server = running_server()
    started = server.descendants()
    victims.strike(server, **{role: SIGKILL})
    assert server.process.wait(240) == 1 and "Ray's" in victims.error_line(server), server.output
    wait_until(lambda: not any(map(is_running, started)))


@pytest.mark.ray
@large
def test_it_exits_with_the_cause_when_a_lost_group_cannot_start_again(tiny_model, tmp_path):
    with shardserve_serve(folder := shutil.copytree(tiny_model, tmp_path / "model")) as server:
        server.wait_for_output("Press Ctrl-C")
        (folder / "model.safetensors").unlink()
        victims.strike(server, shard=SIGKILL)
        assert server.process.wait(200) == 1
        assert "EngineGroup was lost, and fails to start again" in victims.error_line(server)
        assert "safetensors" in victims.error_line(server) and "it cannot be repaired" in server.output


def with_agent_that(code, model, folder):
    """A server whose Ray runs this code first in each of its agents."""
    (folder / "sitecustomize.py").write_text(f"import os, sys, time\nif 'agent' in sys.orig_argv[2]: {code}")
    port = free_port()
    return running([BIN / "shardserve", "serve", model, "--port", port], port, lambda _: {"PYTHONPATH": str(folder)})


@pytest.mark.ray
@large
def test_it_waits_for_a_slow_agent_of_rays(tiny_model, tmp_path):
    with with_agent_that("time.sleep(45)", tiny_model, tmp_path) as server:
        server.wait_for_output("Press Ctrl-C")
        assert victims.answer(server)


@pytest.mark.ray
@large
def test_a_ray_that_cannot_start_is_one_line(tiny_model, tmp_path):
    with with_agent_that("os._exit(1)", tiny_model, tmp_path) as server:
        assert server.process.wait(240) == 1
        assert "Ray" in victims.error_line(server) and "Traceback" not in server.output, server.output


def test_only_starts_that_fail_in_a_row_are_hopeless():
    def verdicts(reports):
        starts = FailedStarts()
        return [starts.is_hopeless("EngineGroup", {name}, name == "running", message) for name, message in reports]

    failures = [(f"replica {number}", "A replica failed to start") for number in range(MAX_FAILED_STARTS + 1)]
    assert verdicts(failures) == [False] * MAX_FAILED_STARTS + [True]
    assert not any(verdicts([failures[0], *[failures[1]] * 100])), "a slow start after one that failed"
    assert not any(verdicts([*failures[:-2], ("running", "")] * 3))
    assert not any(verdicts([(name, "A replica's health check failed") for name, _ in failures]))
