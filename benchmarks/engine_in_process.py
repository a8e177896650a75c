"""The workloads of `shardserve bench` on one engine in this process: the ceiling for what the server can reach.

python benchmarks/engine_in_process.py HuggingFaceTB/SmolLM2-360M-Instruct [DEVICE] [QUANTIZATION]
"""

import json
import random
import statistics
import sys
import time

from deployments.bench import WORKLOADS, Workload
from engine_worker.data import Request, TokenData
from engine_worker.engine import Engine
from engine_worker.generation_config import GenerationConfig


def generate(engine: Engine, prompts: list[list[int]], tokens: int) -> None:
    config = GenerationConfig(temperature=0, max_tokens=tokens, ignore_eos=True)
    for number, prompt in enumerate(prompts):
        engine.add_request(Request(str(number), [TokenData(prompt)], config))
    while not engine.empty():
        engine.step()


def tokens_per_s(engine: Engine, workload: Workload) -> float:
    vocabulary = range(1000, 32000)
    prefix = random.choices(vocabulary, k=workload.shared_prefix)
    if prefix:
        generate(engine, [prefix], 1)
    prompts = [prefix + random.choices(vocabulary, k=workload.own_prompt) for _ in range(workload.clients)]
    began = time.perf_counter()
    generate(engine, prompts, workload.output)
    return workload.clients * workload.output / (time.perf_counter() - began)


def main(model: str, device: str = "auto", quantization: str | None = None) -> None:
    engine = Engine.create(json.dumps({"model": model, "quantization": quantization}), device, lambda _: None).engine
    for name, workload in WORKLOADS.items():
        print(f"{name}: {statistics.median(tokens_per_s(engine, workload) for _ in range(3)):.1f} tokens/s")


if __name__ == "__main__":
    main(*sys.argv[1:])
