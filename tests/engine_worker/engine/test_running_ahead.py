"""A GPU is given each step before the host has the tokens of the one before. That changes nothing but the waiting."""

import subprocess
import sys
import time
from unittest.mock import patch

import pytest
from cuda.bindings import runtime

from engine_worker.config import EngineConfig
from engine_worker.engine import Engine
from engine_worker.executor.executor import Executor
from engine_worker.executor.local_group import open_runners, run_local_group
from engine_worker.executor.step_trace import StepTrace
from engine_worker.trace import EventTraceRecorder
from engine_worker.trace.snapshot import TraceQuery, decode_step
from tests import cudasim
from tests.support import engines, tiny
from tests.support.servers import wait_until
from tests.support.sizes import cases

pytestmark = pytest.mark.cudasim

NARROW = {"logit_bias": dict.fromkeys(b"ab1,", 30)}  # so that stops are met
SAMPLED = {"temperature": 1, "seed": 5, "max_tokens": 28}
PROMPT = list(b"ab1,ba,11,ab1")  # a page fills up during decoding
OPTIONS = [
    {"top_p": 0.9, "top_logprobs": 2},
    {"max_tokens": 1},
    {"frequency_penalty": 0.5, "repetition_penalty": 1.3, "prompt_logprobs": True, **NARROW},
    {"grammar": "start: /[a-z]{7}[0-9]/"},
    {"stop_strs": ["1"], **NARROW},
    {"n": 2, "ignore_eos": False, "stop_token_ids": [ord(",")], **NARROW},
]
SETTINGS = {"quantization": "q0bf16", "mode": "local"}


def requests():
    failing = engines.request([1, tiny.POISON_TOKEN])
    return [failing, *(engines.request(PROMPT, **SAMPLED | options) for options in OPTIONS)]


def create(model, recorder=None):
    return engines.create(model, recorder, "cuda", **SETTINGS)


@pytest.mark.parametrize(("stages", "ranks"), cases([(1, 1), (1, 2), (2, 2), (3, 1)], (1, 1), (1, 2)))
def test_answers_are_those_of_an_engine_that_waits(poisoned_model, stages, ranks):
    with engines.group(poisoned_model, stages, ranks, cudasim.open_device, **SETTINGS) as make_engine:
        with patch("engine_worker.devices.gpu.GpuDevice.is_asynchronous", False):
            expected = engines.generate(make_engine(), *requests())
        reasons = [choice.finish_reason for choices in expected for choice in choices]
        assert reasons == ["error", "length", "length", "length", "stop", "stop", "stop", "stop"]

        for limits in ({}, {"max_total_sequence_length": 48, "prefill_chunk_size": 7}):
            engine = make_engine(**limits)
            with patch.object(Executor, "submit", autospec=True, side_effect=Executor.submit) as submit:
                assert engines.generate(engine, *requests()) == expected
            assert sum(call.args[1].pending_tokens > 0 for call in submit.call_args_list) > 15
            assert engine.metrics()["kv_pages_in_use"] == 0
        assert engine.metrics()["preemptions"] > 0


def test_a_request_is_not_charged_for_the_step_after_its_stop(tiny_model):
    engine = create(tiny_model)
    choice = engines.generate_one(engine, PROMPT, **SAMPLED, stop_strs=["1"], **NARROW)
    assert choice.finish_reason == "stop"
    assert engine.metrics()["last_finished_request"]["decode_tokens"] == len(choice.tokens) - 1


@pytest.mark.parametrize("is_traced", [False, True])
def test_whenever_the_host_waits_a_later_forward_pass_is_queued(tiny_model, is_traced):
    engine = create(tiny_model, EventTraceRecorder() if is_traced else None)
    for options in (OPTIONS[0], OPTIONS[2], {"grammar": "start: /[a-z]{30}/"}):
        engine.add_request(engines.request(PROMPT, **SAMPLED | options))
    engine.step()
    with cudasim.record() as calls:
        for _ in range(10):
            engine.step()

    assert sum(call.api == "cudaGraphLaunch" for call in calls) == 10
    waits = [number for number, call in enumerate(calls) if call.waits]
    assert len(waits) >= 10
    for number in waits:
        # It waits for an event, and every event is ahead of the last graph in the stream.
        earlier = [call.api for call in calls[:number] if call.api in ("cudaEventRecord", "cudaGraphLaunch")]
        assert (calls[number].api, earlier[-1]) == ("cudaEventSynchronize", "cudaGraphLaunch")


