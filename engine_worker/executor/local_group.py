"""Runs shards in this process, without Ray: one by itself, or a whole group on threads to try its layout."""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future, as_completed
from functools import partial
from typing import Any

from engine_worker.config import EngineConfig
from engine_worker.coord import ShardCoord, shard_coords
from engine_worker.devices.host import usable_cores
from engine_worker.devices.selection import open_device
from engine_worker.errors import loading
from engine_worker.executor.executor import Executor, Follower
from engine_worker.executor.model_runner import ModelRunner
from engine_worker.trace import EventTraceRecorder


def local_executor(
    config: EngineConfig, device: Any, recorder: EventTraceRecorder | None, cpus: float | None = None, groups: int = 1
) -> Executor:
    """`cpus` limits its threads, and `groups` is how many engines may share this host's memory."""
    if config.shards > 1:
        raise ValueError("several shards need Ray actors; start them with `MLCEngine` or `shardserve serve`")
    threads = min(usable_cores(), max(1, int(cpus))) if cpus else usable_cores()
    runner = ModelRunner(config, ShardCoord(), open_device(device, config, threads, groups), recorder)
    runner.load()
    return Executor(runner)


def open_runners(config: EngineConfig, device: str) -> list[ModelRunner]:
    """A runner for each shard, with nothing loaded. GPUs are assigned in order, starting at `device`."""
    first = open_device(device, config, usable_cores())
    kind, _, number = first.name.partition(":")
    names = [f"{kind}:{int(number) + shard}" if number else kind for shard in range(1, config.shards)]
    devices = [first, *(open_device(name, config, usable_cores()) for name in names)]
    coords = shard_coords(config.pipeline_parallel_stages, config.tensor_parallel_shards)
    return [ModelRunner(config, coord, devices[coord.index]) for coord in coords]


def run_local_group(runners: list[ModelRunner], lead: Callable[[Executor], None]) -> None:
    """Loads every shard, and calls `lead`. Raises the first error of any shard."""
    leader = next(runner for runner in runners if runner.coord.is_leader)
    others = [runner for runner in runners if runner is not leader]
    if others:
        with loading("library"):
            peer_infos = [runner.peer_info() for runner in runners]
            _run_together([partial(runner.join, peer_infos) for runner in runners])
    for runner in runners:
        runner.load()
    followers = [Follower(runner) for runner in others]
    with loading("KV cache"):
        capacities = [runner.cache_capacity() for runner in others]
        executor = Executor(leader, [follower.address for follower in followers], follower_capacities=capacities)

    def lead_and_close() -> None:
        try:
            lead(executor)
        finally:
            executor.close()

    def follow(follower: Follower) -> None:
        # A fresh context keeps the follower's waiting out of `stage_seconds`.
        contextvars.Context().run(loading("inference")(follower.run_forever))

    _run_together([lead_and_close, *(partial(follow, follower) for follower in followers)])


def _run_together(tasks: list[Callable[[], Any]]) -> None:
    """Runs each task on a thread. They are daemons, because a shard waits for ever for one that has failed."""

    def run(task: Callable[[], Any], outcome: Future[None]) -> None:
        try:
            outcome.set_result(task())
        except Exception as error:
            outcome.set_exception(error)

    outcomes = [Future[None]() for _ in tasks]
    for task, outcome in zip(tasks, outcomes, strict=True):
        threading.Thread(target=contextvars.copy_context().run, args=(run, task, outcome), daemon=True).start()
    for outcome in as_completed(outcomes):
        outcome.result()
