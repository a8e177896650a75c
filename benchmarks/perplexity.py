"""Perplexity of each quantization on a text file, and its ratio to that of the first.

python benchmarks/perplexity.py HuggingFaceTB/SmolLM2-360M-Instruct TEXT_FILE [QUANTIZATION...] [--window 4096]

It scores the second half of each window in the first 4,096 tokens, as llama.cpp does.
`q8+int8` stands for q8 with that `kv_cache_dtype`.
"""

import math
import statistics
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from engine_worker.config import EngineConfig
from engine_worker.coord import ShardCoord
from engine_worker.devices.cpu import CpuDevice
from engine_worker.devices.host import usable_cores
from engine_worker.executor.model_runner import ModelRunner
from engine_worker.quantization.formats import WEIGHT_TYPES
from engine_worker.sampling.sampler import scored
from engine_worker.scheduling.step import Chunk, Step, pages_for
from engine_worker.text.tokenizer import Tokenizer

TOKENS, CHUNK = 4096, 256


def perplexity(model: str, formats: str, text: str, window: int) -> float:
    quantization, _, cache = formats.partition("+")
    config = EngineConfig(model=model, quantization=quantization, kv_cache_dtype=cache or None)
    runner = ModelRunner(config, ShardCoord(), CpuDevice(usable_cores()))
    runner.load()
    runner.allocate_cache(pages_for(window), window)
    tokens = Tokenizer(runner.checkpoint.folder).encode(text, add_special_tokens=True)[:TOKENS]
    pages, scores = list(range(pages_for(window))), []
    for first in range(0, len(tokens) - window + 1, window):
        own = tokens[first : first + window]
        for start in range(0, window, CHUNK):
            targets = own[start + 1 : start + CHUNK + 1]
            logit_rows = len(targets) if start >= window // 2 else 0
            chunk = Chunk("", start, own[start : start + len(targets)], pages, logit_rows, is_decode=False)
            rows = np.from_dlpack(runner.forward(Step([chunk]))[0])[:logit_rows, : runner.checkpoint.model.vocab_size]
            scores += [scored(row, token, 0).logprob for row, token in zip(rows, targets[:logit_rows], strict=True)]
    return math.exp(-statistics.mean(scores))


def main(
    model: str, text_file: Path, quantizations: Annotated[list[str] | None, typer.Argument()] = None, window: int = 512
) -> None:
    if window % (2 * CHUNK) or not 0 < window <= TOKENS:
        raise typer.BadParameter(f"the window must be a multiple of {2 * CHUNK}, up to {TOKENS}")
    results = {name: perplexity(model, name, text_file.read_text(), window) for name in quantizations or WEIGHT_TYPES}
    first = next(iter(results))
    for name, value in results.items():
        print(f"{name}: {value:.3f}, {value / results[first]:.4f} of {first}")


if __name__ == "__main__":
    typer.run(main)
