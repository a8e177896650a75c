"""Runs the workloads on several contenders in quick turns, and gives each one's ratio to the first.

python benchmarks/side_by_side.py \\
    'in process=python benchmarks/engine_in_process.py MODEL' 'served=shardserve serve MODEL --port {port}'

A command with `{port}` is a server. Any other answers each workload's name on its stdin with a line of JSON.
All stay loaded, and are suspended except in their turn, so a machine whose speed drifts treats them alike.
"""

import asyncio
import json
import shlex
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from typing import Annotated

import psutil
import typer

from deployments.cli.bench import ALL_WORKLOADS, BenchError, measure
from deployments.launch.private_ray import free_port

START_TIMEOUT_S = 600
SETTLE_S = 15  # a server may go on starting helpers and spares after it first answers
CATCH_UP_S = 0.5  # for the timers that came due while it was suspended


class Contender:
    def __init__(self, command: str) -> None:
        self.port = free_port() if "{port}" in command else None
        arguments = shlex.split(command.replace("{port}", str(self.port)))
        output = sys.stderr if self.port else subprocess.PIPE
        self.process = subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=output, text=True, bufsize=1)

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(BenchError):
                self.run("blip")
                return
            time.sleep(1)
        raise RuntimeError(f"{self.process.args} did not start")

    def run(self, workload: str) -> dict[str, float]:
        if self.port is None:
            print(workload, file=self.process.stdin)
            return json.loads(self.process.stdout.readline())
        results = asyncio.run(measure(f"http://127.0.0.1:{self.port}", [workload], 1, None, range(1000, 32000), None))
        return asdict(results[workload])

    def signal_all(self, number: signal.Signals) -> None:
        root = psutil.Process(self.process.pid)
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    @contextmanager
    def turn(self) -> Iterator[None]:
        self.signal_all(signal.SIGCONT)
        time.sleep(CATCH_UP_S)
        yield
        self.signal_all(signal.SIGSTOP)

    def take_turn(self, workload: str) -> dict[str, float]:
        with self.turn():
            return self.run(workload)


@contextmanager
def started(command: str, kind: type[Contender] = Contender) -> Iterator[Contender]:
    contender = kind(command)
    try:
        contender.wait_until_ready()
        time.sleep(SETTLE_S if contender.port else 0)
        contender.signal_all(signal.SIGSTOP)
        yield contender
    finally:
        if contender.process.poll() is None:
            contender.signal_all(signal.SIGCONT)
            contender.process.terminate()
        contender.process.wait()


def summary(runs: list[dict[str, float]], baseline: list[dict[str, float]]) -> dict[str, float]:
    ratios = [run["tokens_per_s"] / first["tokens_per_s"] for run, first in zip(runs, baseline, strict=True)]
    medians = {figure: statistics.median(run[figure] for run in runs) for figure in runs[0]}
    spread = {"ratio": statistics.median(ratios), "lowest_ratio": min(ratios), "highest_ratio": max(ratios)}
    return {figure: round(value, 2) for figure, value in (medians | spread).items()}


def main(
    contenders: Annotated[list[str], typer.Argument(metavar="NAME=COMMAND...")],
    workload: list[str] = [*ALL_WORKLOADS],  # noqa: B006  (Typer copies it)
    rounds: int = 5,
) -> None:
    with ExitStack() as stack:
        pairs = (contender.split("=", 1) for contender in contenders)
        running = {name: stack.enter_context(started(command)) for name, command in pairs}
        for each in workload:
            turns = [[contender.take_turn(each) for contender in running.values()] for _ in range(rounds)]
            by_contender = [list(runs) for runs in zip(*turns, strict=True)]
            for name, runs in zip(running, by_contender, strict=True):
                print(json.dumps({"workload": each, "name": name, **summary(runs, by_contender[0])}), flush=True)


if __name__ == "__main__":
    typer.run(main)
