"""A batch's throughput against the engine's in process, and its memory against its length.

python benchmarks/batch.py speed HuggingFaceTB/SmolLM2-360M-Instruct
python benchmarks/batch.py memory TINY_MODEL
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import typer

from deployments.batch import replica
from deployments.batch.job import Job
from deployments.frontend.input_processor import InputProcessor
from deployments.protocols.openai.requests import ChatRequest
from deployments.settings.serve import ServeSettings
from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.engine import Engine
from engine_worker.executor.local_group import local_executor

WORDS = ["river", "stone", "market", "winter", "letter", "garden", "engine", "doctor", "window", "music", "island"]

app = typer.Typer(add_completion=False)


def chats(count: int, longest: int) -> Iterator[dict[str, Any]]:
    """Sampled answers of unequal lengths, so that a barrier between lines would show."""
    chance = random.Random(0)
    for seed in range(count):
        messages = [{"role": "user", "content": " ".join(chance.choices(WORDS, k=chance.randint(5, 15)))}]
        yield {"messages": messages, "seed": seed, "max_tokens": chance.randint(1, longest), "ignore_eos": True}


def write_batch(path: Path, bodies: Iterator[dict[str, Any]]) -> Path:
    with path.open("w") as file:
        for number, body in enumerate(bodies):
            line = {"custom_id": str(number), "method": "POST", "url": "/v1/chat/completions", "body": body}
            print(json.dumps(line), file=file)
    return path


def engine_turn(settings: ServeSettings, source: Path) -> tuple[int, float]:
    """Tokens and seconds. The requests are tokenized beforehand, and the answers never become text."""
    config, outputs = settings.engine_config(), []
    engine = Engine(config, local_executor(config, settings.device, None), None)
    engine.on_outputs = outputs.extend
    inputs, context = InputProcessor(find_checkpoint(config)), engine.config.max_single_sequence_length
    bodies = [ChatRequest.from_fields(json.loads(line)["body"]) for line in source.read_text().splitlines()]
    requests = [inputs.prepare(str(n), body.to_request(), context)[0].request for n, body in enumerate(bodies)]
    began = time.monotonic()
    for request in requests:
        engine.add_request(request)
    while not engine.empty():
        engine.step()
    seconds = time.monotonic() - began
    return sum(len(choice.token_ids) for output in outputs for choice in output.choices), seconds


def batch_turn(settings: ServeSettings, source: Path) -> tuple[int, float]:
    """Tokens and seconds, from opening the input to closing the output, less the loading of the model."""

    def load(settings: ServeSettings) -> replica.Replica:
        nonlocal began
        paused, loaded = time.monotonic(), real(settings)
        began += time.monotonic() - paused
        return loaded

    target, real, began = source.with_name("out.jsonl"), replica.Replica, time.monotonic()
    with patch.object(replica, "Replica", load), Job.open(settings, source, target) as job:
        for _ in job.run():
            pass
    seconds, lines = time.monotonic() - began, target.read_bytes().splitlines()
    target.unlink()
    return sum(json.loads(line)["response"]["body"]["usage"]["completion_tokens"] for line in lines), seconds


@app.command()
def speed(model: str, lines: int = 320, longest: int = 48, turns: int = 3, device: str = "auto") -> None:
    """Each turn has a new engine, and the two take turns to go first."""
    settings = ServeSettings(model=model, device=device).pinned()
    totals, counts = {engine_turn: 0.0, batch_turn: 0.0}, set()
    with tempfile.TemporaryDirectory() as folder:
        source = write_batch(Path(folder, "in.jsonl"), chats(lines, longest))
        for turn in range(turns):
            for take in list(totals)[:: -1 if turn % 2 else 1]:
                tokens, seconds = take(settings, source)
                totals[take] += seconds
                counts.add(tokens)
                print(f"{take.__name__}: {tokens} tokens in {seconds:.1f} s, {tokens / seconds:.1f} a second")
    assert len(counts) == 1, "the turns did unequal work"
    print(f"The batch has {totals[engine_turn] / totals[batch_turn]:.3f} of the engine's throughput.")


@app.command()
def memory(model: str, lines: list[int] = (1000, 10_000, 50_000), replicas: int = 1) -> None:
    """The peak of the command's own process. The KV cache is small, since it takes memory only as it fills."""
    for count in lines:
        with tempfile.TemporaryDirectory() as folder:
            source = write_batch(Path(folder, "in.jsonl"), chats(count, 2))
            command = [Path(sys.executable).with_name("shardserve"), "batch", model, source, Path(folder, "out.jsonl")]
            flags = ["--max-total-sequence-length", "8192", "--replicas", str(replicas)]
            process, peak = psutil.Popen([*command, *flags], stderr=subprocess.DEVNULL), 0
            while process.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    peak = max(peak, process.memory_info().rss)
                time.sleep(0.1)
        assert process.returncode == 0, "the batch failed"
        print(f"{count} lines: {peak / 1e6:.0f} MB", flush=True)


if __name__ == "__main__":
    app()
