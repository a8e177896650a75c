"""The Serve deployment that serves HTTP, and the routes that need the Ray cluster."""

import asyncio
from collections import Counter

from fastapi import FastAPI, HTTPException, Response

from deployments.cluster.directory import call_shards
from deployments.cluster.disconnects import ProxyErrorsAsDisconnects
from deployments.ingress.base import BaseIngress
from deployments.ingress.http_app import http_app
from deployments.ingress.responses import json_response
from deployments.ingress.trace_routes import trace_routes
from engine_worker.errors import RequestError
from engine_worker.trace.mlc_view import merged_mlc_trace, mlc_query

STATUS_TIMEOUT_S = 3
TRACE_TIMEOUT_S = 15


class Ingress(BaseIngress):
    def __serve_build_asgi_app__(self) -> FastAPI:
        app = http_app(self._registry, self._settings, self._monitor)
        app.add_middleware(ProxyErrorsAsDisconnects)
        app.get("/health")(self.health)
        app.get("/debug/workers")(self.workers)
        app.post("/debug/dump_event_trace")(self.dump_event_trace)
        app.include_router(trace_routes(self._traces))
        if self._exporter:
            self._exporter.attach(app, [served.log for served in self._registry])
        if self._settings.enable_debug:
            app.post("/debug/reset_engine")(self.reset_engine)
            app.post("/debug/cuda_profiler_{action}")(self.cuda_profiler)
        return app

    async def health(self) -> Response:
        try:
            self._receiver.check_running()
        except RuntimeError as error:
            raise HTTPException(503, str(error)) from error
        if not all(served.admission.is_open for served in self._registry):
            raise HTTPException(503, "The server is shutting down.")
        for client in self._clients.values():
            replicas = await client.call_shards("replica_if_serving", STATUS_TIMEOUT_S)
            is_ready = client.settings.shards in Counter(filter(None, replicas.values())).values()
            if not (is_ready or await client.sleep.state()):  # a load balancer must still send what wakes a model
                raise HTTPException(503, "A model has no engine with all its shards ready.")
        return json_response({"status": "ok"})

    async def workers(self) -> Response:
        shards = await call_shards("describe", STATUS_TIMEOUT_S)
        return json_response([shard for shard in shards.values() if shard])

    async def dump_event_trace(self) -> Response:
        own = await self.snapshot(mlc_query())
        shards = await call_shards("snapshot", TRACE_TIMEOUT_S, mlc_query())
        snapshots = {"ingress": own} | {str(name): each for name, each in shards.items()}
        return Response(await asyncio.to_thread(merged_mlc_trace, snapshots), media_type="application/json")

    async def reset_engine(self) -> Response:
        return await self._call_every_group("reset")

    async def cuda_profiler(self, action: str) -> Response:
        if action not in ("start", "stop"):
            raise HTTPException(404)
        shards = await call_shards("describe", STATUS_TIMEOUT_S)
        if any(shard and shard["device"] == "cpu" for shard in shards.values()):
            raise RequestError("The shards are not on GPUs.")
        return await self._call_every_group("debug_call_func_on_all_workers", f"shardserve.cuda_profiler_{action}")

    async def _call_every_group(self, method: str, *arguments: str) -> Response:
        for client in self._clients.values():
            if not await client.sleep.state():
                await client.groups.broadcast(method, *arguments).results_async()
        return json_response(None)
