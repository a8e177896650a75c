"""Kills a server's processes, and checks that it recovers with the same answers, or exits with the cause.

python -m benchmarks.chaos {shards,services,start-up,pause}
"""

import json
import random
import statistics
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, chdir, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import combinations, cycle, islice, product
from pathlib import Path
from signal import SIGKILL, SIGSTOP
from typing import Any

import psutil
import typer

from deployments.launch.private_ray import fast_proxy_settings, free_port
from tests.support import victims
from tests.support.clusters import Nodes, several_nodes
from tests.support.servers import BIN, START_TIMEOUT_S, Server, running, shardserve_serve, shared, wait_until

Json = dict[str, Any]

app = typer.Typer(add_completion=False)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYOUT = ["--tensor-parallel-shards", 2, "--cpus-per-shard", 1, "--max-total-sequence-length", 8192]
# A helper is a child process of the ingress, and the manager is Serve's actor for HAProxy.
ROLES = ["shard", "group", "controller", "helper", "ingress", "haproxy", "manager"]
OUTLIVED_BY_STREAMS = {"shard", "group", "controller"}
ENDLESS_LIST = {"type": "array", "items": {"enum": ["river", "hill", "town"]}, "minItems": 500}
VARIATIONS = [
    {"temperature": 0},
    {"n": 2},
    {"frequency_penalty": 0.5, "presence_penalty": 0.5, "repetition_penalty": 1.1},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "places", "schema": ENDLESS_LIST}}},
]
EVENTS_BETWEEN_KILLS = 20  # of each stream, for it to be well under way


@dataclass(frozen=True)
class Pause:
    """Of one stream."""

    until_resumed_s: float  # from the kill until another engine had the request
    prefill_s: float  # from then until the next token


class Crowd:
    """Clients that each send their own request again and again."""

    def __init__(self, server: Server, streams: int, tokens: int) -> None:
        self._server, self._stopping = server, threading.Event()
        common = {"temperature": 1, "max_tokens": tokens, "ignore_eos": True, "logprobs": True, "top_logprobs": 2}
        common |= {"stream": True, "stream_options": {"include_usage": True}}
        self._bodies = [
            common | {"messages": [{"role": "user", "content": f"Tell story {seed}."}], "seed": seed} | variation
            for seed, variation in enumerate(islice(cycle(VARIATIONS), streams))
        ]
        self.arrivals: dict[str, list[float]] = defaultdict(list)  # by reply
        self.events = [0] * streams
        self.outcomes: list[str] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        """First takes the answers of a calm run."""
        with ThreadPoolExecutor(len(self._bodies)) as pool:
            calm = list(pool.map(self._stream, range(len(self._bodies))))
            assert all(calm), "a stream failed before any kill"
            clients = pool.map(self._repeat, range(len(calm)), calm)
            try:
                yield
            finally:
                self._stopping.set()
            list(clients)

    def wait_for_progress(self) -> None:
        goals = [count + EVENTS_BETWEEN_KILLS for count in self.events]
        wait_until(lambda: all(count >= goal for count, goal in zip(self.events, goals, strict=True)), 120)

    def _repeat(self, client: int, calm: Json) -> None:
        while not self._stopping.is_set():
            answer = self._stream(client)
            self.outcomes.append("failed" if answer is None else "same" if answer == calm else "different")

    def _stream(self, client: int) -> Json | None:
        answer: Json = defaultdict(list)
        for line in self._server.post("/v1/chat/completions", self._bodies[client], stream=True).iter_lines(None):
            if line.startswith(b"data: {"):
                if "error" in (event := json.loads(line.removeprefix(b"data: "))):
                    return None
                self.arrivals[event["id"]].append(time.time())
                self.events[client] += 1
                for choice in event["choices"]:
                    answer[str(choice["index"])].append(choice)
                if usage := event.get("usage"):  # what is cached differs between any two runs
                    answer["usage"] = usage["prompt_tokens"], usage["completion_tokens"]
        return answer if "usage" in answer else None


def kill_shard(worker: Json) -> None:
    psutil.Process(worker["pid"]).kill()


