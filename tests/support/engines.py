"""Starts engines without Ray, and collects what they give."""

import json
import multiprocessing
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count

from engine_worker.compiler.targets import target_named
from engine_worker.config import EngineConfig
from engine_worker.coord import ShardCoord
from engine_worker.data import Data, Request, TokenData
from engine_worker.devices.cpu import CpuDevice
from engine_worker.engine import Engine
from engine_worker.engine.selection import start_engine
from engine_worker.executor.executor import Executor, Follower
from engine_worker.executor.model_runner import ModelRunner
from engine_worker.generation_config import GenerationConfig
from engine_worker.models.shard_model import split_model

_request_numbers = count()
# Followers are forked from a process that has imported TVM once, and has run nothing.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["engine_worker.engine.engine", "pytest"])


@dataclass
class Choice:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    finish_reason: str | None = None
    error: str | None = None
    prompt_logprobs: list = field(default_factory=list)


def request(prompt, **options):
    """`prompt` is a list of tokens, or of `Data`."""
    config = GenerationConfig(**{"temperature": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": True} | options)
    inputs = prompt if any(isinstance(each, Data) for each in prompt[:1]) else [TokenData(prompt)]
    return Request(f"r{next(_request_numbers)}", inputs, config)


def generate(engine, *requests):
    """Runs the requests together. Gives each one's list of choices."""
    answers = {each.id: [Choice() for _ in range(each.generation_config.n)] for each in requests}

    def collect(outputs):
        for output in outputs:
            if not output.is_last:
                for choice, delta in zip(answers[output.request_id], output.outputs, strict=True):
                    choice.tokens += delta.delta_token_ids
                    choice.logprobs += map(json.loads, delta.delta_logprob_json_strs or [])
                    choice.prompt_logprobs += map(json.loads, delta.prompt_logprob_json_strs)
                    choice.finish_reason = delta.finish_reason or choice.finish_reason
                    choice.error = delta.error or choice.error

    engine.request_stream_callback = collect
    for each in requests:
        engine.add_request(each)
    while not engine.empty():
        engine.step()
    return list(answers.values())


def generate_one(engine, prompt, **options):
    return generate(engine, request(prompt, **options))[0][0]


def metrics(engine):
    return engine.metrics()


def assert_matches_reference(engine, case):
    import pytest  # the GPU kit runs the rest of this module without it

    choice = generate_one(engine, case["prompt"], max_tokens=len(case["tokens"]), top_logprobs=10)
    assert choice.tokens == case["tokens"]
    for ours, expected in zip(choice.logprobs, case["top_logprobs"], strict=True):
        values = dict(ours["top_logprobs"])
        assert {token: values[token] for token, _ in expected} == pytest.approx(dict(expected), abs=0.01)


def create(model, recorder=None, device="cpu", **settings):
    config = EngineConfig(model=str(model), **settings)
    return Engine.create(config.model_dump_json(), device, lambda outputs: None, recorder).engine


def cpu(config):
    return CpuDevice(threads=2)


def _follow(config, coord, open_device, hosts, leader):
    runner = ModelRunner(config, coord, open_device(config), hosts=hosts)
    leader.send(runner.peer_info())
    runner.join(leader.recv())
    runner.load()
    follower = Follower(runner)
    leader.send((follower.address, runner.cache_capacity()))
    follower.run_forever()


@contextmanager
def group(model, stages=1, ranks=1, open_device=cpu, hosts=(), **settings):
    """Gives a function that makes an engine, with the limits it is passed, over shards in their own processes."""
    config = EngineConfig(model=str(model), pipeline_parallel_stages=stages, tensor_parallel_shards=ranks, **settings)
    config = config.model_copy(update={"cache_dir": config.cache_root})  # a follower has an older environment
    coords = [ShardCoord(stage, rank, stages, ranks) for stage in range(stages) for rank in range(ranks)]
    leader = next(coord for coord in coords if coord.is_leader)
    runner = ModelRunner(config, leader, open_device(config), hosts=hosts)
    followers, pipes = [], []
    try:
        for coord in coords:
            if coord != leader:
                ours, theirs = _processes.Pipe()
                arguments = config, coord, open_device, hosts, theirs
                followers.append(_processes.Process(target=_follow, args=arguments))
                followers[-1].start()
                theirs.close()
                pipes.append(ours)
        if pipes:
            peer_infos = [pipe.recv() for pipe in pipes]
            peer_infos.insert(leader.index, runner.peer_info())
            for pipe in pipes:
                pipe.send(peer_infos)
            runner.join(peer_infos)
        runner.load()
        loaded = [pipe.recv() for pipe in pipes]
        addresses, capacities = ([each[n] for each in loaded] for n in range(2))
        executor = Executor(runner, addresses, follower_capacities=capacities)

        def make_engine(**limits):
            return start_engine(EngineConfig.model_validate(config.model_dump() | limits), executor)

        yield make_engine
    finally:
        for follower in followers:
            follower.kill()
            follower.join()


def shards(config, stages=1, ranks=1, quantization="q8", target="avx2"):
    return split_model(config, stages, ranks, target_named(target).formats(quantization))
