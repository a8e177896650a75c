import time

import pytest

from engine_worker.devices.cpu import CpuDevice
from engine_worker.executor.step_trace import StepTrace
from engine_worker.scheduling.step import Chunk, Step
from engine_worker.trace import EventTraceRecorder
from engine_worker.trace.recorder import record, span
from engine_worker.trace.records import TraceBuffer, TraceEvent
from engine_worker.trace.snapshot import TraceQuery, decode_event, decode_step


def chosen(recorder, **query):
    snapshot = recorder.snapshot(TraceQuery(**query))
    return [*map(decode_event, snapshot.events), *map(decode_step, snapshot.steps)]


def test_a_full_buffer_drops_its_oldest_entries():
    buffer = TraceBuffer(capacity_bytes=2000)
    for number in range(1000):
        buffer.add(TraceEvent(number, "id", "event", {}))
    kept = [decode_event(entry).at for entry in buffer.entries()]
    assert kept == list(range(1000 - len(kept), 1000)) and 10 < len(kept) < 2000 / 48


@pytest.mark.parametrize("asked", ["cmpl-1", "cmpl-1.1~2", 'mine.1 "é"'])
def test_a_reply_has_all_its_prompts_and_attempts_and_nothing_else(asked):
    recorder = EventTraceRecorder()
    own = ["cmpl-1", "cmpl-1~1", "cmpl-1.1", "cmpl-1.1~2"]
    record(recorder, "cmpl-12", "receive request", client_id="cmpl-1 and more")
    record(recorder, "cmpl-1", "receive request", client_id='mine.1 "é"')
    for id_ in [*own[1:], "cmpl-12~1"]:
        record(recorder, id_, "cache hit")
    assert [entry.request_id for entry in chosen(recorder, ids=(asked,))] == own


def test_a_period_has_the_spans_that_began_before_it_and_lasted_into_it():
    recorder = EventTraceRecorder()
    for id_, event in [("a", "start queue"), ("b", "start queue"), ("a", "finish queue"), ("b", "preempt")]:
        record(recorder, id_, event)
    with span(recorder, "old", "detokenization"):
        pass
    time.sleep(0.6)
    record(recorder, "c", "abort")
    with span(recorder, "new", "detokenization"):
        pass
    snapshot = recorder.snapshot(TraceQuery(seconds=0.5))
    assert [(e.request_id, e.event) for e in map(decode_event, snapshot.events)] == [
        ("b", "start queue"),
        ("c", "abort"),
        ("new", "start detokenization"),
        ("new", "finish detokenization"),
    ]


def test_the_limit_keeps_the_newest_steps_and_counts_only_what_was_asked_for():
    recorder = EventTraceRecorder()
    trace = StepTrace(recorder, device := CpuDevice(threads=1))
    for number in range(10):
        trace.begin(Step([Chunk(id_, number, [1], [0], 1, True) for id_ in "ab"], number=number))
        trace.enter_forward()
        trace.end(device.record())
    trace.collect()
    assert [step.number for step in chosen(recorder, max_chunks=4)] == [8, 9]
    assert [step.number for step in chosen(recorder, ids=("a",), max_chunks=4)] == [6, 7, 8, 9]
    assert [recorder.snapshot(TraceQuery(max_chunks=most)).is_truncated for most in (19, 20)] == [True, False]


def test_a_step_is_shown_while_it_runs_and_never_twice():
    def steps(*ids):
        snapshot = recorder.snapshot(TraceQuery(ids))
        return len(snapshot.steps), snapshot.running_step and snapshot.running_step.number, snapshot.is_stepping

    recorder = EventTraceRecorder()
    trace = StepTrace(recorder, device := CpuDevice(threads=1))
    trace.begin(Step([Chunk("a", 0, [1, 2], [0], 1, False)], number=7))
    trace.enter_forward()
    assert (steps("a"), steps("b")) == ((0, 7, True), (0, None, True))
    busy, _ = trace.seconds()
    trace.end(device.record())
    assert steps("a") == (0, 7, True)  # as on a GPU that is still at it
    trace.collect()
    assert steps("a") == (1, None, False) and trace.seconds()[0] >= busy > 0
    trace.begin(Step([Chunk("a", 2, [3], [0], 1, True)], number=8))
    trace.abandon()
    assert steps("a") == (1, None, False)


def test_with_an_age_older_records_are_not_read():
    recorder = EventTraceRecorder()
    now = time.monotonic_ns()
    for id_, age_s in [("a", 2000), ("b", 1500), ("a.1", 500), ("c", 400), ("b~1", 0)]:
        recorder.events.add(TraceEvent(now - age_s * 10**9, id_, "cache hit", {}))
    assert [event.request_id for event in chosen(recorder, ids=("a", "b"), max_age_s=1000)] == ["a.1", "b~1"]
