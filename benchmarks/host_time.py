"""The host's CPU time for a GPU's decode step, and how much of it the GPU must wait for.

python benchmarks/host_time.py [OTHER_CHECKOUT]

The engine runs on the CUDA simulator, with kernels skipped. The model has Llama 3 8B's layers and vocabulary, and is
otherwise tiny. Another checkout takes turns with this one, so that both meet the same load on the machine.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path

STREAMS, CONTEXT = 64, 2048
ROUNDS, STEPS = 15, 32  # whole pages, so that every round takes as many
SHAPE = {"vocab_size": 128256, "num_hidden_layers": 32, "max_position_embeddings": 8192}
CHECKOUT = Path(__file__).resolve().parent.parent


def start_decoding(model: str, is_traced: bool):
    import msgspec

    from engine_worker.data import Request, TokenData
    from engine_worker.engine import Engine
    from engine_worker.generation_config import GenerationConfig
    from engine_worker.trace import EventTraceRecorder

    import_module("engine_worker.devices.gpu")
    if sampler := sys.modules.get("engine_worker.devices.gpu_sampler"):  # an older checkout has none
        sampler.check_sampler = lambda *arguments: None  # skipped kernels would fail it

    settings = {"model": model, "quantization": "q0bf16", "prefill_chunk_size": 2048}
    settings["max_total_sequence_length"] = STREAMS * 2 * CONTEXT
    engine = Engine.create(json.dumps(settings), "cuda", print, EventTraceRecorder() if is_traced else None).engine
    decoding: set[str] = set()
    engine.on_outputs = lambda outputs: decoding.update(output.request_id for output in outputs)
    for seed in range(STREAMS):
        prompt = random.Random(seed).choices(range(SHAPE["vocab_size"]), k=CONTEXT - ROUNDS * STEPS // 2)
        config = GenerationConfig(temperature=0.7, top_p=0.9, seed=seed, ignore_eos=True)
        engine.add_request(Request(f"chatcmpl-{seed:032}", [TokenData(prompt)], config))
    while len(decoding) < STREAMS:
        engine.step()
    engine.on_outputs = msgspec.msgpack.encode  # as a server's leader does
    return engine


def exposed_share(engine) -> float:
    """The share of the time in which the host has waited for every forward pass, and has not yet given the next."""
    from tests import cudasim

    with cudasim.record() as calls:
        for _ in range(STEPS):
            engine.step()
    launches = [call.time_ns for call in calls if call.api == "cudaGraphLaunch"]
    exposed, drained_at, is_marked = 0, None, False
    for call in (call for call in calls if launches[0] < call.time_ns <= launches[-1]):
        if call.api == "cudaGraphLaunch":
            exposed += call.time_ns - (drained_at or call.time_ns)
            drained_at, is_marked = None, False
        elif call.api == "cudaEventRecord":
            is_marked = True
        elif call.waits and (is_marked or call.api != "cudaEventSynchronize"):  # an older event is ahead of the pass
            drained_at = drained_at or call.time_ns
    return exposed / (launches[-1] - launches[0])


def work(checkout: str, model: str, tracing: str) -> None:
    """Answers each line with the microseconds of a step, and the end of the input with the exposed share."""

    class InCheckout:  # an editable install would win over `sys.path`
        @staticmethod
        def find_spec(name, path=None, target=None):
            return PathFinder.find_spec(name, path or [checkout]) if name.startswith("engine_worker") else None

    from tests import cudasim

    sys.meta_path.insert(0, InCheckout)
    cudasim.install()
    cudasim.configure(skip_kernels=True, memory_bytes=80 << 30)
    engine = start_decoding(model, tracing == "on")
    print(flush=True)
    for _ in sys.stdin:
        began = time.thread_time()
        for _ in range(STEPS):
            engine.step()
        print(1e6 * (time.thread_time() - began) / STEPS, flush=True)
    assert engine.metrics()["running_sequences"] == STREAMS
    print(exposed_share(engine))


def compare(checkouts: list[Path], model: Path, tracing: str) -> None:
    with ExitStack() as stack:
        workers = []
        for checkout in checkouts:
            command = [sys.executable, __file__, "--work", str(checkout), str(model), tracing]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
            worker = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(CHECKOUT)}, **pipes)
            workers.append(stack.enter_context(worker))
            worker.stdout.readline()
        times: list[list[float]] = [[] for _ in workers]
        for _ in range(ROUNDS):
            for worker, own in zip(workers, times, strict=True):
                worker.stdin.write("\n")
                own.append(float(worker.stdout.readline()))
        for checkout, worker, own in zip(checkouts, workers, times, strict=True):
            step, share = statistics.median(own), float(worker.communicate()[0])
            print(f"tracing {tracing}, {checkout}: {step:.0f} µs a step; the GPU waits for {share:.0%} of it")
    for other in times[1:]:
        low, middle, high = statistics.quantiles(ours / theirs for ours, theirs in zip(times[0], other, strict=True))
        print(f"tracing {tracing}, ratio: {middle:.2f} (quartiles of the rounds {low:.2f} to {high:.2f})")


def main(*others: str) -> None:
    from tests.support import tiny

    with tempfile.TemporaryDirectory() as folder:
        model = tiny.write_checkpoint(Path(folder), **SHAPE)
        for tracing in ("on", "off"):
            compare([CHECKOUT, *(Path(other).resolve() for other in others)], model, tracing)


if __name__ == "__main__":
    work(*sys.argv[2:]) if sys.argv[1:2] == ["--work"] else main(*sys.argv[1:])
