"""Picks from a process's records the part that a download asks for."""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from engine_worker.journal import Entry, Note, StepRecord
from engine_worker.trace import EventTraceRecorder

MOST_MATCHES = 16  # a client may send one id with all its requests

_NOTE_TAG = msgspec.msgpack.encode(Note.__name__)

decode_entry = msgspec.msgpack.Decoder(Entry).decode


@dataclass(frozen=True)
class Query:
    ids: tuple[str, ...] = ()  # of replies, or clients' own; none means all requests
    seconds: float | None = None
    most_shares: int = 2**63  # sequences' parts of steps, each of which is a span or two
    most_steps: int = 2**63
    only_steps: bool = False


@dataclass(frozen=True)
class Excerpt:
    node: str  # processes on one share their clock
    now: int
    wall_clock_lead: int  # over the monotonic one
    since: int  # earlier entries are here only because they start a span that lasted until then
    entries: list[bytes]  # oldest first
    detokenizations: list[str]  # as `spans_json` gives them
    reply_ids: tuple[str, ...]  # that the query's ids stand for
    is_cut: bool  # by the query's limits


def reply_id(request_id: str) -> str:
    """Without the number of a batch's prompt, and that of a later try."""
    return re.sub(r"(\.\d+)?(~\d+)?$", "", request_id, count=1)


def take_excerpt(recorder: EventTraceRecorder, query: Query, node: str) -> Excerpt:
    entries, now = recorder.journal.entries(), time.monotonic_ns()
    lead = time.time_ns() - time.monotonic_ns()
    ids = _reply_ids(entries, query.ids)
    if ids:
        encoded_ids = [each.encode() for each in ids]
        entries = [entry for entry in entries if any(each in entry for each in encoded_ids)]
    since = 0 if query.seconds is None else max(0, now - int(query.seconds * 1e9))

    chosen, shares, steps, is_cut = [], 0, 0, False
    while entries:
        entry = decode_entry(entries[-1])
        if entry.at < since:
            break
        if isinstance(entry, StepRecord):
            wanted = sum(reply_id(share.request_id) in ids for share in entry.shares) if ids else len(entry.shares)
            is_wanted = wanted > 0 or not ids
            shares, steps = shares + wanted, steps + is_wanted
            if is_cut := shares > query.most_shares or steps > query.most_steps:
                since = entry.at
                break
        else:
            is_wanted = not query.only_steps and _is_about(entry, ids)
        encoded = entries.pop()
        if is_wanted:
            chosen.append(encoded)

    spans: list[str] = []
    if not query.only_steps:
        chosen += _unfinished_starts(entries, ids)
        spans = [recorder.spans_json("detokenization", prefix, (since + lead) // 1000) for prefix in ids or [""]]
    return Excerpt(node, now, lead, since, chosen[::-1], spans, ids, is_cut)


def _reply_ids(entries: list[bytes], asked: tuple[str, ...]) -> tuple[str, ...]:
    found: list[str] = []
    for each in asked:
        field = msgspec.msgpack.encode({"client_id": each})[1:]
        notes = [decode_entry(entry) for entry in [entry for entry in entries if field in entry][-MOST_MATCHES:]]
        found += [note.request_id for note in notes if isinstance(note, Note)] or [reply_id(each)]
    return tuple(found)


def _is_about(note: Note, ids: tuple[str, ...]) -> bool:
    return not ids or reply_id(note.request_id) in ids


def _unfinished_starts(entries: list[bytes], ids: tuple[str, ...]) -> Iterator[bytes]:
    """Newest first. A request that has been in the queue all along is the very one that someone looks for."""
    finished = set()
    for encoded in reversed(entries):
        if encoded.startswith(_NOTE_TAG, 1) and isinstance(note := decode_entry(encoded), Note):
            edge, _, name = note.event.partition(" ")
            if edge == "start" and (note.request_id, name) not in finished and _is_about(note, ids):
                yield encoded
            if edge in ("start", "finish"):
                finished.add((note.request_id, name))
