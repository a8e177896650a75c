"""Threads at which tenants take turns."""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")


class FairPool:
    """Each tenant queues by itself, and has only one job in the shared pool at a time."""

    def __init__(self, name: str, threads: int = 2) -> None:
        self._shared = ThreadPoolExecutor(threads, name)
        self._queues: dict[str, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1, f"queue for {name}"))

    def submit(self, tenant: str, function: Callable[..., Result], *args: Any) -> Future[Result]:
        return self._queues[tenant].submit(lambda: self._shared.submit(function, *args).result())
