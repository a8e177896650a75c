"""Splits a recording into one for each request, in a single pass over its records."""

from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import replace

from msgspec.structs import replace as replace_fields

from deployments.observability.traces.recording import Process, Recording
from engine_worker.trace.records import ChunkRecord, Phase, StepRecord
from engine_worker.trace.snapshot import reply_id


def by_reply(recording: Recording, ids: Iterable[str]) -> dict[str, Recording]:
    narrowed = {id_: replace(recording, processes=[], reply_ids=(id_,)) for id_ in ids}
    attempts = (span for process in recording.processes for span in process.spans if span.name == "attempt")
    lost = {span.request_id for span in attempts if span.is_lost}
    for process in recording.processes:
        own = {id_: replace(process, steps={}, running_step=None, spans=[], instants=[]) for id_ in narrowed}
        _share_out(process, own, lost)
        for id_, each in own.items():
            narrowed[id_].processes.append(each)
    return narrowed


def _share_out(process: Process, own: dict[str, Process], lost: set[str]) -> None:
    """A shard that outlives its engine never ends what it had begun for the `lost` attempts, so that is left out."""
    for span in process.spans:
        is_stale = not span.is_finished and span.request_id in lost
        if (id_ := reply_id(span.request_id)) in own and span.name != "detokenization" and not is_stale:
            own[id_].spans.append(span)
    for event in process.instants:
        if (id_ := reply_id(event.request_id)) in own:
            own[id_].instants.append(event)
    for number, step in process.steps.items():
        for id_, part in _parts(step, own).items():
            own[id_].steps[number] = part
    if (running := process.running_step) and lost.isdisjoint(running.request_ids()):
        for id_, part in _parts(running, own).items():
            own[id_].running_step = part


def _parts(step: StepRecord, ids: Container[str]) -> dict[str, StepRecord]:
    """The step as each request sees it. One prompt's chunk stands for the others', so a large batch costs no more."""
    chunks: dict[str, list[ChunkRecord]] = defaultdict(list)
    for chunk in step.chunks:
        chunks[reply_id(chunk.request_id)].append(chunk)
    named = [{reply_id(each): each for each in phase.request_ids or ()} for phase in step.phases]
    prefill = next((chunk for chunk in step.chunks if chunk.kind == "prefill"), None)
    parts = {}
    for id_ in set(chunks).union(*named):
        if id_ in ids:
            others = [prefill] if prefill and reply_id(prefill.request_id) != id_ else []
            phases = [_naming(phase, names.get(id_)) for phase, names in zip(step.phases, named, strict=True)]
            parts[id_] = replace_fields(step, chunks=chunks[id_] + others, phases=phases)
    return parts


def _naming(phase: Phase, own_id: str | None) -> Phase:
    """The phase with one of its requests: ours if it ran for that, and otherwise any."""
    return Phase(phase.name, phase.at, [own_id or phase.request_ids[0]]) if phase.request_ids else phase
