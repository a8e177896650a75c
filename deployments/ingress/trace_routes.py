"""The routes for the merged trace, and for the explanations and shard loads derived from it."""

import asyncio
import math
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import StreamingResponse

from deployments.ingress.responses import json_response
from deployments.observability.metrics.request_log import MAX_CLIENT_ID
from deployments.observability.roster import Roster
from deployments.observability.traces.collect import collect
from deployments.observability.traces.explanation import arrivals, explain
from deployments.observability.traces.loads import shard_loads
from deployments.observability.traces.recording import Recording
from deployments.observability.traces.timeline import trace_file
from engine_worker.errors import RequestError
from engine_worker.trace.snapshot import TraceQuery

TRACING_IS_OFF = "Tracing is off. Start the server with enable_tracing on."
RECENT_S, RECENT_STEPS = 10, 200  # the window of /debug/shards; small, because the console polls every few seconds
LONGEST_S = 10**9


def trace_routes(is_tracing: bool, roster: Roster) -> APIRouter:
    def takes(*parameters: str) -> list[Any]:
        async def check(request: Request) -> None:
            if not is_tracing:
                raise RequestError(TRACING_IS_OFF)
            # A misspelt filter would otherwise download everything.
            if unknown := [name for name in request.query_params if name not in parameters]:
                raise RequestError(f"This route takes only {' and '.join(parameters)}.", unknown[0])

        return [Depends(check)]

    router = APIRouter(prefix="/debug")
    one_at_a_time = asyncio.Lock()

    @router.get("/trace", dependencies=takes("request_id", "seconds"))
    async def trace(request_id: str | None = None, seconds: str | None = None) -> Response:
        ids = () if request_id is None else _ids(request_id)
        query = TraceQuery(ids, None if seconds is None else _period(seconds))
        async with one_at_a_time:
            recording = await collect(query, roster)
        if query.ids and not any(each.spans or each.instants or each.steps for each in recording.processes):
            raise _not_found(recording)
        headers = {"Content-Disposition": f'attachment; filename="{_file_name(recording)}"'}
        return StreamingResponse(trace_file(recording), headers=headers, media_type="application/json")

    @router.get("/explain", dependencies=takes("request_id"))
    async def explain_request(request_id: str = "") -> Response:
        async with one_at_a_time:
            recording = await collect(TraceQuery(_ids(request_id)), roster)
            explanation = await asyncio.to_thread(explain, recording)
        if explanation is None:
            raise _not_found(recording)
        return json_response(explanation)

    @router.get("/shards", dependencies=takes("seconds"))
    async def shards(seconds: str = str(RECENT_S)) -> Response:
        period = _period(seconds)
        recording = await collect(TraceQuery(seconds=period, max_steps=RECENT_STEPS, only_steps=True), roster)
        loads = [asdict(load) for load in await asyncio.to_thread(shard_loads, recording)]
        return json_response({"seconds": period, "shards": loads, "missing": [str(name) for name in recording.missing]})

    return router


def _ids(request_id: str) -> tuple[str]:
    if not request_id:
        raise RequestError("Give the id of a reply, or the X-Request-Id that was sent with it.", "request_id")
    return (request_id[:MAX_CLIENT_ID],)


def _period(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= LONGEST_S:
        raise RequestError(f"The period must be a number of seconds above 0, and at most {LONGEST_S}.", "seconds")
    return seconds


def _file_name(recording: Recording) -> str:
    """It has the time, and the reply's id if it is of one request. A client's id is its text, so it stays out."""
    ids = [event.request_id for _, event in arrivals(recording)] if recording.reply_ids else []
    return "-".join(["trace", f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}", *(ids if len(ids) == 1 else ())]) + ".json"


def _not_found(recording: Recording) -> HTTPException:
    silent = f" These did not answer: {', '.join(map(str, recording.missing))}." if recording.missing else ""
    return HTTPException(404, f"No request with this id is on record. It may be too old.{silent}")
