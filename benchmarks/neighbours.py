"""What heavy clients cost a light one, and how two busy tenants share the tokens.

python -m benchmarks.neighbours latency
python -m benchmarks.neighbours latency --model HuggingFaceTB/SmolVLM-256M-Instruct --heavy picture
python -m benchmarks.neighbours weights

In `latency` both clients are one tenant, which is the harder case. The heavy one has a process of its own.
"""

import base64
import http.client
import io
import json
import multiprocessing
import random
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import Any

import psutil
import typer
from PIL import Image

from tests.support.servers import Server, shardserve_serve, wait_until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HI = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "function": {"name": "now", "parameters": {"type": "object", "properties": {}}}}

Json = dict[str, Any]
app = typer.Typer()


def in_schema(schema: Json) -> Json:
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


def random_ids(count: int) -> list[int]:
    return random.choices(range(1000, 32000), k=count)


def slow_schema() -> Json:
    patterns = {f"^k{n}_{random.randrange(100)}.*": {} for n in range(1500)}  # never one that the server has judged
    return {"messages": HI} | in_schema({"type": "object", "patternProperties": patterns})


def largest_picture() -> Json:
    Image.new("RGBA", (8192, 8192)).save(file := io.BytesIO(), "WEBP", lossless=True, method=0)
    url = "data:image/webp;base64," + base64.b64encode(file.getvalue()).decode()
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}


@dataclass(frozen=True)
class Heavy:
    body: Callable[[], Json]
    at_once: int = 1
    patience_s: float = 1000  # after which it hangs up, and sends the next


HEAVY = {
    "batches": Heavy(lambda: {"prompt": ["a"] * 8, "n": 32, "max_tokens": 30000, "ignore_eos": True}, at_once=2),
    "prompt": Heavy(lambda: {"prompt": random_ids(8000), "max_tokens": 1}),
    "schemas": Heavy(slow_schema, at_once=2, patience_s=3),
    "lists": Heavy(lambda: {"messages": HI, "metadata": [()] * 1_390_000}),
    "logprobs": Heavy(lambda: {"messages": HI, "n": 32, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}),
    "pattern": Heavy(lambda: {"messages": HI, "n": 32} | in_schema({"type": "string", "pattern": "^.*a.{200}$"})),
    "picture": Heavy(lambda: largest_picture() | {"max_tokens": 1}),
}


def send_heavy(address: str, name: str, has_begun: Event) -> None:
    def send(_: int) -> None:
        for _ in range(1000):
            body = heavy.body()
            route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
            connection = http.client.HTTPConnection(address, timeout=heavy.patience_s)
            with closing(connection), suppress(TimeoutError):
                connection.request("POST", route, json.dumps(body, separators=(",", ":")).encode())
                has_begun.set()
                connection.getresponse().read()
            time.sleep(0.2)

    heavy = HEAVY[name]
    with ThreadPoolExecutor(heavy.at_once) as pool:
        list(pool.map(send, range(heavy.at_once)))


@contextmanager
def beside(server: Server, name: str) -> Iterator[None]:
    has_begun = multiprocessing.Event()
    client = multiprocessing.Process(target=send_heavy, args=(server.url.removeprefix("http://"), name, has_begun))
    client.start()
    try:
        assert has_begun.wait(120)
        time.sleep(1)
        yield
        assert client.is_alive(), "the heavy client has failed"
    finally:
        client.kill()
        client.join()
        wait_until(lambda: server.metrics()["running_sequences"] == 0)


def light_chats(server: Server, seconds: float) -> Json:
    """Plain, with a schema and with a tool, in turn. Each has a new question and a new schema."""
    waits, refused, memory, deadline = [], 0, 0, time.monotonic() + seconds
    while time.monotonic() < deadline:
        number = random.randrange(10**6)
        options = [{}, in_schema({"type": "integer", "maximum": number}), {"tools": [TOOL]}][len(waits) % 3]
        messages = [{"role": "user", "content": f"{number}: is that a large number?"}]
        body = {"messages": messages, "max_tokens": 4, "stream": True, "logprobs": True} | options
        began = time.perf_counter()
        with server.post("/v1/chat/completions", body, stream=True) as response:
            next(parts := response.iter_content(None))
            waits.append(1000 * (time.perf_counter() - began))
            refused += not response.ok or b'"error"' in b"".join(parts)
        if len(waits) % 8 == 1:
            memory = max(memory, _memory(server))
        time.sleep(random.uniform(0, 0.1))
    median, p95 = statistics.median(waits), statistics.quantiles(waits, n=20, method="inclusive")[-1]
    return {"chats": len(waits), "refused": refused, "median_ms": median, "p95_ms": p95, "memory_mb": memory / 1e6}


def _memory(server: Server) -> int:
    total = 0
    for process in server.descendants():
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


@app.command()
def latency(model: str = MODEL, heavy: list[str] = [*HEAVY][:-1], seconds: float = 25) -> None:
    """The light client's time to its first token, beside each heavy one in turn."""
    with shardserve_serve(model) as server:
        server.wait_for_output("Press Ctrl-C")
        light_chats(server, 2)
        calm = light_chats(server, seconds / 2)
        print("calm", {name: round(value) for name, value in calm.items()}, flush=True)
        for name in heavy:
            with beside(server, name):
                found = light_chats(server, seconds)
            ratio = f"p95 over calm: {found['p95_ms'] / calm['p95_ms']:.1f}"
            print(name, {name: round(value) for name, value in found.items()}, ratio, flush=True)


@app.command()
def weights(model: str = MODEL, seconds: float = 40, clients: int = 24) -> None:
    """Two tenants with weights 1 and 3 each have more clients than the engine has slots."""

    def keep_busy(tenant: str) -> int:
        tokens, headers = 0, {"Authorization": f"Bearer {tenant}"}
        while time.monotonic() < end:
            body = {"prompt": random_ids(32), "max_tokens": random.randint(16, 48), "ignore_eos": True}
            usage = server.post("/v1/completions", body, headers=headers).json()["usage"]
            tokens += usage["total_tokens"] * (begin < time.monotonic() < end)
        return tokens

    with tempfile.TemporaryDirectory() as folder:
        (keys := Path(folder, "keys.toml")).write_text('[one]\nkey = "one"\n[three]\nkey = "three"\nweight = 3')
        with shardserve_serve(model, "--keys-file", keys, "--max-num-sequence", 16) as server:
            server.wait_for_output("Press Ctrl-C")
            begin, tenants = time.monotonic() + 5, ["one", "three"] * clients
            end, tokens = begin + seconds, Counter[str]()
            with ThreadPoolExecutor(len(tenants)) as pool:
                for tenant, count in zip(tenants, pool.map(keep_busy, tenants), strict=True):
                    tokens[tenant] += count
    print(dict(tokens), f"ratio: {tokens['three'] / tokens['one']:.2f}")


if __name__ == "__main__":
    app()
