"""The two `EngineClient`s of `MLCEngine`: for one shard in this process, and for several on Ray."""

import asyncio
import itertools
import multiprocessing
import subprocess
import sys
import threading
from abc import ABC, abstractmethod
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

from deployments.client.engine_client import Attempt, EngineInfo, EngineLostError, EngineProfile
from deployments.client.versions import VersionGate
from deployments.frontend.request import Json
from deployments.settings.serve import ServeSettings
from engine_worker.checkpoints.weight_version import WeightVersion
from engine_worker.data import Request
from engine_worker.data.output import OutputCallback
from engine_worker.engine.base import BaseEngine
from engine_worker.engine.loop import EngineLoop
from engine_worker.engine.selection import start_engine
from engine_worker.executor.local_group import local_executor
from engine_worker.executor.weight_swapper import WeightSwapper
from engine_worker.trace import EventTraceRecorder
from engine_worker.trace.snapshot import TraceQuery, TraceSnapshot

STDERR = 2  # where all of Ray's output goes, so that the caller's own stays clean


class _SoleEngineClient(ABC):
    info: EngineInfo

    def __init__(self, settings: ServeSettings) -> None:
        self.settings = settings
        self._gate = VersionGate(self._load_weights)

    async def profile(self) -> EngineProfile:
        return self.info.profile

    async def generate(self, request: Request, attempt: Attempt) -> None:
        async with self._gate.holding(attempt.version):
            await self._generate(request)

    async def switch_weights(self, version: WeightVersion) -> None:
        await self._gate.switch(version)

    @abstractmethod
    async def _generate(self, request: Request) -> None: ...

    @abstractmethod
    async def _load_weights(self, version: WeightVersion | None) -> None: ...


class InprocClient(_SoleEngineClient):
    def __init__(self, settings: ServeSettings, deliver: OutputCallback, recorder: EventTraceRecorder | None) -> None:
        super().__init__(settings)
        config = settings.engine_config()
        executor = local_executor(config, settings.device, recorder, settings.cpus_per_shard, settings.most_groups)
        engine = start_engine(config, executor, recorder)
        self.info = EngineInfo.of(engine.config, [engine.shard_fingerprint])
        self._swapper = WeightSwapper(config, executor.runner)
        self._loop = EngineLoop(engine, deliver)
        self._thread = threading.Thread(target=self._loop.run, name="steps", daemon=True)
        self._thread.start()

    async def _generate(self, request: Request) -> None:
        await self._loop.generate(request)

    async def stage_weights(self, version: WeightVersion) -> None:
        await asyncio.to_thread(self._swapper.stage, version)

    async def _load_weights(self, version: WeightVersion | None) -> None:
        def load(engine: BaseEngine[Any]) -> None:
            engine.clear()
            self._swapper.swap(version)

        await asyncio.wrap_future(self._loop.call(load))

    async def metrics(self) -> dict[str, Json]:
        return {"only": await asyncio.wrap_future(self._loop.call(BaseEngine.metrics))}

    async def reset(self) -> None:
        await asyncio.wrap_future(self._loop.call(BaseEngine.reset))

    async def snapshots(self, query: TraceQuery) -> dict[str, TraceSnapshot]:
        """Returns none, because the shard records into this process's own trace."""
        return {}

    def close(self) -> None:
        self._loop.stop()
        self._thread.join()


class SubprocessClient(_SoleEngineClient):
    """Pipes `(call id, method, arguments)` to a `GroupHost`, and gets `(call id, result)`. Outputs have no call id."""

    def __init__(self, settings: ServeSettings, deliver: OutputCallback) -> None:
        super().__init__(settings)
        self._pipe, child_end = multiprocessing.Pipe()
        with child_end:
            command = [sys.executable, "-P", "-m", "deployments.embedded.ray_driver", str(child_end.fileno())]
            # A session of its own keeps the child from getting a Ctrl-C that is meant to stop one reply.
            self._driver = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=STDERR, pass_fds=[child_end.fileno()], start_new_session=True
            )
        self._calls: dict[int, Future[Any]] = {}
        self._call_ids = itertools.count()
        self._send_lock = threading.Lock()
        threading.Thread(target=self._listen, args=(deliver,), name="deltas", daemon=True).start()
        try:
            self.info: EngineInfo = self._call("start", settings).result()
        except BaseException:
            self.close()
            raise

    async def _generate(self, request: Request) -> None:
        await asyncio.wrap_future(self._call("generate", request))

    async def stage_weights(self, version: WeightVersion) -> None:
        await asyncio.wrap_future(self._call("stage_weights", version))

    async def _load_weights(self, version: WeightVersion | None) -> None:
        await asyncio.wrap_future(self._call("load_weights", version))

    async def metrics(self) -> dict[str, Json]:
        return {"only": await asyncio.wrap_future(self._call("metrics"))}

    async def reset(self) -> None:
        await asyncio.wrap_future(self._call("reset"))

    async def snapshots(self, query: TraceQuery) -> dict[str, TraceSnapshot]:
        return await asyncio.wrap_future(self._call("snapshots", query))

    def close(self) -> None:
        self._send(None, "stop")
        self._driver.wait()

    def _call(self, method: str, *arguments: Any) -> Future[Any]:
        def forget(call: Future[Any]) -> None:
            del self._calls[call_id]
            if call.cancelled():
                self._send(call_id, "cancel")

        call: Future[Any] = Future()
        self._calls[call_id := next(self._call_ids)] = call
        call.add_done_callback(forget)
        if not self._send(call_id, method, *arguments):
            self._settle(call_id, EngineLostError("The shards have stopped."))
        return call

    def _send(self, call_id: int | None, method: str, *arguments: Any) -> bool:
        with self._send_lock, suppress(OSError):
            self._pipe.send((call_id, method, arguments))
            return True
        return False

    def _listen(self, deliver: OutputCallback) -> None:
        with suppress(EOFError, OSError):
            while True:
                call_id, result = self._pipe.recv()
                if call_id is None:
                    deliver(result)
                else:
                    self._settle(call_id, result)
        for call_id in list(self._calls):
            self._settle(call_id, EngineLostError("The shards have stopped."))

    def _settle(self, call_id: int, result: Any) -> None:
        with suppress(KeyError, InvalidStateError):  # it has been cancelled
            call = self._calls[call_id]
            call.set_exception(result) if isinstance(result, Exception) else call.set_result(result)
