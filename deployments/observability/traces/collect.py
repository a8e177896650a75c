"""Gathers the records of every ingress and shard. It runs in an ingress."""

import asyncio
import time
from dataclasses import replace

import ray
from ray.actor import ActorHandle

from deployments.cluster.directory import ShardName, call_ingresses, find_shards, ingress_name, result_within
from deployments.observability.roster import Roster
from deployments.observability.traces.clocks import align_clocks
from deployments.observability.traces.recording import Ping, Process, Recording
from engine_worker.trace import EventTraceRecorder
from engine_worker.trace.snapshot import TraceQuery, TraceSnapshot

TIMEOUT_S = 4
PINGS = 5
PING_TIMEOUT_S = 1
MAX_CHUNKS = 200_000  # over all shards, so that the file stays small enough for trace viewers

Answer = tuple[TraceSnapshot, list[Ping]] | None


async def collect(query: TraceQuery, roster: Roster) -> Recording:
    ingresses: dict[str, Answer] = {}
    if not query.only_steps:
        asked_at = time.monotonic_ns()
        snapshots = await call_ingresses("snapshot", TIMEOUT_S, query)
        ingresses = {name: each and (each, [_ping(asked_at, each.now)]) for name, each in snapshots.items()}
        # Only the ingress that received a request can map the client's id to the reply id.
        found = [id_ for each in snapshots.values() if each for id_ in each.reply_ids]
        query = replace(query, ids=tuple(dict.fromkeys(found)) or query.ids)
    return await _with_shards(ingresses, query, roster)


async def collect_own(recorder: EventTraceRecorder, roster: Roster, query: TraceQuery) -> Recording:
    """For explaining requests that this ingress received, which needs neither the others nor its detokenizing."""
    node = ray.get_runtime_context().get_node_id()
    own = await asyncio.to_thread(recorder.snapshot, replace(query, with_token_events=False), node)
    return await _with_shards({ingress_name(): (own, [])}, query, roster)


async def _with_shards(ingresses: dict[str, Answer], query: TraceQuery, roster: Roster) -> Recording:
    node = ray.get_runtime_context().get_node_id()
    shards = await find_shards(*roster.deployments)
    query = replace(query, max_chunks=MAX_CHUNKS // max(1, len(shards)))
    of_shards = await asyncio.gather(*(_ask(shard, query, node) for shard in shards.values()))
    starting = []
    for (name, shard), answer in zip(shards.items(), of_shards, strict=True):
        if answer and answer[0].steps:
            roster.note_serving(name, shard)
        elif answer is None and roster.is_starting(name, shard):
            starting.append(name)
    answers: dict[str | ShardName, Answer] = dict([*ingresses.items(), *zip(shards, of_shards, strict=True)])
    return await asyncio.to_thread(_build_recording, node, answers, query.ids, starting)


async def _ask(shard: ActorHandle, query: TraceQuery, own_node: str) -> Answer:
    asked_at = time.monotonic_ns()
    if (snapshot := await result_within(shard.snapshot.remote(query), TIMEOUT_S)) is None:
        return None
    pings = [_ping(asked_at, snapshot.now)]
    while snapshot.node != own_node and len(pings) <= PINGS:
        asked_at = time.monotonic_ns()
        if (reading := await result_within(shard.clock.remote(), PING_TIMEOUT_S)) is None:
            break
        pings.append(_ping(asked_at, reading))
    return snapshot, pings


def _ping(asked_at: int, reading: int) -> Ping:
    return Ping(asked_at, reading, time.monotonic_ns())


def _build_recording(
    node: str, answers: dict[str | ShardName, Answer], reply_ids: tuple[str, ...], starting: list[ShardName]
) -> Recording:
    processes = [Process.read(name, *answer) for name, answer in answers.items() if answer]
    missing = [name for name, answer in answers.items() if answer is None and name not in starting]
    recording = Recording(node, time.time_ns() - time.monotonic_ns(), processes, missing, reply_ids, starting)
    align_clocks(recording)
    return recording
