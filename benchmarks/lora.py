"""The speed of `crowd` with its 16 clients on 8 adapters of rank 16, over that of an engine without adapters.

python benchmarks/lora.py HuggingFaceTB/SmolLM2-360M-Instruct [ROUNDS] [DEVICE] [QUANTIZATION]

The adapters have random weights for every matrix of attention and of the MLP. The engines take turns in each round.
"""

import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from deployments import AsyncMLCEngine
from deployments.cli.bench import WARM_UP, WORKLOADS, Workload
from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.config import EngineConfig
from engine_worker.models.shard_model import split_model
from engine_worker.quantization.formats import Formats

ADAPTERS, RANK = 8, 16


def write_adapter(folder: Path, model: str, seed: int) -> Path:
    (whole,) = split_model(find_checkpoint(EngineConfig(model=model)).model, 1, 1, Formats("q8"))
    draw, weights = np.random.default_rng(seed).standard_normal, {}
    for each in (each for block in whole.all_blocks for matrix in block.adaptable for each in matrix.slices):
        name, (outputs, inputs) = f"base_model.model.{each.name.removesuffix('.weight')}", each.shape
        weights[f"{name}.lora_A.weight"] = draw((RANK, inputs), np.float32) * inputs**-0.5
        weights[f"{name}.lora_B.weight"] = draw((outputs, RANK), np.float32) * 0.01
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))
    return folder


async def tokens_per_s(engine: AsyncMLCEngine, models: list[str | None], workload: Workload) -> float:
    options = {"max_tokens": workload.output, "temperature": 0, "ignore_eos": True}
    prompts = [random.choices(range(1000, 32000), k=workload.own_prompt) for _ in models]
    began = time.perf_counter()
    pairs = zip(models, prompts, strict=True)
    await asyncio.gather(*(engine.completions.create(model=name, prompt=prompt, **options) for name, prompt in pairs))
    return len(models) * workload.output / (time.perf_counter() - began)


async def main(model: str, rounds: str = "7", device: str = "auto", quantization: str | None = None) -> None:
    def start(**settings: object) -> AsyncMLCEngine:
        config = EngineConfig(quantization=quantization, max_total_sequence_length=8192, **settings)
        return AsyncMLCEngine(model, device, mode="server", engine_config=config)

    plain, adapted = start(), start(enable_lora=True, max_loras=ADAPTERS, max_lora_rank=RANK)
    crowd = WORKLOADS["crowd"]
    setups = {
        "without adapters": (plain, [None] * crowd.clients),
        "on 8 adapters": (adapted, [str(number % ADAPTERS) for number in range(crowd.clients)]),
        "on the base, beside adapters": (adapted, [None] * crowd.clients),
    }
    speeds: dict[str, list[float]] = {name: [] for name in setups}
    with tempfile.TemporaryDirectory() as folder:
        for number in range(ADAPTERS):
            adapted.load_lora_adapter(str(number), write_adapter(Path(folder, str(number)), model, number))
        for setup in setups.values():
            await tokens_per_s(*setup, WARM_UP)
        for _ in range(int(rounds)):
            for name, setup in setups.items():
                speeds[name].append(await tokens_per_s(*setup, crowd))
    for name, own in speeds.items():
        ratios = [round(ours / theirs, 3) for ours, theirs in zip(own, speeds["without adapters"], strict=True)]
        figures = {"tokens_per_s": round(statistics.median(own), 1), "speed": statistics.median(ratios)}
        print(json.dumps({"clients": name} | figures | {"range": [min(ratios), max(ratios)]}), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
