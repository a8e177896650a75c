"""Checks the engine on a small random checkpoint: against the CPU's answers, and bit for bit against itself."""

import multiprocessing
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import runtime

from engine_worker.compiler.cubins import checked
from engine_worker.config import EngineConfig
from engine_worker.engine import Engine
from gpu_kit.contents import ROOT, Contents, checked_model
from gpu_kit.results import Unavailable, check, record, require
from gpu_kit.stages.gpu import KitDevice
from tests.support import engines, tiny

WINDOW = 64  # positions whose differences are averaged, so that a fault past some length is not diluted
SEGMENT = 256
ANSWER_TOKENS = 8
LIMITS = {"max_num_sequence": 32, "max_total_sequence_length": 8192}


def run(contents: Contents, quantization: str, ranks: str) -> None:
    if (gpus := checked(runtime.cudaGetDeviceCount())) < int(ranks):
        raise Unavailable(f"it needs {ranks} GPUs, and there is {gpus}")
    prompt = contents.prompt
    # The answer crosses the end of the prompt's last whole segment of keys.
    known = prompt[: len(prompt) // SEGMENT * SEGMENT - ANSWER_TOKENS // 2]

    with start(contents, quantization, int(ranks)) as make_engine:
        engine = make_engine()
        with check("agrees with the CPU"):
            _compare(engine, prompt, contents.cpu_logprobs[quantization], contents.tolerances[quantization])
        engine.reset()
        alone = answer(engine, known)
        with check("the same on a cache hit"):
            require_same(answer(engine, known), alone)
            require(engine.metrics()["prefill_tokens_sum"] < 2 * len(known), "the cache was not hit")
        with check("the same when the answer is prefilled"):
            scored = _prompt_logprobs(engine, known + alone.tokens)[-ANSWER_TOKENS:]
            require_same(scored, [each["logprob"] for each in alone.logprobs])
        with check("the same in a crowd"):
            engine.reset()
            require_same(answer(engine, known, others=17), alone)
        with check("the same in small chunks"):
            require_same(answer(make_engine(prefill_chunk_size=37), known, others=2), alone)
        with check("the same with speculation"):
            engine = make_engine(speculative_mode="ngram", spec_draft_length=3)
            require_same(answer(engine, known), alone)
            require(engine.metrics()["draft_tokens_sum"], "nothing was drafted")
    with check("the same without graphs"), start(contents, quantization, int(ranks), cuda_graphs=False) as make_engine:
        require_same(answer(make_engine(), known), alone)


def start(
    contents: Contents, quantization: str, ranks: int, **settings: Any
) -> AbstractContextManager[Callable[..., Engine]]:
    model = tiny.write_checkpoint(Path("checkpoint").resolve(), **contents.plan.checked_model)
    libraries = str(ROOT / checked_model(quantization, ranks))
    return engines.group(model, 1, ranks, _open_gpu, model_lib=libraries, **LIMITS, **settings)


def answer(engine: Engine, prompt: list[int], others: int = 0) -> Any:
    """The other requests are there before it, and still decode while it does."""
    crowd = [engines.request([n] * (1 + n % 3), max_tokens=2 * ANSWER_TOKENS) for n in range(others)]
    probe = engines.request(prompt, temperature=1.0, top_p=0.9, seed=7, max_tokens=ANSWER_TOKENS, top_logprobs=3)
    (choice,) = engines.generate(engine, *crowd, probe)[-1]
    require(choice.finish_reason == "length", f"the request ended with {choice.finish_reason}: {choice.error}")
    return choice


def require_same(ours: object, expected: object) -> None:
    require(ours == expected, f"{ours} differs from {expected}")


def _open_gpu(config: EngineConfig) -> KitDevice:
    """The second rank is in a child process."""
    return KitDevice(config, number=int(multiprocessing.parent_process() is not None))


def _prompt_logprobs(engine: Engine, prompt: list[int]) -> list[float]:
    choice = engines.generate_one(engine, prompt, max_tokens=1, prompt_logprobs=True)
    require(choice.error is None, choice.error)
    return [each["logprob"] for each in choice.prompt_logprobs]


def _compare(engine: Engine, prompt: list[int], expected: list[float], tolerance: float) -> None:
    differences = np.abs(np.subtract(_prompt_logprobs(engine, prompt), expected))
    means = [float(each.mean()) for each in np.array_split(differences, len(differences) // WINDOW)]
    record("agreement", mean_differences=means, tolerance=tolerance)
    require(np.max(means) < tolerance, f"logprobs differ by {np.max(means):.2g} on average, and {tolerance} is allowed")
