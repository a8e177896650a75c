"""Threads for a request's slow work. Small jobs never wait for large ones, and a job stops when its client leaves."""

import asyncio
import contextvars
import gc
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from engine_worker.errors import RequestError

Result = TypeVar("Result")

SMALL = 2**16
MAX_JOB_S = 20  # of CPU time

_job = threading.local()


@dataclass(frozen=True)
class Load:
    tenant: str = ""
    size: int = 0  # the job takes about as long as tokenizing this many bytes


def check_job() -> None:
    """Raises if this thread's job is no longer wanted, or has run too long. Every long loop of a job calls it."""
    if hasattr(_job, "deadline"):
        if _job.is_over.is_set():
            raise RequestError("The request was cancelled.")
        if time.thread_time() > _job.deadline:
            raise RequestError(f"Preparing this request takes more than the limit of {MAX_JOB_S} s.")


def favour_the_event_loop() -> None:
    """For a process that only serves, once it has started."""
    sys.setswitchinterval(0.0005)  # beside a busy thread, the loop waits this long after each system call
    gc.freeze()  # or each full collection would pause for all that the imports have made


class Lane:
    """Tenants take turns. A tenant's smaller jobs pass its larger ones, until as much work has passed as they need."""

    def __init__(self, name: str, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads, name)
        self._free = threads
        self._started = 0  # the sizes of all jobs so far
        self._waiting: dict[str, dict[asyncio.Future[None], tuple[int, int]]] = {}  # when each is due, and its size

    async def run(self, load: Load, function: Callable[..., Result], *args: Any) -> Result:
        def job() -> Result:
            _job.is_over, _job.deadline = is_over, time.thread_time() + MAX_JOB_S
            return function(*args)

        def end(working: asyncio.Future[Result]) -> None:
            working.exception()  # no one else reads that of a cancelled request
            self._pass_on()

        await self._wait_for_turn(load)
        is_over = threading.Event()
        working = asyncio.wrap_future(self._pool.submit(contextvars.copy_context().run, job))
        working.add_done_callback(end)
        try:
            return await asyncio.shield(working)
        finally:
            is_over.set()

    async def _wait_for_turn(self, load: Load) -> None:
        if self._free:
            self._free -= 1
            return
        turn = asyncio.get_running_loop().create_future()
        queue = self._waiting.setdefault(load.tenant, {})
        queue[turn] = self._started + load.size, load.size
        try:
            await turn
        except asyncio.CancelledError:
            queue.pop(turn, None)
            if not turn.cancelled():
                self._pass_on()
            raise

    def _pass_on(self) -> None:
        while self._waiting:
            queue = self._waiting.pop(tenant := next(iter(self._waiting)))
            if turn := min((each for each in queue if not each.done()), key=queue.__getitem__, default=None):
                self._started += queue.pop(turn)[1]
                self._waiting[tenant] = queue
                turn.set_result(None)
                return
        self._free += 1


class Workers:
    """Use it from one event loop."""

    def __init__(self, name: str, small_threads: int, large_threads: int) -> None:
        self._small, self._large = Lane(name, small_threads), Lane(f"large {name}", large_threads)

    async def run(self, load: Load, function: Callable[..., Result], *args: Any) -> Result:
        return await (self._small if load.size <= SMALL else self._large).run(load, function, *args)