def test_a_long_prompt_is_queued_only_one_step_ahead(tiny_model):
    engine = engines.create(tiny_model, None, "cuda", prefill_chunk_size=8, **SETTINGS)
    engine.add_request(engines.request(tiny.random_tokens(100)))
    with cudasim.record() as calls:
        for _ in range(4):
            engine.step()
    assert [call.api for call in calls if call.waits] == ["cudaEventSynchronize"] * 4


def test_a_trace_has_the_times_of_the_gpu(tiny_model):
    engine = create(tiny_model, recorder := EventTraceRecorder())
    engine.add_request(engines.request([1], max_tokens=4))
    with cudasim.configured(delay_us=10**8):  # the GPU works only while the host waits for it
        returned = []
        while not engine.empty():
            engine.step()
            returned.append(time.monotonic_ns())
    steps = [decode_step(each) for each in recorder.snapshot(TraceQuery()).steps][-4:]
    assert [[phase.name for phase in step.phases] for step in steps] == [["forward", "sampling"]] * 4
    for step, before, after in zip(steps[1:], returned, returned[1:], strict=False):
        assert step.submitted_at < before < step.phases[1].at <= step.at <= after
        assert step.free_since <= step.began_at <= step.phases[0].at < step.phases[1].at


def test_a_follower_never_waits_and_a_stuck_gpu_shows_in_the_progress_of_both(tiny_model):
    config = EngineConfig(model=str(tiny_model), tensor_parallel_shards=2, **SETTINGS)
    leader, follower = runners = open_runners(config, "cuda")
    recorders = [EventTraceRecorder(), EventTraceRecorder()]
    for runner, recorder in zip(runners, recorders, strict=True):
        runner.trace = StepTrace(recorder, runner.device)

    def lead(executor):
        engine = Engine(config, executor)
        with cudasim.record() as calls:
            engines.generate_one(engine, [1], max_tokens=5)
        assert {call.device for call in calls if call.waits} == {0}
        wait_until(lambda: not follower.progress())
        numbers = [[decode_step(each).number for each in r.snapshot(TraceQuery()).steps] for r in recorders]
        assert numbers[0] == numbers[1] and len(numbers[0]) >= 5

        # Neither GPU does anything until the leader's wait has been looked at.
        with cudasim.configured(delay_us=10**8), patch.object(runtime, "cudaEventSynchronize", stuck):
            engines.generate_one(engine, [1], max_tokens=1)

    def stuck(event):
        if not seen:  # by a later wait, the follower may have finished
            wait_until(follower.progress)
            seen.append(leader.progress())
            cudasim.configure(delay_us=0)
        return synchronize(event)

    seen, synchronize = [], runtime.cudaEventSynchronize
    run_local_group(runners, lead)
    assert seen and all(seen)


def run_on_the_simulator(script):
    command = [sys.executable, "-m", "tests.cudasim", sys.executable, "-c", script]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_one_gpu_needs_no_nccl(tiny_model):
    script = f"""
import sys
sys.modules["nccl"] = None
from tests.support import engines
print(len(engines.generate_one(engines.create({str(tiny_model)!r}, None, "cuda", **{SETTINGS}), [1]).tokens))
"""
    assert run_on_the_simulator(script) == "8\n"


def test_two_gpus_start_in_a_process_that_has_not_imported_nccl(tiny_model):
    script = f"""
from engine_worker.config import EngineConfig
from engine_worker.executor.local_group import open_runners, run_local_group
config = EngineConfig(model={str(tiny_model)!r}, tensor_parallel_shards=2, **{SETTINGS})
run_local_group(open_runners(config, "cuda"), lambda executor: print("started"))
"""
    assert run_on_the_simulator(script) == "started\n"
