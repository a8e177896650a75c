"""Answers questions about the merged trace, for its routes and for a Serve handle."""

import asyncio
import math
from dataclasses import asdict

from starlette.exceptions import HTTPException

from deployments.frontend.request import Json
from deployments.observability.metrics.request_log import MAX_CLIENT_ID
from deployments.observability.roster import Roster
from deployments.observability.traces.collect import collect
from deployments.observability.traces.explanation import explain
from deployments.observability.traces.loads import shard_loads
from deployments.observability.traces.recording import Recording
from engine_worker.errors import RequestError
from engine_worker.trace.snapshot import TraceQuery

TRACING_IS_OFF = "Tracing is off. Start the server with enable_tracing on."
RECENT_STEPS = 200  # few, because the console asks for the shards' loads every few seconds
LONGEST_S = 10**9


class TraceReader:
    def __init__(self, is_tracing: bool, roster: Roster) -> None:
        self._is_tracing = is_tracing
        self._roster = roster
        self._one_at_a_time = asyncio.Lock()

    def check_is_on(self) -> None:
        if not self._is_tracing:
            raise RequestError(TRACING_IS_OFF)

    async def recording(self, request_id: str | None, seconds: str | float | None) -> Recording:
        query = TraceQuery(
            () if request_id is None else _ids(request_id), None if seconds is None else _period(seconds)
        )
        async with self._one_at_a_time:
            recording = await collect(query, self._roster)
        if query.ids and not any(each.spans or each.instants or each.steps for each in recording.processes):
            raise _not_found(recording)
        return recording

    async def explanation(self, request_id: str) -> Json:
        async with self._one_at_a_time:
            recording = await collect(TraceQuery(_ids(request_id)), self._roster)
            explanation = await asyncio.to_thread(explain, recording)
        if explanation is None:
            raise _not_found(recording)
        return explanation

    async def loads(self, seconds: str) -> Json:
        period = _period(seconds)
        recording = await collect(TraceQuery(seconds=period, max_steps=RECENT_STEPS, only_steps=True), self._roster)
        loads = [asdict(load) for load in await asyncio.to_thread(shard_loads, recording)]
        return {"seconds": period, "shards": loads, "missing": [str(name) for name in recording.missing]}


def _ids(request_id: str) -> tuple[str]:
    if not request_id:
        raise RequestError("Give the id of a reply, or the X-Request-Id that was sent with it.", "request_id")
    return (request_id[:MAX_CLIENT_ID],)


def _period(given: str | float) -> float:
    try:
        seconds = float(given)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= LONGEST_S:
        raise RequestError(f"The period must be a number of seconds above 0, and at most {LONGEST_S}.", "seconds")
    return seconds


def _not_found(recording: Recording) -> HTTPException:
    silent = f" These did not answer: {', '.join(map(str, recording.missing))}." if recording.missing else ""
    return HTTPException(404, f"No request with this id is on record. It may be too old.{silent}")
