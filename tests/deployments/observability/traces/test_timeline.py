"""Timelines and explanations from the buffers of 2 x 2 shards. Each runs on a thread, and poses as a separate node."""

import json
import time
from dataclasses import replace

import pytest

from deployments.cluster.directory import ShardName
from deployments.observability.traces.clocks import align_clocks
from deployments.observability.traces.explanation import Explanation, explain
from deployments.observability.traces.loads import shard_loads
from deployments.observability.traces.narrowing import by_reply
from deployments.observability.traces.recording import Ping, Process, Recording, transfers
from deployments.observability.traces.timeline import trace_file
from engine_worker.config import EngineConfig
from engine_worker.coord import ShardCoord
from engine_worker.devices.cpu import CpuDevice
from engine_worker.engine import Engine
from engine_worker.executor.local_group import run_local_group
from engine_worker.executor.model_runner import ModelRunner
from engine_worker.trace import EventTraceRecorder
from engine_worker.trace.recorder import record
from engine_worker.trace.records import TraceBuffer
from engine_worker.trace.snapshot import TraceQuery
from tests.support import engines, tiny
from tests.support.browser import chromium, needs_chromium
from tests.support.servers import wait_until
from tests.support.trace_viewers import as_it_should_be_read, read_by_chromium, read_by_perfetto
from tests.support.traces import Trace

COORDS = [ShardCoord(stage, rank, 2, 2) for stage in range(2) for rank in range(2)]
LEADER = "stage 1 rank 0"


class SlowableCpu(CpuDevice):
    delay_s = 0
    before_step = staticmethod(lambda: None)

    def load_library(self, spec, libraries):
        library = super().load_library(spec, libraries)

        def step(*arguments):
            time.sleep(self.delay_s)
            self.before_step()
            library.vm["step"](*arguments)

        return replace(library, vm={"step": step} | {name: library.vm[name] for name in ("step_buffers", "toolchain")})


