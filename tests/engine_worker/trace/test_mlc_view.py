import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from engine_worker.devices.cpu import CpuDevice
from engine_worker.executor.step_trace import StepTrace
from engine_worker.scheduling.step import Chunk, Step
from engine_worker.trace import EventTraceRecorder
from engine_worker.trace.recorder import span
from engine_worker.trace.records import ChunkRecord, Phase, StepRecord


@contextmanager
def custom_span(recorder, request_id, name):
    recorder.add_event(request_id, f"start {name}")
    yield
    recorder.add_event(request_id, f"finish {name}")


def dump(recorder):
    return json.loads(recorder.dump_json())


def test_events_are_numbered_and_grouped_by_request():
    recorder = EventTraceRecorder()
    recorder.add_event("b", "arrive")
    for _ in range(2):
        with custom_span(recorder, ["a", "b"], "prefill"):
            pass
    recorder.add_event("a", "finish")
    spans = [("prefill (0)", "B"), ("prefill (0)", "E"), ("prefill (1)", "B"), ("prefill (1)", "E")]
    assert [(event["tid"], event["name"], event["ph"]) for event in dump(recorder)] == [
        ("b", "arrive (0)", "i"),
        *(("b", *each) for each in spans),
        *(("a", *each) for each in spans),
        ("a", "finish (0)", "i"),
    ]


def test_a_batch_has_one_timestamp():
    recorder = EventTraceRecorder()
    recorder.add_event([str(number) for number in range(1000)], "decode")
    assert len({event["ts"] for event in dump(recorder)}) == 1


def test_ids_and_names_stay_text():
    recorder = EventTraceRecorder()
    text = 'a"b\\c\n\x01é😀'
    recorder.add_event(text, text)
    assert [(event["tid"], event["name"]) for event in dump(recorder)] == [(text, f"{text} (0)")]


def test_a_full_recorder_drops_the_oldest_spans_whole():
    recorder = EventTraceRecorder(capacity=6)
    with custom_span(recorder, "a", "outer"):
        for _ in range(10):
            with custom_span(recorder, "a", "inner"):
                pass
    kept = [(event["name"], event["ph"]) for event in dump(recorder)]
    assert kept == [("inner (8)", "B"), ("inner (8)", "E"), ("inner (9)", "B"), ("inner (9)", "E")]


def test_threads_lose_no_event():
    recorder = EventTraceRecorder()

    def record(name):
        for number in range(500):
            recorder.add_event([name, "shared"], "tick")
            if number % 100 == 0:
                dump(recorder)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(record, "abcd"))
    events = dump(recorder)
    assert Counter(event["tid"] for event in events) == dict.fromkeys("abcd", 500) | {"shared": 2000}
    shared = [event for event in events if event["tid"] == "shared"]
    assert [event["name"] for event in shared] == [f"tick ({number})" for number in range(2000)]
    assert [event["ts"] for event in shared] == sorted(event["ts"] for event in shared)


def test_steps_are_written_late_and_yet_appear_in_their_place():
    recorder = EventTraceRecorder()
    trace = StepTrace(recorder, device := CpuDevice(threads=1))
    trace.begin(Step([Chunk("a", 0, [1], [0], 1, is_decode) for is_decode in (False, True, True)]))
    trace.enter_forward()
    trace.enter("sampling", ["a", "a"])
    trace.end(device.record())
    trace.collect()
    time.sleep(0.001)
    recorder.add_event("a", "abort")
    assert [(event["name"], event["ph"]) for event in dump(recorder)] == [
        *[("prefill (0)", "B"), ("decode (0)", "B"), ("decode (0)", "E"), ("prefill (0)", "E")],
        *[("sampling (0)", "B"), ("sampling (0)", "E"), ("abort (0)", "i")],
    ]


def test_only_the_timeline_has_queue_spans_unless_a_caller_adds_one():
    recorder = EventTraceRecorder()
    with span(recorder, "ours", "queue"), span(recorder, "ours", "tokenization"):
        recorder.add_event("theirs", "start queue")
    assert [(event["tid"], event["name"]) for event in dump(recorder)] == [
        *[("ours", "tokenization (0)")] * 2,
        ("theirs", "queue (0)"),
    ]


def test_a_recorder_holds_as_many_events_as_its_capacity():
    recorder = EventTraceRecorder(capacity=150_000)
    for _ in range(151):
        recorder.add_event([f"{number:080}" for number in range(1000)], "tick")
    assert len(dump(recorder)) == 150_000


def test_a_requests_choices_take_no_room_from_older_events():
    recorder = EventTraceRecorder()
    recorder.add_event("mine", "hello")
    chunks = [ChunkRecord("a", "decode", 0, 1)] * 128
    for number in range(500):
        now = time.monotonic_ns()
        recorder.steps.add(StepRecord(now, number, 0, 0, now, 0, chunks, [Phase("forward", now, [])]))
    assert Counter(event["tid"] for event in dump(recorder)) == {"mine": 1, "a": 1000}
