"""Selects the records of one process that match a trace query."""

import re
import time
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

import msgspec

from engine_worker.trace.records import StepRecord, TraceBuffer, TraceEvent

MAX_MATCHES = 16  # a client may send one id with all its requests

decode_event = msgspec.msgpack.Decoder(TraceEvent).decode
decode_step = msgspec.msgpack.Decoder(StepRecord).decode


@dataclass(frozen=True)
class TraceQuery:
    ids: tuple[str, ...] = ()  # reply ids or clients' request ids; empty means all requests
    seconds: float | None = None
    max_chunks: int = 2**63  # over all steps
    max_spans: int = 2**63  # counts one for each request in each step
    max_steps: int = 2**63
    only_steps: bool = False
    with_token_events: bool = True
    # Says that `ids` are reply ids, none older than this. Older records are then not read at all.
    max_age_s: float | None = None


@dataclass(frozen=True)
class TraceSnapshot:
    node: str  # processes on the same node share a clock
    now: int
    wall_clock_offset: int  # the wall clock minus the monotonic clock
    since: int  # earlier events are here only because they start a span that lasted until then
    events: list[bytes]  # events of the same name are oldest first
    steps: list[bytes]
    reply_ids: tuple[str, ...]  # the query's ids, resolved to reply ids
    is_truncated: bool  # whether the query's limits left steps out
    dropped_until: int  # the buffer has no steps from before this
    running_step: StepRecord | None = None  # as if it ended now, if it matches
    is_stepping: bool = False  # on behalf of any request


@lru_cache(4096)
def reply_id(request_id: str) -> str:
    """Strips the suffixes that number a batch's prompt (`.1`) and a later attempt (`~1`)."""
    return re.sub(r"(\.\d+)?(~\d+)?$", "", request_id, count=1)


def prompt_id(request_id: str) -> str:
    """Strips only the suffix of a later attempt."""
    return request_id.partition("~")[0]


def take_snapshot(
    events: TraceBuffer,
    token_events: TraceBuffer,
    steps: TraceBuffer,
    running: StepRecord | None,
    query: TraceQuery,
    node: str,
) -> TraceSnapshot:
    all_steps = steps.entries()
    buffers = [] if query.only_steps else [events, token_events] if query.with_token_events else [events]
    event_lists = [buffer.entries() for buffer in buffers]
    now = time.monotonic_ns()
    if query.max_age_s is None:
        ids = _reply_ids(event_lists[0] if event_lists else [], query.ids)
        likely_steps, *likely_events = (_mentioning(entries, ids) for entries in [all_steps, *event_lists])
    else:
        ids, oldest = query.ids, now - int(query.max_age_s * 1e9)
        likely_steps = _from(oldest, all_steps, decode_step)
        likely_events = [_from(oldest, entries, decode_event) for entries in event_lists]
    wanted = frozenset(ids)
    since = 0 if query.seconds is None else max(0, now - int(query.seconds * 1e9))
    dropped_until = decode_step(all_steps[0]).began_at if all_steps and steps.has_dropped else 0
    lead = time.time_ns() - time.monotonic_ns()
    chosen_steps, cut_at = _chosen_steps(likely_steps, wanted, since, query)
    since = cut_at or since
    chosen_events = _chosen_events([*chain(*likely_events)], wanted, since)
    is_stepping = running is not None
    has_ended = running and all_steps and decode_step(all_steps[-1]).submitted_at >= running.submitted_at
    if running and (has_ended or not _matches(running, wanted)):
        running = None
    chosen = chosen_events, chosen_steps, ids
    return TraceSnapshot(node, now, lead, since, *chosen, bool(cut_at), dropped_until, running, is_stepping)


def _from(oldest: int, entries: list[bytes], decode: Callable[[bytes], StepRecord | TraceEvent]) -> list[bytes]:
    return entries[bisect_left(entries, oldest, key=lambda entry: decode(entry).at) :]


def _matches(step: StepRecord, ids: frozenset[str]) -> list[str]:
    return [id_ for id_ in step.request_ids() if not ids or reply_id(id_) in ids]


def _reply_ids(events: list[bytes], asked: tuple[str, ...]) -> tuple[str, ...]:
    found: list[str] = []
    for each in asked:
        detail = msgspec.msgpack.encode("client_id") + msgspec.msgpack.encode(each)
        arrivals = [event for event in events if detail in event][-MAX_MATCHES:]
        found += [decode_event(event).request_id for event in arrivals] or [reply_id(each)]
    return tuple(found)


def _mentioning(entries: list[bytes], ids: tuple[str, ...]) -> list[bytes]:
    """A cheap prefilter on the encoded bytes, which may let other entries through."""
    search = re.compile(b"|".join(re.escape(each.encode()) for each in ids)).search
    return [entry for entry in entries if search(entry)] if ids else entries


def _chosen_steps(steps: list[bytes], ids: frozenset[str], since: int, query: TraceQuery) -> tuple[list[bytes], int]:
    """Returns the matching steps, and the end time of the newest one that the limits left out, or 0."""
    chosen: list[bytes] = []
    chunks = spans = 0
    for encoded in reversed(steps):
        if (step := decode_step(encoded)).at < since:
            break
        if matches := _matches(step, ids):
            chunks += len(matches)
            spans += len(set(matches))
            if chunks > query.max_chunks or spans > query.max_spans or len(chosen) == query.max_steps:
                return chosen[::-1], step.at
            chosen.append(encoded)
    return chosen[::-1], 0


def _chosen_events(events: list[bytes], ids: frozenset[str], since: int) -> list[bytes]:
    if not ids and not since:
        return events
    chosen = []
    # Keep spans that were still open at `since`: a request stuck in the queue is just what a trace should show.
    started_earlier: dict[tuple[str, str], bytes] = {}
    for encoded in events:
        event = decode_event(encoded)
        edge, _, name = event.event.partition(" ")
        if ids and reply_id(event.request_id) not in ids:
            continue
        if event.at >= since:
            chosen.append(encoded)
        elif edge == "start":
            started_earlier[event.request_id, name] = encoded
        elif edge == "finish":
            started_earlier.pop((event.request_id, name), None)
    return [*started_earlier.values(), *chosen]
