"""Runs the real engine, in this process, on the measured model with random weights."""

import random
import statistics
import time
from collections import defaultdict
from itertools import pairwise
from typing import Any

from engine_worker.config import EngineConfig
from engine_worker.coord import ShardCoord
from engine_worker.data import Request, TokenData
from engine_worker.data.output import RequestOutput
from engine_worker.engine import Engine
from engine_worker.executor.executor import Executor
from engine_worker.generation_config import GenerationConfig
from engine_worker.kernels.parameters import size_in_bytes
from engine_worker.models.shard_model import ShardModel
from gpu_kit.contents import ROOT, Contents, measured_model
from gpu_kit.plan import Workload
from gpu_kit.results import attempt, check, record, require
from gpu_kit.stages.answers import SEGMENT, answer, require_same
from gpu_kit.stages.gpu import KitDevice
from gpu_kit.stages.random_weights import RandomRunner

SHORT_S = 1  # a workload that takes less is repeated
SHORT_RUNS = 3


def run(contents: Contents, quantization: str) -> None:
    began = time.perf_counter()
    config = EngineConfig(model=str(ROOT / measured_model(quantization)))
    runner = RandomRunner(config, ShardCoord(), KitDevice(config))
    runner.load()
    engine = Engine(config, Executor(runner))
    cache_tokens = engine.config.max_total_sequence_length
    record("start", format=quantization, seconds=round(time.perf_counter() - began, 2), cache_tokens=cache_tokens)

    with check("the same in a crowd"):  # it also warms up
        prompt = contents.prompt[: 2 * SEGMENT]
        alone = answer(engine, prompt)
        engine.reset()
        require_same(answer(engine, prompt, others=17), alone)
    for name, workload in contents.plan.workloads.items():
        with attempt(name):
            runs = [_measure(engine, runner.model, workload)]
            while len(runs) < min(SHORT_RUNS, contents.plan.repeats) and runs[0]["seconds"] < SHORT_S:
                runs.append(_measure(engine, runner.model, workload))
            median = sorted(runs, key=lambda each: each["seconds"])[len(runs) // 2]
            record("workload", format=quantization, name=name, runs=len(runs), **median)


def _measure(engine: Engine, model: ShardModel, workload: Workload) -> dict[str, Any]:
    engine.reset()
    draw, vocabulary = random.Random(0), range(model.config.vocab_size)
    prefix = draw.choices(vocabulary, k=workload.shared_prefix)
    if prefix:
        _generate(engine, [prefix], workload._replace(output=1))
    prompts = [prefix + draw.choices(vocabulary, k=workload.own_prompt) for _ in range(workload.clients)]
    streams = _generate(engine, prompts, workload)
    seconds = max(arrivals[-1] for arrivals in streams)

    # Decoding is timed while every stream does it and none prefills.
    start, stop = max(arrivals[0] for arrivals in streams), min(arrivals[-1] for arrivals in streams)
    gaps = [later - earlier for earlier, later in pairwise(streams[-1]) if start <= earlier and later <= stop]
    step = statistics.median(gaps) if gaps else None
    generated = sum(arrival <= (start + stop) / 2 for arrivals in streams for arrival in arrivals)
    tokens = workload.shared_prefix + workload.clients * workload.own_prompt + generated
    embedding = 0 if model.config.tie_word_embeddings else size_in_bytes(model.parameters[0])  # of which it reads rows
    step_bytes = model.weight_bytes - embedding + tokens * model.cache_bytes_per_token
    return {
        "seconds": round(seconds, 4),
        "tokens_per_s": round(workload.clients * workload.output / seconds, 1),
        "first_token_ms": round(1000 * statistics.median(arrivals[0] for arrivals in streams), 1),
        "decode_step_ms": step and round(1000 * step, 3),
        "decode_gb_per_s": step and round(step_bytes / step / 1e9, 6),
        "preemptions": engine.metrics()["preemptions"],
    }


def _generate(engine: Engine, prompts: list[list[int]], workload: Workload) -> list[list[float]]:
    """When each stream's tokens arrived, in seconds."""
    sampling = {"temperature": 0} if workload.top_p is None else {"top_p": workload.top_p}
    config = GenerationConfig.model_validate({"max_tokens": workload.output, "ignore_eos": True, "seed": 0} | sampling)
    arrivals: dict[str, list[float]] = defaultdict(list)

    def note(outputs: list[RequestOutput]) -> None:
        now = time.perf_counter() - began
        for output in outputs:
            arrivals[output.request_id] += [now] * len(output.choices[0].token_ids)

    engine.on_outputs = note
    began = time.perf_counter()
    for number, prompt in enumerate(prompts):
        engine.add_request(Request(str(number), [TokenData(prompt)], config))
    while not engine.empty():
        engine.step()
    require(all(len(each) == workload.output for each in arrivals.values()), "a stream ended early")
    return list(arrivals.values())
