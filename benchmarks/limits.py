"""Sends requests at each limit, and at ten times that, under a cap on time and on the memory of the ingress.

python -m benchmarks.limits
"""

import base64
import io
import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import typer
from PIL import Image

from tests.support import victims
from tests.support.servers import Server, shardserve_serve

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
MEMORY_CAP = 2 * 2**30  # beyond what the idle ingress has
TIME_CAP_S = 60
CHAT, COMPLETE, TOKENIZE = "/v1/chat/completions", "/v1/completions", "/tokenize"
HI = {"role": "user", "content": "Hi"}

Json = dict[str, Any]


@dataclass(frozen=True)
class Limit:
    most: int
    route: str
    body: Callable[[int], Json | str]


def completion(**fields: Any) -> Json:
    return {"prompt": "a", "max_tokens": 1} | fields


def chat(content: Any = "Hi", **fields: Any) -> Json:
    return {"messages": [HI | {"content": content}]} | fields


def in_schema(schema: Json) -> Json:
    return chat(max_tokens=1, response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}})


def calls(arguments: Json, count: int) -> Json:
    call = {"id": "1", "function": {"name": "f", "arguments": json.dumps(arguments)}}
    return {"messages": [HI, {"role": "assistant", "tool_calls": [call] * count}]}


def picture(width: int, height: int, kind: str = "PNG", size: int = 0) -> Json:
    """`size` pads the file."""
    Image.new("RGBA" if kind == "WEBP" else "1", (width, height)).save(
        file := io.BytesIO(), kind, lossless=True, method=0
    )
    url = f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue().ljust(size, bytes(1))).decode()}"
    return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}


def largest_picture(pixels: int) -> Json:
    """WebP takes the most memory to decode, but has no edge over 16,383."""
    part = picture(pixels // 8192, 8192, "WEBP") if pixels <= 2**26 else picture(pixels // 16384, 16384)
    return chat([part], max_tokens=1)


LIMITS = {
    "body": Limit(4 * 2**20, COMPLETE, lambda n: json.dumps(completion()).ljust(n)),
    "nesting": Limit(200, COMPLETE, lambda n: f'{{"prompt": "a", "metadata": {"[" * (n - 1)}{"]" * (n - 1)}}}'),
    "objects and arrays": Limit(100_000, COMPLETE, lambda n: completion(metadata=[[]] * (n - 2))),
    "the same in arguments": Limit(100_000, TOKENIZE, lambda n: calls({"a": [[]] * (n // 100 - 2)}, 100)),
    "n": Limit(32, COMPLETE, lambda n: completion(n=n)),
    "batch": Limit(256, COMPLETE, lambda n: completion(prompt=["a"] * n)),
    "stops": Limit(32, COMPLETE, lambda n: completion(stop=[f"{number:256}" for number in range(n)])),
    "stop": Limit(256, COMPLETE, lambda n: completion(stop="a" * n)),
    "stop ids": Limit(32, COMPLETE, lambda n: completion(stop_token_ids=[*range(n)])),
    "logit_bias": Limit(4096, COMPLETE, lambda n: completion(logit_bias=dict.fromkeys(range(n), 1))),
    "logprobs": Limit(20, COMPLETE, lambda n: completion(logprobs=n)),
    "cache_salt": Limit(1024, COMPLETE, lambda n: completion(cache_salt="a" * n)),
    "context": Limit(8191, COMPLETE, lambda n: completion(prompt=[7] * n)),
    "messages": Limit(4096, TOKENIZE, lambda n: {"messages": [HI] * n}),
    "parts": Limit(256, TOKENIZE, lambda n: chat([{"type": "text", "text": "a"}] * n)),
    "tools": Limit(
        256,
        CHAT,
        lambda n: chat(max_tokens=1, tools=[{"type": "function", "function": {"name": f"f{it}"}} for it in range(n)]),
    ),
    "schema objects": Limit(2000, CHAT, lambda n: in_schema({"properties": {f"k{it}": {} for it in range(n - 2)}})),
    "schema characters": Limit(200_000, CHAT, lambda n: in_schema({"description": "a" * (n - 100)})),
    "schema time": Limit(
        200, CHAT, lambda n: in_schema({"patternProperties": {f"^k{it}_.*": True for it in range(n)}})
    ),
    "tokenize": Limit(1_000_000, TOKENIZE, lambda n: {"prompt": "<a" * (n // 2), "return_token_strs": True}),
    "detokenize": Limit(1_000_000, "/detokenize", lambda n: {"tokens": [99] * n}),
    "images": Limit(256, TOKENIZE, lambda n: chat([picture(1, 1)] * n)),
    "image bytes": Limit(2**25, CHAT, lambda n: chat([picture(1, 1, size=n)], max_tokens=1)),
    "image edge": Limit(65535, CHAT, lambda n: chat([picture(n, 1)], max_tokens=1)),
    "image pixels": Limit(2**26, CHAT, largest_picture),
}


class Ingress:
    def __init__(self, server: Server) -> None:
        self._server = server
        (self._process,) = victims.find(server, "ingress")
        self._process.rlimit(psutil.RLIMIT_DATA, (self._process.memory_info().data + MEMORY_CAP,) * 2)

    def send(self, name: str, route: str, body: Json | str, copies: int = 1) -> set[int]:
        """Prints what it cost, and returns the statuses."""

        def post(_: int) -> tuple[int, str]:
            reply = self._server.post(route, data=content, timeout=TIME_CAP_S)
            return reply.status_code, "" if reply.ok else reply.text[:130]

        content = (body if isinstance(body, str) else json.dumps(body, separators=(",", ":"))).encode()
        Path(f"/proc/{self._process.pid}/clear_refs").write_text("5")  # resets the peak
        before, began = self._peak_mb(), time.monotonic()
        with ThreadPoolExecutor(copies) as pool:
            replies = dict(pool.map(post, range(copies)))
        print(f"{name}: {time.monotonic() - began:.2f} s, {self._peak_mb() - before} MB more, {replies}", flush=True)
        return set(replies)

    def _peak_mb(self) -> int:
        return int(Path(f"/proc/{self._process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) // 1000


def main(model: str = MODEL) -> None:
    failed = []
    with shardserve_serve(model, "--split-special-tokens", "--max-single-sequence-length", 8192) as server:
        server.wait_for_output("Press Ctrl-C")
        ingress = Ingress(server)
        for name, limit in LIMITS.items():
            at = ingress.send(f"{name} at {limit.most}", limit.route, limit.body(limit.most))
            past = ingress.send("  ten times that", limit.route, limit.body(10 * limit.most))
            failed += [name] * (at != {200} or not past <= {400, 413})
        # The limits on what requests hold together
        large = completion(metadata="a" * (4 * 2**20 - 100), max_tokens=200, ignore_eos=True)
        failed += ["text"] * (ingress.send("640 bodies of 4 MiB", COMPLETE, large, copies=640) != {200, 429})
        echoed = completion(prompt=[[7] * 8000] * 240, echo=True, logprobs=20)
        failed += ["echo"] * (ingress.send("40 million echoed logprobs", COMPLETE, echoed) != {400})
        assert victims.answer(server)
    print("Failed:", failed or "none")
    raise typer.Exit(bool(failed))


if __name__ == "__main__":
    typer.run(main)
