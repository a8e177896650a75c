"""Runs an engine on its own thread, and takes calls from other threads."""

import asyncio
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar

from engine_worker.data import Request
from engine_worker.data.occupancy import Occupancy
from engine_worker.data.output import OutputCallback, RequestOutput
from engine_worker.engine.adapter_store import PackedAdapter
from engine_worker.engine.base import BaseEngine
from engine_worker.engine.fair_pool import FairPool
from engine_worker.errors import PreparationError, RequestError, StepError

Result = TypeVar("Result")

QUICK_REPLAY = 256  # tokens of a resumed request


class EngineLoop:
    """Takes over the engine's callback, and passes its outputs on to `deliver` on the engine's thread."""

    def __init__(self, engine: BaseEngine[Any], deliver: OutputCallback) -> None:
        self._engine = engine
        self._deliver = deliver
        self._calls: queue.SimpleQueue[tuple[Callable[[BaseEngine[Any]], Any], Future[Any]]] = queue.SimpleQueue()
        self._finished: dict[str, Future[None]] = {}
        self._arriving: dict[str, int] = {}  # the choices of each request that waits for a step to end
        self._error: Exception | None = None
        self._error_lock = threading.Lock()
        self._quick_grammars, self._slow_grammars = FairPool("grammars"), FairPool("slow grammars")
        self._replays = FairPool("replays")
        self._adapter_reads = FairPool("adapters")
        engine.on_outputs = self._on_outputs
        engine.prepare_to_serve()

    def call(self, function: Callable[[BaseEngine[Any]], Result]) -> Future[Result]:
        """Runs `function(engine)` between two steps. Calls keep their order, and an error goes to its caller."""
        future: Future[Result] = _uncancellable_future()
        with self._error_lock:
            if self._error is None:
                self._calls.put((function, future))
            else:
                future.set_exception(self._error)
        return future

    async def generate(self, request: Request, on_accepted: Callable[[], None] = lambda: None) -> None:
        """Returns when the request ends, and aborts it if cancelled. `on_accepted` runs on the engine's thread."""
        state = None
        finished = _uncancellable_future()
        _adapter = await self._adapter_of(request)  # while it is held, `prepare` finds it at once
        if pool := self._pool_for(request):
            with _preparing():
                state = await asyncio.wrap_future(pool.submit(request.owner.tenant, self._engine.prepare, request))

        def add(engine: BaseEngine[Any]) -> None:
            self._arriving.pop(request.id, None)
            # Do all that can fail first: once the engine has the request, its outputs need a receiver.
            engine.check_id(request.id)
            with _preparing():
                prepared = state or engine.prepare(request)
            on_accepted()
            self._finished[request.id] = finished
            engine.start(prepared)

        self._arriving[request.id] = request.generation_config.n
        try:
            await asyncio.wrap_future(self.call(add))
            await asyncio.wrap_future(finished)
        except asyncio.CancelledError:
            self.call(lambda engine: engine.abort_request(request.id))
            raise

    def occupancy(self) -> Occupancy:
        """Never waits for a step."""
        occupancy = self._engine.occupancy()
        occupancy.levels["waiting_sequences"] += sum(self._arriving.copy().values())
        return occupancy

    def stop(self) -> None:
        """Makes `run` return."""
        self.call(lambda engine: self._fail_callers(RuntimeError("The engine has been stopped.")))

    def run(self) -> None:
        """Raises if a step fails, because the shards are then out of sync."""
        try:
            while self._error is None:
                if self._engine.empty() or not self._calls.empty():
                    self._run_call(*self._calls.get())
                else:
                    self._engine.step()
        except Exception as error:
            self._fail_callers(error)
            raise

    async def _adapter_of(self, request: Request) -> PackedAdapter | None:
        """Reads it on another thread, so that no stream waits for that."""
        if request.adapter is None:
            return None
        store, tenant = self._engine.adapters, request.owner.tenant
        if packed := store.find(request.adapter.digest):
            return packed
        with _preparing():
            return await asyncio.wrap_future(self._adapter_reads.submit(tenant, store.get, request.adapter))

    def _pool_for(self, request: Request) -> FairPool | None:
        """Where to prepare a request that would hold up a step. Slow ones have their own, and delay only each other."""
        if request.has_slow_grammar:
            return self._slow_grammars
        if sum(map(len, request.produced)) > QUICK_REPLAY:
            return self._replays
        return None if request.generation_config.grammar is None else self._quick_grammars

    def _run_call(self, function: Callable[[BaseEngine[Any]], Result], future: Future[Result]) -> None:
        try:
            future.set_result(function(self._engine))
        except Exception as error:
            future.set_exception(error)
            if isinstance(error, StepError):
                raise

    def _fail_callers(self, error: Exception) -> None:
        with self._error_lock:
            self._error = error
        while not self._calls.empty():
            self._calls.get()[1].set_exception(error)
        for finished in self._finished.values():
            finished.set_exception(error)

    def _on_outputs(self, outputs: list[RequestOutput]) -> None:
        self._deliver(outputs)
        for output in outputs:
            if output.is_last:
                self._finished.pop(output.request_id).set_result(None)


@contextmanager
def _preparing() -> Iterator[None]:
    """Wraps unexpected errors, so that callers do not mistake them for a dead engine."""
    try:
        yield
    except RequestError:
        raise
    except Exception as error:
        raise PreparationError(f"The engine could not prepare this request: {error!r}") from error


def _uncancellable_future() -> Future[Any]:
    """Cancelling a plain future would skip its call, or break the loop when it sets the result."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future
