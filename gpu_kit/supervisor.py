"""Runs each stage in a process of its own, so that a crash or a hang costs only that stage."""

import os
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from gpu_kit import results
from gpu_kit.tools import find_tool

GRACE_S = 2  # for a process to die
LEAST_S = 5  # no stage starts with less


@dataclass(frozen=True)
class Stage:
    name: str
    command: Sequence[str]
    budget_s: float
    environment: dict[str, str] = field(default_factory=dict)


def run_stages(stages: Sequence[Stage], path: Path, total_s: float) -> None:
    """A stage has its own budget, or more if the time that is left exceeds the budgets that are left."""
    deadline = time.monotonic() + total_s
    for number, stage in enumerate(stages):
        began = time.monotonic()
        left = deadline - began
        share = left * stage.budget_s / sum(each.budget_s for each in stages[number:])
        try:
            if left < LEAST_S:
                raise results.Unavailable("no time was left")
            outcome, output = _run(stage, path, min(left, max(stage.budget_s, share)))
        except results.Unavailable as reason:
            results.append(path, {"stage": stage.name, "kind": "skipped", "reason": str(reason)})
            outcome, output = "ended", ""
        except OSError as error:
            outcome, output = "did not start", str(error)
        seconds = round(time.monotonic() - began, 1)
        ending = {"outcome": outcome, "seconds": seconds, "output": results.shareable(output)}
        results.append(path, {"stage": stage.name, "kind": "stage", **ending})
        print(f"{stage.name}: {outcome} after {seconds} s", flush=True)


def _run(stage: Stage, path: Path, seconds: float) -> tuple[str, str]:
    command = [find_tool(stage.command[0]), *stage.command[1:]]
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch, TemporaryFile() as log:
        own = {results.FILE_VARIABLE: str(path), results.STAGE_VARIABLE: stage.name, "XDG_CACHE_HOME": scratch}
        environment = os.environ | own | {"PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"} | stage.environment
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=scratch, env=environment, process_group=0
        )
        try:
            status = process.wait(seconds)
            outcome = "ended" if status == 0 else f"exited with status {status}"
        except subprocess.TimeoutExpired:
            outcome = "ran out of time"
            _signal(process, signal.SIGABRT)  # Python prints where each thread is
        finally:
            _signal(process, signal.SIGKILL)
        log.seek(0)
        return outcome, log.read().decode(errors="replace")


def _signal(process: subprocess.Popen, number: int) -> None:
    """Its children get it too. A process that is stuck in the driver is left behind."""
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, number)
        process.wait(GRACE_S)
