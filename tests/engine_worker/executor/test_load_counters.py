import msgspec
import numpy as np
import pytest

from engine_worker.config import EngineConfig
from engine_worker.executor.load_counters import LoadCounters
from engine_worker.executor.step_trace import StepTrace
from engine_worker.runtime import copy_into, to_numpy
from engine_worker.scheduling.step import Step
from engine_worker.trace import EventTraceRecorder
from engine_worker.trace.records import StepRecord
from tests import cudasim
from tests.support import engines


@pytest.mark.parametrize("open_device", [engines.cpu, pytest.param(cudasim.open_device, marks=pytest.mark.cudasim)])
def test_each_step_is_recorded_with_its_own_counts(open_device):
    device, recorder = open_device(EngineConfig()), EventTraceRecorder()
    with device.in_use():
        counters, trace = LoadCounters(device, steps_in_flight=2), StepTrace(recorder, device)
        for number in range(9):
            trace.begin(Step([]))
            counters.clear()
            copy_into(counters.tensor, to_numpy(counters.tensor) + np.array([10 * number, number], np.int32))
            trace.count_load(counters)
            trace.end(device.record())
            trace.collect()
        device.wait()
        trace.collect()
    recorder.flush()
    records = [msgspec.msgpack.decode(entry, type=StepRecord) for entry in recorder.steps.entries()]
    assert [record.load for record in records] == [[10 * number, number] for number in range(9)]