def strike(server: Server, crowd: Crowd, replicas: int, rank: int, kill: Callable[[Json], None]) -> list[Pause]:
    """Once every replica is serving, kills that rank of a busy one."""

    def busy_replicas() -> list[str]:
        metrics = server.post("/debug/dump_engine_metrics").json().get("metrics", {})
        reports = metrics.get("replicas", {"": metrics} if metrics else {})
        return [name for name in reports if reports[name]["running_sequences"] and len(reports) == replicas]

    wait_until(busy_replicas, 120)
    time.sleep(replicas > 1)  # for Serve to tell the ingress of the newest
    crowd.wait_for_progress()
    workers, replica = server.get("/debug/workers").json(), random.choice(wait_until(busy_replicas))
    victim = next(worker for worker in workers if replica in ("", worker["replica"]) and worker["rank"] == rank)
    killed_at = time.time()
    kill(victim)
    time.sleep(0.5)  # for what was already on its way
    crowd.wait_for_progress()
    pauses = {}
    for event in server.post("/debug/dump_event_trace").json():
        if event["name"].startswith("request added") and "~" in event["tid"] and (at := event["ts"] / 1e6) > killed_at:
            reply = event["tid"].partition("~")[0]
            if later := [arrival for arrival in crowd.arrivals[reply] if arrival > at]:
                pauses[reply] = Pause(at - killed_at, later[0] - at)
    return list(pauses.values())


def run(nodes: Nodes, model: str, replicas: int, targets: list[str], streams: int, tokens: int) -> bool:
    pauses: dict[str, list[Pause]] = defaultdict(list)
    with nodes.serve(model, "--replicas", replicas, *LAYOUT) as server:
        server.wait_for_output("Press Ctrl-C")
        with (crowd := Crowd(server, streams, tokens)).running():
            for victim in targets:
                kill = (lambda worker: nodes.kill(worker["node"])) if victim == "node" else kill_shard
                pauses[victim] += (seen := strike(server, crowd, replicas, int(victim == "follower"), kill))
                print(f"  killed a {victim}: {_summary(seen)}", flush=True)
                if victim == "node":
                    nodes.add(num_cpus=2)
        print(f"{replicas} replica(s): against a calm run, the streams were {dict(Counter(crowd.outcomes))}")
        for victim, seen in sorted(pauses.items()):
            print(f"  {targets.count(victim)} x {victim}: {_summary(seen)}", flush=True)
    return set(crowd.outcomes) == {"same"}


def _summary(pauses: list[Pause]) -> str:
    resumed, prefill = _spread([each.until_resumed_s for each in pauses]), _spread([each.prefill_s for each in pauses])
    return f"{len(pauses)} pauses, resumed {resumed}, prefill {prefill}"


def _spread(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.2f} s (at most {max(seconds):.2f})" if seconds else "unknown"


def _judge(server: Server, answer: object, calm: object) -> str:
    if answer is not None:
        return "recovered" if answer == calm else "CHANGED"
    cause = victims.error_line(server)
    return f"exited, {cause}" if cause and server.process.returncode else "EXITED WITHOUT A CAUSE"


def _finish(outcomes: list[str]) -> None:
    print(dict(Counter(outcome.partition(",")[0] for outcome in outcomes)))
    raise typer.Exit(any(outcome.isupper() for outcome in outcomes))


@app.command()
def shards(
    model: str = MODEL,
    replicas: list[int] | None = None,
    victim: list[str] | None = None,
    kills: int = 10,
    streams: int = 8,
    tokens: int = 200,
) -> None:
    """Kills a leader, a follower or a node under streams, on several Ray nodes, with two replicas and then with one."""
    passed = []
    for count in replicas or (2, 1):
        targets = list(islice(cycle(victim or ["leader", "follower", "node"]), kills))
        random.shuffle(targets)
        with several_nodes(fast_proxy_settings) as nodes:
            for cpus in (0, *[2] * (count + 1)):  # the head, and a node to spare
                nodes.add(num_cpus=cpus)
            passed.append(run(nodes, model, count, targets, streams, tokens))
    raise typer.Exit(0 if all(passed) else 1)


