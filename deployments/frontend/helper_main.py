"""A helper process: runs the calls that come through its standard input, each within its limits."""

import os
import pickle
import resource
import signal
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

# Loaded now, so that no request waits for them.
import engine_worker.images.cropping
import engine_worker.images.decoding
import engine_worker.sampling.grammar  # noqa: F401
from engine_worker.errors import RequestError


def serve(calls: Connection, answers: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(EOFError, BrokenPipeError):  # its parent has gone
        while True:
            answers.send_bytes(_answer(*calls.recv()))


def _answer(cpu_s: float, memory: int, function: Any, args: tuple[Any, ...]) -> bytes:
    _, most = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (memory if most < 0 else min(memory, most), most))
    signal.setitimer(signal.ITIMER_PROF, cpu_s)  # its signal ends the process, even inside a library's code
    try:
        return pickle.dumps(function(*args))
    except RequestError as error:
        return pickle.dumps(error)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_DATA, (most, most))


if __name__ == "__main__":
    answers = os.dup(1)
    os.dup2(2, 1)  # whatever a library prints must not be taken for an answer
    serve(Connection(0, writable=False), Connection(answers, readable=False))
