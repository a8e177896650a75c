"""What recording adds to a decode step. One engine takes pairs of steps, one with tracing and one without.

python benchmarks/trace_cost.py HuggingFaceTB/SmolLM2-135M-Instruct [DEVICE]
"""

import json
import random
import statistics
import sys
import time
import uuid

from engine_worker.config import EngineConfig
from engine_worker.data import Request, TokenData
from engine_worker.engine import Engine
from engine_worker.executor.local_group import local_executor
from engine_worker.executor.model_runner import ModelRunner
from engine_worker.executor.step_trace import StepTrace
from engine_worker.generation_config import GenerationConfig
from engine_worker.trace import EventTraceRecorder
from engine_worker.trace.recorder import MAX_DEFERRED
from engine_worker.trace.records import StepRecord

RUNS_BY_SEQUENCES = {1: 200, 16: 50, 64: 8}
RUN = MAX_DEFERRED  # pairs, whose records are written together


class Stopwatch:
    """Stands in for a `StepTrace`, and adds up the time spent in it. This resolves what the pairs cannot."""

    def __init__(self, trace: StepTrace) -> None:
        self.seconds = 0.0
        for name in ("begin", "enter", "enter_forward", "end", "collect"):
            setattr(self, name, self._timed(getattr(trace, name)))

    def _timed(self, method):
        def timed(*arguments):
            began = time.perf_counter()
            method(*arguments)
            self.seconds += time.perf_counter() - began

        return timed


def start_decoding(engine: Engine, sequences: int) -> None:
    engine.reset()
    config, decoding = GenerationConfig(temperature=0, max_tokens=1000, ignore_eos=True), set()
    engine.request_stream_callback = lambda outputs: decoding.update(output.request_id for output in outputs)
    for _ in range(sequences):
        engine.add_request(Request(f"chatcmpl-{uuid.uuid4().hex}", [TokenData([random.randrange(1000, 9000)])], config))
    while len(decoding) < sequences:
        engine.step()


def measure(
    engine: Engine, runner: ModelRunner, recorder: EventTraceRecorder, sequences: int, runs: int
) -> dict[str, object]:
    traces = [Stopwatch(StepTrace(each, runner.device)) for each in (None, recorder)]
    steps, inside = ([], []), []
    for _ in range(runs):
        # Short sequences make the fastest steps, of which recording is the largest share.
        runner.trace = traces[0]
        start_decoding(engine, sequences)
        took, traces[1].seconds = [0.0, 0.0], 0
        for is_on in [each for _ in range(RUN) for each in random.sample([0, 1], 2)]:
            runner.trace, began = traces[is_on], time.perf_counter()
            engine.step()
            took[is_on] += time.perf_counter() - began
        for means, seconds in zip(steps, took, strict=True):
            means.append(seconds / RUN)
        inside.append(traces[1].seconds / RUN)
    step, differences = statistics.median(steps[0]), [on - off for off, on in zip(*steps, strict=True)]
    medians = sorted(statistics.median(random.choices(differences, k=runs)) for _ in range(1000))
    return {
        "sequences": sequences,
        "step_ms": round(1000 * step, 2),
        "recording_us": round(1e6 * statistics.median(inside)),
        "recording_percent": round(100 * statistics.median(inside) / step, 2),
        "paired_percent": round(100 * statistics.median(differences) / step, 2),
        "paired_95_percent_interval": [round(100 * medians[at] / step, 2) for at in (25, 974)],
    }


def main(model: str, device: str = "auto") -> None:
    config = EngineConfig(model=model, max_num_sequence=max(RUNS_BY_SEQUENCES), max_total_sequence_length=16384)
    executor = local_executor(config, device, None)
    engine, recorder = Engine(config, executor), EventTraceRecorder()
    while not recorder.steps.has_dropped:  # a full buffer also has to drop records
        recorder.steps.add(StepRecord(0, 0, 0, 0, 0, 0, [], []))
    for sequences, runs in RUNS_BY_SEQUENCES.items():
        print(json.dumps(measure(engine, executor.runner, recorder, sequences, runs)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
