"""The Ray actor that owns one slice of the model.

Steps run on a thread of their own and never touch Ray. The engine is imported inside the methods, because the
processes that only start shards should not spend seconds loading TVM.
"""

import asyncio
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.actor import ActorHandle

from deployments.cluster.output_sockets import OutputSender, ReturnAddress
from deployments.cluster.step_thread import StepThread
from deployments.settings.logs import show_logs
from deployments.settings.serve import ServeSettings
from engine_worker.checkpoints.weight_version import WeightVersion
from engine_worker.compiler.cache import CacheKey
from engine_worker.config import EngineConfig
from engine_worker.coord import ShardCoord
from engine_worker.data import Request
from engine_worker.data.output import RequestOutput
from engine_worker.devices import numa
from engine_worker.distributed.sockets import Address, Host
from engine_worker.executor.restart import Restart
from engine_worker.executor.watchdog import HeartbeatSender, LoopProgress, StepProgress
from engine_worker.scheduling.limits import CacheCapacity, Limits
from engine_worker.trace import EventTraceRecorder
from engine_worker.trace.snapshot import TraceQuery, TraceSnapshot


class Shard:
    def __init__(
        self, settings: ServeSettings, replica: str | None, coord: ShardCoord, device: str, threads: int
    ) -> None:
        show_logs()
        self._settings = settings
        self._replica = replica
        self._coord = coord
        self._device = device
        self._threads = threads
        self._node_id = ray.get_runtime_context().get_node_id()
        self._recorder = EventTraceRecorder() if settings.enable_tracing else None
        self._steps = StepThread()
        self._heartbeats: HeartbeatSender | None = None
        self._progress: Callable[[], StepProgress | None] = lambda: None
        self._weights_info: dict[str, Any] = {}

    def __repr__(self) -> str:
        """Ray puts this before each log line, and in the dashboard."""
        return f"Shard {self._replica} {self._coord}" if self._replica else f"Shard {self._coord}"

    # Start-up, in the order of the calls. When another shard is replaced, all but `find_model` and `load` come again.

    async def report_to(self, watchdog: Address) -> None:
        if self._heartbeats:
            self._heartbeats.stopped.set()
        self._heartbeats = HeartbeatSender(watchdog, self._coord.index, lambda: self._progress())

    async def find_model(self, hosts: list[Host], is_replacement: bool = False) -> str:
        """Returns a digest of the model's config and of this package's code. Every node must have the same."""
        from engine_worker.compiler.library import build_digest
        from engine_worker.devices.selection import open_device
        from engine_worker.executor.model_runner import ModelRunner, sampling_digest

        config = self._settings.engine_config()
        # Ray shows an actor only its own GPU, so that is always the first.
        device = open_device(self._device, config, self._threads, self._settings.most_groups)
        arguments = config, self._coord, device, self._recorder, hosts, is_replacement
        self._runner = runner = await asyncio.to_thread(ModelRunner, *arguments)
        self._progress = runner.progress
        return CacheKey((runner.checkpoint.model, runner.quantization, build_digest(), sampling_digest())).digest

    async def peer_info(self) -> object:
        return self._runner.peer_info()

    async def join(self, peer_infos: list[object]) -> None:
        self._steps.peers.communicator = await asyncio.to_thread(self._runner.join, peer_infos)

    async def load(self) -> str:
        """Returns the shard's fingerprint."""
        from engine_worker.executor.weight_swapper import WeightSwapper

        if self._device == "cpu":
            await asyncio.to_thread(self._settle)  # only now, so that a spare claims nothing
        await asyncio.to_thread(self._runner.load)
        self._swapper = WeightSwapper(self._settings.engine_config(), self._runner)
        layers = self._runner.model.layers
        self._weights_info = {"layers": [layers[0], layers[-1]], "weight_bytes": self._runner.model.weight_bytes}
        return self._runner.fingerprint

    async def follow(self) -> tuple[Address, CacheCapacity]:
        """Call it only after every shard has loaded, since the capacity is what they have left."""
        from engine_worker.executor.executor import Follower

        follower = Follower(self._runner)
        self._steps.start(follower.run_forever, follower.stop)
        return follower.address, self._runner.cache_capacity()

    async def lead(
        self, followers: list[ActorHandle], following: list[tuple[Address, CacheCapacity]], restart: Restart | None
    ) -> tuple[EngineConfig, Limits]:
        """Starts the engine, and returns its completed config."""
        from engine_worker.engine.loop import EngineLoop
        from engine_worker.engine.selection import start_engine
        from engine_worker.executor.executor import Executor

        def call_followers(name: str, args: Sequence[Any]) -> list[Any]:
            return ray.get([follower.call_global_func.remote(name, args) for follower in followers])

        def run() -> None:
            with closing(executor):
                loop.run()

        addresses, capacities = [each[0] for each in following], [each[1] for each in following]
        executor = Executor(self._runner, addresses, call_followers, capacities, restart)
        engine = await asyncio.to_thread(start_engine, self._settings.engine_config(), executor, self._recorder)
        self._outputs = OutputSender(self._node_id)
        self._loop = loop = await asyncio.to_thread(EngineLoop, engine, self._deliver)
        self._steps.start(run, loop.stop)
        self._progress = LoopProgress(self._runner.progress, partial(loop.call, lambda engine: None))
        return engine.config, executor.limits

    async def watch(self) -> None:
        """Never returns. It raises when the shard can no longer work."""
        await self._steps.watch()

    # When another shard is lost, in the order of the calls.

    async def interrupt(self, reason: str) -> None:
        self._steps.interrupt(reason)

    async def leave(self) -> int:
        """Waits for its last step, and keeps only its library and weights. Returns a step number that is unused."""
        await self._steps.wait_until_ended()
        self._steps, self._progress = StepThread(), self._runner.progress
        if self._coord.is_leader:
            del self._loop, self._outputs
        await asyncio.to_thread(self._runner.leave)
        return self._runner.next_step_number

    # On the leader.

    async def generate(self, request: Request, reply_to: ReturnAddress) -> None:
        """Returns when the request ends, and aborts it if cancelled. The outputs go to `reply_to`."""
        await self._loop.generate(request, lambda: self._outputs.route(request.id, reply_to))

    async def call_engine(self, method: str, *args: Any) -> Any:
        return await asyncio.wrap_future(self._loop.call(lambda engine: getattr(engine, method)(*args)))

    # On any shard.

    async def stage_weights(self, version: WeightVersion | None) -> None:
        await asyncio.to_thread(self._swapper.stage, version)

    async def swap_weights(self, version: WeightVersion | None) -> None:
        await asyncio.to_thread(self._swapper.swap, version)

    async def call_global_func(self, name: str, args: Sequence[Any]) -> Any:
        from engine_worker.executor.executor import call_global_func

        return call_global_func(name, args)

    async def describe(self) -> dict[str, Any]:
        return {
            "replica": self._replica,
            "stage": self._coord.stage,
            "rank": self._coord.rank,
            "node": self._node_id,
            "device": "cpu" if self._device == "cpu" else f"cuda:{ray.get_gpu_ids()[0]}",
            "pid": os.getpid(),
        }

    async def status(self) -> dict[str, Any]:
        """Never waits for a step. The times are running totals, which grow only while tracing is on."""
        is_serving = self._steps.is_running
        busy, waiting = self._runner.trace.seconds() if is_serving else (0, 0)
        state = {"is_serving": is_serving, "busy_s": busy, "waiting_s": waiting}
        engine = {"occupancy": self._loop.occupancy()} if is_serving and self._coord.is_leader else {}
        return await self.describe() | self._weights_info | state | engine

    async def replica_if_serving(self) -> str | None:
        return self._replica if self._steps.is_running else None

    async def metrics_if_leading(self) -> dict[str, Any] | None:
        return await self.call_engine("metrics") if self._steps.is_running and self._coord.is_leader else None

    async def snapshot(self, query: TraceQuery) -> TraceSnapshot | None:
        return await asyncio.to_thread(self._recorder.snapshot, query, self._node_id) if self._recorder else None

    async def clock(self) -> int:
        return time.monotonic_ns()

    def _settle(self) -> None:
        """On a NUMA node. A Ray node that has only a share of its host cannot see what else runs there, so it stays."""
        if len(nodes := numa.usable_nodes()) < 2:
            return
        cpus = next(node["Resources"].get("CPU", 0) for node in ray.nodes() if node["NodeID"] == self._node_id)
        if cpus >= sum(map(len, nodes.values())):
            self._claim = numa.settle(
                nodes, self._threads, Path(tempfile.gettempdir(), f"shardserve-numa-{os.getuid()}")
            )

    def _deliver(self, outputs: list[RequestOutput]) -> None:
        self._steps.peers.check()  # a step whose collective was aborted has sampled from garbage
        self._outputs.send(outputs)
