"""The Serve deployment that answers HTTP, and the routes that are about its cluster."""

import asyncio
from collections import Counter

from fastapi import FastAPI, HTTPException, Response
from ray.serve.handle import DeploymentHandle

from deployments.cluster.directory import ask_shards
from deployments.ingress.openai_routes import openai_app
from deployments.ingress.responses import json_response
from deployments.ingress.serve_link import ServeLink
from deployments.ingress.trace_merge import merge_traces
from deployments.logs import show_logs
from deployments.openai.served_model import ServedModel
from deployments.openai.service import Service
from deployments.settings import ServeSettings
from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.errors import RequestError
from engine_worker.trace import EventTraceRecorder

STATUS_TIMEOUT_S = 3
TRACE_TIMEOUT_S = 15


class Ingress:
    async def __init__(self, settings: ServeSettings, engines: DeploymentHandle) -> None:  # type: ignore[misc]
        show_logs()
        self._settings, self._engines, self._link = settings, engines, ServeLink(engines)
        self._recorder = EventTraceRecorder() if settings.enable_tracing else None
        model = ServedModel(find_checkpoint(settings), settings.chat_template)
        name = settings.served_model_name or settings.model
        self._service = Service(model, name, self._link, self._recorder, shows_timings=settings.enable_debug)
        self._listening = asyncio.create_task(self._link.pass_on_outputs(self._service.relay.deliver))

    def __serve_build_asgi_app__(self) -> FastAPI:
        app = openai_app(self._service, self._link, self._settings)
        app.get("/health")(self.health)
        app.get("/debug/workers")(self.workers)
        app.post("/debug/dump_event_trace")(self.dump_event_trace)
        if self._settings.enable_debug:
            app.post("/debug/reset_engine")(self.reset_engine)
            app.post("/debug/cuda_profiler_{action}")(self.cuda_profiler)
        return app

    async def health(self) -> Response:
        replicas = await ask_shards("replica_if_serving", STATUS_TIMEOUT_S)
        serving = Counter(filter(None, replicas.values()))
        if self._settings.shards not in serving.values():
            raise HTTPException(503, "No engine has all its shards ready.")
        return json_response({"status": "ok"})

    async def workers(self) -> Response:
        shards = await ask_shards("describe", STATUS_TIMEOUT_S)
        return json_response([shard for shard in shards.values() if shard])

    async def dump_event_trace(self) -> Response:
        if self._recorder is None:
            raise RequestError("Tracing is off. Start the server with enable_tracing on.")
        shards = await ask_shards("dump_event_trace", TRACE_TIMEOUT_S)
        own = await asyncio.to_thread(self._recorder.dump_json)
        return Response(
            await asyncio.to_thread(merge_traces, {"ingress": own, **shards}), media_type="application/json"
        )

    async def reset_engine(self) -> Response:
        return json_response(await self._engines.reset.remote())

    async def cuda_profiler(self, action: str) -> Response:
        if action not in ("start", "stop"):
            raise HTTPException(404)
        if any(
            shard and shard["device"] == "cpu" for shard in (await ask_shards("describe", STATUS_TIMEOUT_S)).values()
        ):
            raise RequestError("The shards are not on GPUs.")
        await self._engines.debug_call_func_on_all_workers.remote(f"shardserve.cuda_profiler_{action}")
        return json_response(None)
