"""Runs in a helper process what a library cannot interrupt, or might crash in: compiling schemas and decoding images.

The process pools of multiprocessing, and those built on it, would run the main script of an `MLCEngine`'s user again.
"""

import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from typing import Any, TypeVar

from deployments.frontend.workers import check_job
from engine_worker.errors import RequestError

Result = TypeVar("Result")

POLL_S = 0.02
SILENCE_S = 30  # a helper that is this late, beyond ten times its CPU time, has been stopped from outside


class HelperCrashError(Exception):
    """This is also how most libraries end at the limit on memory."""


class HelperTimeoutError(Exception):
    pass


@dataclass(frozen=True)
class Limits:
    cpu_s: float
    memory: int  # bytes


class _Helper:
    def __init__(self) -> None:
        (its_input, self._calls), (self._answers, its_output) = Pipe(False), Pipe(False)
        with its_input, its_output:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "deployments.frontend.helper_main"],
                stdin=its_input.fileno(),
                stdout=its_output.fileno(),
                # Each idle thread of numpy's would count against the limit on memory.
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,  # Ctrl-C is for its parent, which may go on with its requests
            )

    def call(self, limits: Limits, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        deadline = time.monotonic() + 10 * limits.cpu_s + SILENCE_S
        self._calls.send((limits.cpu_s, limits.memory, function, args))
        while not self._answers.poll(POLL_S):
            check_job()
            if time.monotonic() > deadline:
                raise EOFError
        return self._answers.recv()

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        self._calls.close()
        self._answers.close()


_idle: deque[_Helper] = deque()  # the most recently used comes last. There are no more than the threads that call.


def keep_a_spare() -> None:
    """A helper takes a fraction of a second to start."""
    if not _idle:
        _idle.appendleft(_Helper())


def in_helper(limits: Limits, function: Callable[..., Result], *args: Any) -> Result:
    """Blocks this thread. The function may raise `RequestError`."""
    for _ in range(2):  # the first helper may have been killed for no fault of this call
        helper = _take()
        try:
            answer = helper.call(limits, function, args)
        except (EOFError, OSError):
            helper.end()
            if helper.process.returncode == -signal.SIGPROF:
                raise HelperTimeoutError from None
            continue
        except BaseException:
            helper.end()
            raise
        _idle.append(helper)
        if isinstance(answer, RequestError):
            raise answer
        return answer
    raise HelperCrashError


def _take() -> _Helper:
    with suppress(IndexError):
        while (helper := _idle.pop()).process.poll() is not None:
            helper.end()
        keep_a_spare()
        return helper
    return _Helper()
