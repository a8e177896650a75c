"""Perplexity of each quantization on a text file, and its ratio to that of the first.

python benchmarks/perplexity.py HuggingFaceTB/SmolLM2-360M-Instruct TEXT_FILE [QUANTIZATION...]

It scores the second half of each of the first eight windows of 512 tokens, as llama.cpp does.
"""

import math
import statistics
import sys
from pathlib import Path

import numpy as np

from engine_worker.config import EngineConfig
from engine_worker.coord import ShardCoord
from engine_worker.devices.cpu import CpuDevice
from engine_worker.devices.host import usable_cores
from engine_worker.executor.model_runner import ModelRunner
from engine_worker.quantization.formats import WEIGHT_TYPES
from engine_worker.sampling.sampler import scored
from engine_worker.scheduling.step import Chunk, Step, pages_for
from engine_worker.text.tokenizer import Tokenizer

WINDOW, WINDOWS = 512, 8


def perplexity(model: str, quantization: str, text: str) -> float:
    runner = ModelRunner(EngineConfig(model=model, quantization=quantization), ShardCoord(), CpuDevice(usable_cores()))
    runner.load()
    runner.allocate_cache(pages_for(WINDOW), WINDOW)
    tokens = Tokenizer(runner.checkpoint.folder).encode(text, add_special_tokens=True)
    pages, half, scores = list(range(pages_for(WINDOW))), WINDOW // 2, []
    for start in range(0, min(len(tokens) // WINDOW, WINDOWS) * WINDOW, WINDOW):
        window = tokens[start : start + WINDOW]
        (logits,) = runner.forward(Step([Chunk("", 0, window[:-1], pages, half - 1, is_decode=False)]))
        rows = zip(np.from_dlpack(logits), window[half + 1 :], strict=True)
        scores += [scored(row[: runner.checkpoint.model.vocab_size], token, 0).logprob for row, token in rows]
    return math.exp(-statistics.mean(scores))


def main(model: str, text_file: str, *quantizations: str) -> None:
    results = {name: perplexity(model, name, Path(text_file).read_text()) for name in quantizations or WEIGHT_TYPES}
    first = next(iter(results))
    for name, value in results.items():
        print(f"{name}: {value:.3f}, {value / results[first]:.4f} of {first}")


if __name__ == "__main__":
    main(*sys.argv[1:])
