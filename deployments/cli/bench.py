"""Measures any OpenAI-compatible server on fixed workloads."""

import asyncio
import random
import statistics
import time
from dataclasses import dataclass
from itertools import pairwise

import aiohttp
import msgspec


@dataclass(frozen=True)
class Workload:
    clients: int
    shared_prefix: int  # sent once beforehand, so that a server can have it cached
    own_prompt: int
    output: int


WORKLOADS = {
    "solo": Workload(1, 0, 64, 128),
    "long": Workload(1, 0, 2048, 32),
    "crowd": Workload(16, 0, 128, 64),
    "agents": Workload(16, 1024, 32, 32),
}
# "document" runs only when it is named, since it needs a context that not every server has.
ALL_WORKLOADS = WORKLOADS | {"document": Workload(1, 0, 7500, 64)}
# The scripts in benchmarks/ also run "blip", whose time to first token is nearly all overhead.
WORKLOADS_BY_NAME = ALL_WORKLOADS | {"blip": Workload(1, 0, 1, 1)}
WARM_UP = Workload(2, 0, 32, 8)


@dataclass(frozen=True)
class Result:
    tokens_per_s: float  # output tokens over wall time, prefill included
    first_token_ms: float  # median over the clients
    between_tokens_ms: float  # median
    between_tokens_p99_ms: float


class BenchError(RuntimeError):
    pass


@dataclass(frozen=True)
class Bench:
    session: aiohttp.ClientSession
    api: str
    model: str
    token_ids: range

    async def run(self, workload: Workload) -> Result:
        # Unseeded, so that no run finds an earlier one's prompts in the server's cache.
        prefix = random.choices(self.token_ids, k=workload.shared_prefix)
        if prefix:
            await self._complete(prefix, 1)
        prompts = [prefix + random.choices(self.token_ids, k=workload.own_prompt) for _ in range(workload.clients)]
        began = time.perf_counter()
        streams = await asyncio.gather(*(self._complete(prompt, workload.output) for prompt in prompts))
        elapsed = time.perf_counter() - began
        gaps = sorted(later - earlier for arrivals in streams for earlier, later in pairwise(arrivals)) or [0.0]
        return Result(
            tokens_per_s=workload.clients * workload.output / elapsed,
            first_token_ms=1000 * statistics.median(arrivals[0] - began for arrivals in streams),
            between_tokens_ms=1000 * statistics.median(gaps),
            between_tokens_p99_ms=1000 * gaps[int(0.99 * len(gaps))],
        )

    async def _complete(self, prompt: list[int], tokens: int) -> list[float]:
        """Streams one completion, and returns the arrival time of each chunk."""
        body = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        arrivals = []
        reported_tokens = None
        async with self.session.post(f"{self.api}/completions", json=body) as response:
            await _check_status(response)
            async for line in response.content:
                if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
                    continue
                chunk = msgspec.json.decode(data)
                if "error" in chunk:
                    raise BenchError(f"the server failed during a stream: {chunk['error']}")
                if chunk.get("choices"):
                    arrivals.append(time.perf_counter())
                reported_tokens = (chunk.get("usage") or {}).get("completion_tokens", reported_tokens)
        received = len(arrivals) if reported_tokens is None else reported_tokens
        if received != tokens or not arrivals:
            raise BenchError(f"asked for {tokens} tokens and got {received}; the server must support ignore_eos")
        return arrivals


async def measure(
    url: str, workloads: list[str], repeats: int, model: str | None, token_ids: range, api_key: str | None
) -> dict[str, Result]:
    """Returns each workload's run with the median throughput."""
    api = url.rstrip("/").removesuffix("/v1") + "/v1"
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    # Some servers close a connection after a stream without saying so, so none is reused.
    connector = aiohttp.TCPConnector(force_close=True)
    timeout = aiohttp.ClientTimeout(sock_read=900)
    try:
        async with aiohttp.ClientSession(connector=connector, headers=headers, timeout=timeout) as session:
            bench = Bench(session, api, model or await _first_model(session, api), token_ids)
            await bench.run(WARM_UP)
            results = {}
            for name in workloads:
                runs = [await bench.run(WORKLOADS_BY_NAME[name]) for _ in range(repeats)]
                results[name] = sorted(runs, key=lambda run: run.tokens_per_s)[(repeats - 1) // 2]
            return results
    except aiohttp.ClientError as error:
        raise BenchError(f"no answer from {api}: {error}") from error


async def _first_model(session: aiohttp.ClientSession, api: str) -> str:
    async with session.get(f"{api}/models") as response:
        await _check_status(response)
        return str((await response.json())["data"][0]["id"])


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if not response.ok:
        raise BenchError(f"{response.url} answered {response.status}: {(await response.text())[:500]}")
