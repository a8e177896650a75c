"""The routes for the merged trace, and for the explanations and shard loads derived from it."""

from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import StreamingResponse

from deployments.ingress.responses import json_response
from deployments.ingress.trace_reader import TraceReader
from deployments.observability.traces.explanation import arrivals
from deployments.observability.traces.recording import Recording
from deployments.observability.traces.timeline import trace_file
from engine_worker.errors import RequestError

RECENT_S = 10  # the window of /debug/shards


def trace_routes(traces: TraceReader) -> APIRouter:
    def takes(*parameters: str) -> list[Any]:
        async def check(request: Request) -> None:
            traces.check_is_on()
            # A misspelt filter would otherwise download everything.
            if unknown := [name for name in request.query_params if name not in parameters]:
                raise RequestError(f"This route takes only {' and '.join(parameters)}.", unknown[0])

        return [Depends(check)]

    router = APIRouter(prefix="/debug")

    @router.get("/trace", dependencies=takes("request_id", "seconds"))
    async def trace(request_id: str | None = None, seconds: str | None = None) -> Response:
        recording = await traces.recording(request_id, seconds)
        headers = {"Content-Disposition": f'attachment; filename="{_file_name(recording)}"'}
        return StreamingResponse(trace_file(recording), headers=headers, media_type="application/json")

    @router.get("/explain", dependencies=takes("request_id"))
    async def explain_request(request_id: str = "") -> Response:
        return json_response(await traces.explanation(request_id))

    @router.get("/shards", dependencies=takes("seconds"))
    async def shards(seconds: str = str(RECENT_S)) -> Response:
        return json_response(await traces.loads(seconds))

    return router


def _file_name(recording: Recording) -> str:
    """It has the time, and the reply's id if it is of one request. A client's id is its text, so it stays out."""
    ids = [event.request_id for _, event in arrivals(recording)] if recording.reply_ids else []
    return "-".join(["trace", f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}", *(ids if len(ids) == 1 else ())]) + ".json"
