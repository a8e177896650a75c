"""Overloads a server with clients of whom a third hang up, and checks that nothing is left behind.

python -m benchmarks.soak

Unless a model is named it serves a tiny one, with which the time goes into the server and not into the kernels.
"""

import asyncio
import random
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import aiohttp
import psutil
import typer

from tests.support import tiny
from tests.support.servers import Server, metric, shardserve_serve, wait_until

RUNNING = QUEUED = 8
OVERLOAD = 10
TOKENS = 96
SAMPLES = 5
WATCHED = {"ingress": ":Ingress", "group": ":EngineGroup", "shard": "ray::Shard", "proxy": "haproxy"}
PROBES = {"/health": "GET", "/metrics": "GET", "/debug/trace": "GET", "/debug/dump_event_trace": "POST"}
ALLOWED_GROWTH = 0.02  # in the second half, by when the traces and the KV cache have filled


class Soak:
    def __init__(self, server: Server, session: aiohttp.ClientSession, requests: int) -> None:
        self._server, self._session, self._requests = server, session, requests
        self.outcomes: Counter[str] = Counter()
        self.memory: list[dict[str, float]] = []

    async def run(self) -> None:
        clients = asyncio.gather(*(self._client() for _ in range(OVERLOAD * (RUNNING + QUEUED))))
        for sample in range(1, SAMPLES + 1):
            while self._admitted < sample * self._requests // SAMPLES and not clients.done():
                await asyncio.sleep(0.1)
            self.memory.append(_megabytes(self._server))
            print(f"{self._admitted:5} requests: MB of", {name: round(size) for name, size in self.memory[-1].items()})
            if sample == SAMPLES // 2:
                await self._probe()
        await clients

    @property
    def _admitted(self) -> int:
        return self.outcomes.total() - self.outcomes["refused"]

    async def _client(self) -> None:
        await asyncio.sleep(random.random())
        while self._admitted < self._requests:
            outcome = await self._request(hangs_up=self.outcomes["abandoned"] * 3 <= self._admitted)
            self.outcomes[outcome] += 1
            if outcome == "refused":
                await asyncio.sleep(1)  # as Retry-After asks

    async def _request(self, hangs_up: bool) -> str:
        """A client that hangs up does so in the queue or in the middle of its answer."""
        body = {"prompt": tiny.random_tokens(random.randint(1, 100), random.getrandbits(16)), "ignore_eos": True}
        body |= {"max_tokens": 10 * TOKENS if hangs_up else TOKENS, "stream": hangs_up or random.random() < 0.5}
        async with self._session.post("/v1/completions", json=body) as response:
            if response.status != 200:
                return "refused" if response.status == 429 else "failed"
            if not hangs_up:
                return "finished" if b'"finish_reason":"length"' in await response.read() else "failed"
            for _ in range(random.choice([0, random.randrange(TOKENS)])):
                await response.content.readuntil(b"\n\n")
            response.close()
            return "abandoned"

    async def _probe(self) -> None:
        for path, method in PROBES.items():
            began = time.monotonic()
            async with self._session.request(method, path, raise_for_status=True) as response:
                size = len(await response.read())
            print(f"      {path} under load: {size / 1e6:.2f} MB in {time.monotonic() - began:.2f} s")


def _megabytes(server: Server) -> dict[str, float]:
    sizes: dict[str, float] = dict.fromkeys([*WATCHED, "all"], 0)
    for process in server.descendants():
        with suppress(psutil.NoSuchProcess):
            title, size = "".join(process.cmdline()[:1]), process.memory_info().rss / 1e6
            for name in ("all", *(name for name, part in WATCHED.items() if part in title)):
                sizes[name] += size
    return sizes


async def _soak(server: Server, requests: int) -> Soak:
    async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as session:
        await (soak := Soak(server, session, requests)).run()
    return soak


def main(model: str | None = None, requests: int = 2000) -> None:
    """Only the requests that are admitted count."""
    limits = ["--max-num-sequence", RUNNING, "--max-queued-requests", QUEUED, "--max-total-sequence-length", 4096]
    with (
        tempfile.TemporaryDirectory() as folder,
        shardserve_serve(model or tiny.write_checkpoint(Path(folder)), *limits) as server,
    ):
        server.wait_for_output("Press Ctrl-C")
        soak = asyncio.run(_soak(server, requests))
        print(dict(soak.outcomes))
        for name in ("held_requests", "running_sequences", "waiting_sequences", "kv_pages_in_use"):
            wait_until(lambda name=name: metric(server.get("/metrics"), name) == [0], 5)
            print(name, 0)
    growth = soak.memory[-1]["all"] / soak.memory[SAMPLES // 2]["all"] - 1
    print(f"Memory grew by {growth:.1%} after the middle sample.")
    raise typer.Exit(1 if soak.outcomes["failed"] or growth > ALLOWED_GROWTH else 0)


if __name__ == "__main__":
    typer.run(main)
