"""Runs an engine on one thread for callers on others."""

import queue
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from engine_worker.engine import Engine

Result = TypeVar("Result")


class EngineLoop:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._calls: queue.SimpleQueue[tuple[Callable[[Engine], Any], Future[Any]]] = queue.SimpleQueue()

    def call(self, function: Callable[[Engine], Result]) -> Future[Result]:
        """Runs `function(engine)` between two steps. Calls keep their order, and an error goes to its caller."""
        future: Future[Result] = Future()
        # Past cancelling from the start, so that a caller who stops waiting cannot skip a call or break the loop.
        future.set_running_or_notify_cancel()
        self._calls.put((function, future))
        return future

    def run_forever(self) -> None:
        """Ends only by raising: after a failed step, the shards are no longer in step."""
        while True:
            while self._engine.empty() or not self._calls.empty():
                function, future = self._calls.get()
                try:
                    future.set_result(function(self._engine))
                except Exception as error:
                    future.set_exception(error)
            self._engine.step()
