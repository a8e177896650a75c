"""Races all-MiniLM-L6-v2 over HTTP against sentence-transformers and ONNX Runtime's int8 model, both in process.

python benchmarks/embeddings.py PYTHON

PYTHON has sentence-transformers and onnxruntime. Contenders take turns, and are suspended between them. Each peer runs
with its usual batch of 32 and with a batch of 8, which pads less. A ratio is the server's speed over that contender's.
`MLCEngine` takes turns too, which shows what HTTP and Ray add.
"""

import base64
import http.client
import json
import random
import re
import shlex
import statistics
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import typer
from side_by_side import START_TIMEOUT_S, Contender, started

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
QUERY = "how are shards replaced"
QUERIES = 30  # in a turn
HERE = Path(__file__).parent
PEER = str(HERE / "embeddings_peer.py")


class Embedder(Contender):
    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError, http.client.HTTPException, LookupError, ValueError):
                self.embed(passages(32))
                return
            time.sleep(1)
        raise RuntimeError(f"{self.process.args} did not start")

    def embed(self, texts: list[str]) -> tuple[float, list[float]]:
        """The seconds from texts to vectors, and the first vector. For the server, that includes the client's work."""
        if self.port is None:
            print(json.dumps(texts), file=self.process.stdin)
            return json.loads(self.process.stdout.readline())
        began = time.perf_counter()
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        body = {"input": texts, "encoding_format": "base64", "truncate_prompt_tokens": -1}
        connection.request("POST", "/v1/embeddings", json.dumps(body).encode())
        data = json.load(connection.getresponse())["data"]
        connection.close()
        vectors = [np.frombuffer(base64.b64decode(each["embedding"]), np.float32) for each in data]
        return time.perf_counter() - began, vectors[0].tolist()


def passages(count: int) -> list[str]:
    """Runs of 10 to 170 words from the docs."""
    text = " ".join(path.read_text() for path in sorted((HERE.parent / "docs").glob("*.md")))
    words = re.findall(r"(?<= )[A-Za-z]+[,.]?(?= )", text)
    draw = random.Random(0)
    starts = (draw.randrange(len(words) - 170) for _ in range(count))
    return [" ".join(words[start : start + draw.randint(10, 170)]) for start in starts]


def take_turn(contender: Embedder, texts: list[str]) -> tuple[float, float, list[float]]:
    with contender.turn():
        seconds, vector = contender.embed(texts)
        return seconds, statistics.median(contender.embed([QUERY])[0] for _ in range(QUERIES)), vector


def main(python: str, rounds: int = 5, count: int = 256, serve_options: str = "") -> None:
    server = shlex.join([str(Path(sys.executable).parent / "shardserve"), "serve", MODEL, "--device", "cpu"])
    commands = {"shardserve": f"{server} {serve_options} --port {{port}}"}
    for peer, model in (("sentence-transformers", MODEL), ("onnxruntime", ONNX_MODEL)):
        for batch in ("32", "8"):
            commands[f"{peer}, batch {batch}"] = shlex.join([python, PEER, peer, model, batch])
    commands["MLCEngine"] = shlex.join([sys.executable, PEER, "MLCEngine", MODEL, "0"])
    texts = passages(count)
    with ExitStack() as stack:
        running = [stack.enter_context(started(command, Embedder)) for command in commands.values()]
        turns = [[take_turn(contender, texts) for contender in running] for _ in range(rounds)]
    for number, name in enumerate(commands):
        ratios = [turn[number][0] / turn[0][0] for turn in turns]
        figures = {
            "passages_per_s": statistics.median(count / turn[number][0] for turn in turns),
            "ratio": statistics.median(ratios),
            "lowest_ratio": min(ratios),
            "highest_ratio": max(ratios),
            "query_ms": statistics.median(1000 * turn[number][1] for turn in turns),
        }
        rounded = {key: round(value, 2) for key, value in figures.items()}
        cosine = np.dot(turns[0][number][2], turns[0][1][2])  # to that of sentence-transformers
        print(json.dumps({"name": name, **rounded, "cosine": round(cosine, 4)}))


if __name__ == "__main__":
    typer.run(main)