@app.command()
def services(
    model: str = MODEL, stop: bool = False, role: list[str] | None = None, first: int = 0, count: int = 1000
) -> None:
    """Kills each kind of process, and then each pair. With --stop, one or both get SIGSTOP instead."""
    strikes = [
        dict(zip(roles, signals, strict=True))
        for size in (1, 2)
        for roles in combinations(role or ROLES, size)
        for signals in product((SIGKILL, SIGSTOP), repeat=size)
        if (SIGSTOP in signals) == stop
    ]
    outcomes = []
    with shared(lambda: shardserve_serve(model, *LAYOUT, "--engine-wait-s", START_TIMEOUT_S)) as running_server:
        for number, signals in islice(enumerate(strikes), first, first + count):
            calm = wait_until(partial(victims.answer, server := running_server()))
            crowd = Crowd(server, streams=4, tokens=200)
            with crowd.running() if set(signals) <= OUTLIVED_BY_STREAMS else nullcontext():
                struck = victims.strike(server, **signals)
                began = time.monotonic()
                outcome = _judge(server, victims.wait_for_recovery(server, struck), calm)
                took = time.monotonic() - began
            outcomes.append(outcome if set(crowd.outcomes) <= {"same"} else "LOST OR CHANGED A STREAM")
            what = " and ".join(f"{signal.name} {role}" for role, signal in signals.items())
            print(f"{number}. {what}: {outcomes[-1]} after {took:.1f} s", flush=True)
    _finish(outcomes)


@app.command()
def start_up(model: str = MODEL, stop: bool = False, role: list[str] | None = None) -> None:
    """Starts a server for each kind of process, and kills or stops that process within a second of its appearing."""
    with shardserve_serve(model, *LAYOUT) as server:
        calm = victims.wait_for_recovery(server, [])
    outcomes = []
    for each in role or ROLES:
        with shardserve_serve(model, *LAYOUT) as server:
            # The request is for helpers that start only when they are needed.
            wait_until(lambda each=each: victims.find(server, each) or victims.answer(server), START_TIMEOUT_S)
            process = victims.find(server, each)[0]
            time.sleep(random.random())
            with suppress(psutil.NoSuchProcess):  # HAProxy may have been reloaded
                process.send_signal(SIGSTOP if stop else SIGKILL)
            began = time.monotonic()
            wait_until(lambda: "Press Ctrl-C" in server.output or server.process.poll() is not None, START_TIMEOUT_S)
            outcomes.append(_judge(server, victims.wait_for_recovery(server, []), calm))
            print(f"{each}: {outcomes[-1]} after {time.monotonic() - began:.1f} s", flush=True)
    _finish(outcomes)


@app.command()
def pause(baseline: Path, model: str = MODEL, kills: int = 4, calm_s: float = 15, streams: int = 8) -> None:
    """Compares the pause of streams on one replica with that under BASELINE, another build's `shardserve` command."""
    pauses: dict[str, list[Pause]] = defaultdict(list)
    outcomes = set()
    baseline = baseline.resolve()
    # Ray's workers import from their driver's working folder, so that must not be this checkout.
    with chdir(baseline.parent), ExitStack() as started:
        servers = {}
        for name, program in {"baseline": baseline, "this build": BIN / "shardserve"}.items():
            command = [program, "serve", model, *LAYOUT, "--device", "cpu", "--port", port := free_port()]
            servers[name] = started.enter_context(running(command, port, lambda folder: {}))
            servers[name].wait_for_output("Press Ctrl-C")
        for kill, (name, server) in product(range(kills), servers.items()):
            with (crowd := Crowd(server, streams, tokens=60)).running():
                pauses[name] += (seen := strike(server, crowd, 1, kill % 2, kill_shard))
            outcomes |= set(crowd.outcomes)
            print(f"{name}, rank {kill % 2}: {_summary(seen)}", flush=True)
            time.sleep(calm_s if name == "this build" else 0)  # its new spare would slow the baseline
    totals = {name: [each.until_resumed_s + each.prefill_s for each in seen] for name, seen in pauses.items()}
    old, new = map(statistics.median, totals.values())
    print(*(f"{name}: {_spread(seconds)}." for name, seconds in totals.items()), f"The ratio is {new / old:.2f}.")
    raise typer.Exit(0 if outcomes == {"same"} else 1)


if __name__ == "__main__":
    app()