class Rig:
    def __init__(self, model):
        settings = {"max_total_sequence_length": 256, "max_num_sequence": 6, "prefill_chunk_size": 32}
        self.config = EngineConfig(model=str(model), pipeline_parallel_stages=2, tensor_parallel_shards=2, **settings)
        self.ingress = EventTraceRecorder()
        self.recorders = [EventTraceRecorder() for _ in COORDS]
        self.devices = [SlowableCpu(threads=1) for _ in COORDS]
        self.scenes = {}
        shards = zip(COORDS, self.devices, self.recorders, strict=True)
        run_local_group([ModelRunner(self.config, *shard) for shard in shards], self._play)

    def _play(self, executor):
        config = self.config.model_dump_json()
        recorder = self.recorders[executor.runner.coord.index]
        self.engine = Engine.create(config, "cpu", self._deliver, recorder, executor=executor).engine
        for id_ in ("first", "cached"):
            self._send(id_, tiny.random_tokens(50), max_tokens=3)
            self._finish(id_)
        for coord, device in zip(COORDS, self.devices, strict=True):
            device.delay_s = 0.05
            self._send(f"slow {coord}", [1], max_tokens=8)
            self._finish(f"slow {coord}")
            device.delay_s = 0

        for coord, device in zip(COORDS[::2], self.devices[::2], strict=True):
            self._look_during_prefill(f"during {coord}", device)

        # The buffers wrap at different steps.
        for number, recorder in enumerate(self.recorders):
            recorder.steps, recorder.events = TraceBuffer(25_000 + 5_000 * number), TraceBuffer(10_000)
        for step in range(300):
            if step % 10 == 0:
                self._send(f"load{step}", [2 + step // 10] * 20, max_tokens=60, n=1 + step % 3)
            if step % 30 == 25:
                self.engine.abort_request(f"load{step - 15}")
            self.engine.step()
        self.scenes["load"] = self._snapshots(TraceQuery())
        self.engine.abort_all_requests()
        self._finish("load")

    def _look_during_prefill(self, id_, device):
        def look():
            record(self.ingress, f"behind {id_}", "receive request")
            record(self.ingress, f"behind {id_}", "start attempt")
            wait_until(lambda: self.recorders[2].running_step())  # the leader has sent the step out
            for each in (id_, f"behind {id_}"):
                self.scenes[each] = self._snapshots(TraceQuery((each,)))

        device.before_step = look
        self._send(id_, [5] * 10, max_tokens=1)
        self._finish(id_)
        del device.before_step

    def _send(self, id_, prompt, **options):
        record(self.ingress, id_, "receive request", client_id=f"my {id_}")
        record(self.ingress, id_, "start attempt")
        self.engine.add_request(replace(engines.request(prompt, **options), id=id_))

    def _deliver(self, outputs):
        for output in outputs:
            if output.is_last:
                record(self.ingress, output.request_id, "finish attempt", ending="finished", replica="r", steps=1)

    def _finish(self, id_):
        while not self.engine.empty():
            self.engine.step()
        time.sleep(0.1)  # for the other shards to finish recording
        self.scenes.setdefault(id_, self._snapshots(TraceQuery((id_,))))

    def _snapshots(self, query):
        names = ["ingress", *(ShardName("tiny", "r", coord.stage, coord.rank) for coord in COORDS)]
        recorders = [self.ingress, *self.recorders]
        return {name: each.snapshot(query, str(name)) for name, each in zip(names, recorders, strict=True)}

    def recording(self, scene):
        processes = [Process.read(name, snapshot, []) for name, snapshot in self.scenes[scene].items()]
        return Recording("ingress", 0, processes, [], self.scenes[scene]["ingress"].reply_ids)


@pytest.fixture(scope="module")
def rig(tiny_model):
    return Rig(tiny_model)


def written(recording):
    return Trace(json.loads(b"".join(trace_file(recording))))


@needs_chromium
@pytest.mark.parametrize("read", [read_by_perfetto, read_by_chromium])
def test_a_viewer_reads_all_of_it_without_a_complaint(rig, tmp_path, read):
    recording = replace(rig.recording("load"), missing=[ShardName("tiny", "other", 0, 0)])
    (path := tmp_path / "trace.json").write_bytes(b"".join(trace_file(recording)))
    with chromium() as browser:
        assert read(browser, path) == as_it_should_be_read(written(recording))


def test_a_request_shows_its_queue_chunks_and_tokens(rig):
    trace = written(rig.recording("first"))
    assert set(trace.lanes.values()) == {"steps", "first"}
    for coord in COORDS:
        chunks = [event["args"] for event in trace.find(str(coord), "first", "prefill")]
        assert [(chunk["from_token"], chunk["tokens"]) for chunk in chunks] == [(0, 32), (32, 18)]
        steps = [event["args"] for event in trace.find(str(coord), "steps", "step")]
        assert [(step["batch_size"], step.get("decode_tokens")) for step in steps] == [(1, None)] * 2 + [(1, 1)] * 2
    assert [event["name"] for event in trace.find(LEADER, "first") if event["ph"] == "X"] == [
        *("queue", "prefill", "prefill", "sampling"),
        *("decode", "sampling") * 2,
    ]
    assert trace.count("s") == {"activations": 8, "logits": 4}


def test_a_cache_hit_is_shown_and_explained(rig):
    (hit,) = written(rig.recording("cached")).find(name="cache hit")
    assert hit["args"] == {"tokens": 48}
    assert explain(rig.recording("cached"))["notes"] == ["Tokens found in the prefix cache: 48."]


def test_under_load_spans_nest_and_flows_are_whole_after_the_buffers_have_wrapped(rig):
    recording = rig.recording("load")
    first_steps = [min(shard.steps) for shard in recording.processes[1:]]
    assert min(first_steps) > 60 and len(set(first_steps)) == 4
    trace = written(recording)
    assert {"abort", "preempt"} <= set(trace.count("i")) and len(trace.flows) == len(
        [*transfers(recording.groups()["r"])]
    )
    assert any(event["args"].get("unfinished") for event in trace.find(name="queue"))
    # Spans nest as they were recorded: none had to be cut.
    for shard in recording.processes[1:]:
        recorded = sum(span.end - span.start for span in shard.spans) / 1000
        shown = sum(event["dur"] for event in trace.find(shard.name, name="queue"))
        assert shown == pytest.approx(recorded, abs=len(shard.spans))


@pytest.mark.parametrize("coord", COORDS, ids=str)
def test_the_slow_shard_is_named(rig, coord):
    explanation = explain(rig.recording(f"slow {coord}"))
    assert explanation["waited_for"] == f"replica r {coord}"
    assert sum(part["ms"] for part in explanation["parts"]) == pytest.approx(explanation["duration_ms"], abs=0.02)
    assert max(explanation["parts"], key=lambda part: part["ms"])["name"] == "decode"


def last_part(recording):
    return Explanation(recording).parts[-1].name


@pytest.mark.parametrize("coord", COORDS[::2], ids=str)
def test_a_step_that_is_running_counts_as_what_it_is(rig, coord):
    recording = rig.recording(f"during {coord}")
    assert not any(process.steps for process in recording.processes if process.name.endswith(LEADER))
    assert last_part(recording) == "prefill" and not explain(recording)["is_finished"]
    (chunk,) = written(recording).find(str(coord), f"during {coord}", "prefill")
    assert chunk["args"]["unfinished"] and chunk["args"]["tokens"] == 10
    assert last_part(rig.recording(f"behind during {coord}")) == "reaching the engine"


def test_a_step_that_the_leader_has_not_begun_counts_too(rig):
    recording = rig.recording("during stage 0 rank 0")
    recording.leader("r").running_step = None
    assert last_part(recording) == "prefill"


def test_a_leader_that_outlives_a_shard_does_not_hide_the_loss(rig):
    recording = rig.recording("during stage 0 rank 0")
    (attempt,) = recording.processes[0].spans
    attempt.details = {"ending": "lost", "replica": "r", "steps": 0}
    assert last_part(by_reply(recording, recording.reply_ids)[attempt.request_id]) == "on a lost replica"
    assert {"interrupt", "resume"} & set(written(recording).count("i")) == {"interrupt"}


def test_an_explanation_names_only_silent_shards_that_the_request_may_have_run_on(rig):
    def missing(scene):
        return explain(replace(rig.recording(scene), missing=[own, other]))["missing"]

    own, other = ShardName("tiny", "r", 0, 2), ShardName("tiny", "other", 0, 0)
    assert missing("first") == missing(f"during {LEADER}") == [str(own)]
    assert missing(f"behind during {LEADER}") == [str(own), str(other)]


def test_a_request_among_many_is_explained_as_from_whole_steps(rig):
    recording = rig.recording("load")
    ids = [f"load{step}" for step in range(0, 300, 10)]
    names = set()
    for own in by_reply(recording, ids).values():
        narrow = Explanation(own)
        pairs = zip(own.processes, recording.processes, strict=True)
        own.processes = [replace(ours, steps={n: theirs.steps[n] for n in ours.steps}) for ours, theirs in pairs]
        assert (narrow.parts, narrow.loads) == ((whole := Explanation(own)).parts, whole.loads)
        names |= {part.name for part in narrow.parts}
    assert {"decode beside others' prefill", "preempted", "sampling"} <= names, " ".join(names)


def test_steps_that_have_been_dropped_are_not_taken_for_time_between_steps(rig):
    recording = rig.recording("load")
    recording.processes[0].instants = [n for n in recording.processes[0].instants if n.request_id == "first"]
    for ours, earlier in zip(recording.processes[1:], rig.recording("first").processes[1:], strict=True):
        ours.instants = earlier.instants
    parts = {part["name"] for part in explain(recording)["parts"]}
    assert "not on record" in parts and "between steps" not in parts


def test_a_ranks_wait_for_its_peer_is_summed_for_each_step(rig):
    steps = written(rig.recording("slow stage 0 rank 1")).find("stage 0 rank 0", "steps", "step")
    assert sum(step["args"]["collective_wait_ms"] for step in steps) > 8 * 25


def test_a_rank_that_starts_late_is_named_where_collectives_are_not_timed(rig):
    recording = rig.recording("slow stage 0 rank 1")
    for shard in recording.processes[1:]:
        for step in shard.steps.values():
            step.collective_wait = None
            if shard.name.endswith("stage 0 rank 1"):  # its delay moves from inside the pass to before it
                step.phases[0].at += 50_000_000
    assert [load.name for load in shard_loads(recording) if load.is_waited_for] == ["replica r stage 0 rank 1"]


def shift(process, by, rate=1):
    def moved(at):
        return process.now + by + round((at - process.now) * rate)

    for step in process.steps.values():
        step.at, step.began_at, step.free_since = map(moved, (step.at, step.began_at, step.free_since))
        for phase in step.phases:
            phase.at = moved(phase.at)
    process.now += by


@pytest.mark.parametrize("rate", [1, 1.5])
def test_cause_comes_before_effect_however_lopsided_the_pings(rig, rate):
    recording = rig.recording("load")
    expected = len(written(recording).flows)
    for process, by in zip(recording.processes, (0, 5 * 10**9, -(10**15), 0, 10**6), strict=True):
        asked_at = process.now - 1000
        shift(process, by, rate if by == 10**6 else 1)
        process.pings = [Ping(asked_at, process.now, asked_at + 10**9)]
    align_clocks(recording)
    trace = written(recording)
    if rate == 1:
        assert len(trace.flows) == expected
        assert recording.processes[1].offset == pytest.approx(5e9, abs=2e7)
    else:  # no offset fits, and yet the shift is found
        assert recording.processes[1].offset == pytest.approx(5e9, abs=1e9)
