"""Functions that misbehave, for a helper process to run."""

import os
import signal
from pathlib import Path


def crash(*_):
    os.kill(os.getpid(), signal.SIGSEGV)


def spin(report=None):
    if report:
        Path(report).write_text(str(os.getpid()))
    while True:
        pass


def die_once(flag):
    if not Path(flag).exists():
        Path(flag).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return "survived"


def allocate(size):
    os.write(1, b"a library's chatter")
    return len(bytearray(size))
