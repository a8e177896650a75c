"""The Serve deployment that serves HTTP, and the routes that need the Ray cluster."""

import asyncio
from collections import Counter
from functools import partial
from typing import TYPE_CHECKING, Any

import ray
from fastapi import FastAPI, HTTPException, Response
from ray.serve.handle import DeploymentHandle

from deployments.client.resumable import Dispatcher
from deployments.cluster.directory import call_shards, ingress_name
from deployments.cluster.disconnects import ProxyErrorsAsDisconnects
from deployments.cluster.output_sockets import OutputReceiver
from deployments.cluster.serve_client import ServeClient
from deployments.frontend.frontend import Frontend
from deployments.frontend.helpers import keep_a_spare
from deployments.frontend.input_processor import InputProcessor
from deployments.frontend.workers import favour_the_event_loop
from deployments.ingress.admission import Admission
from deployments.ingress.http_app import http_app
from deployments.ingress.registry import ModelRegistry, ServedModel
from deployments.ingress.responses import json_response
from deployments.ingress.trace_routes import TRACING_IS_OFF, trace_routes
from deployments.observability.metrics.cluster_monitor import ClusterMonitor
from deployments.observability.metrics.monitor import StatsByIngress
from deployments.observability.traces.collect import collect_own
from deployments.settings.logs import show_logs
from deployments.settings.serve import ServeSettings
from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.data.output import RequestOutput
from engine_worker.errors import RequestError
from engine_worker.trace import EventTraceRecorder
from engine_worker.trace.mlc_view import merged_mlc_trace, mlc_query
from engine_worker.trace.snapshot import TraceQuery, TraceSnapshot

if TYPE_CHECKING:
    from deployments.observability.otlp.exporter import RequestExporter

STATUS_TIMEOUT_S = 3
TRACE_TIMEOUT_S = 15


class Ingress:
    async def __init__(  # type: ignore[misc]
        self, settings: ServeSettings, *groups: DeploymentHandle, otlp: dict[str, str] | None = None
    ) -> None:
        """`groups` has one handle for each model, in the order of `settings.each_model()`."""
        show_logs()
        self._settings = settings
        self._recorder = EventTraceRecorder() if settings.enable_tracing else None
        self._receiver = OutputReceiver(ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address())
        self._clients = {
            own.served_model_name or own.model: ServeClient(own, handle, self._receiver.address)
            for own, handle in zip(settings.each_model(), groups, strict=True)
        }
        self._registry = ModelRegistry([self._load(name, client) for name, client in self._clients.items()])
        self._monitor = ClusterMonitor(self._clients, self._registry.stats)
        self._exporter = self._start_exporter(otlp) if otlp else None
        self._receiver.start(self._deliver)
        keep_a_spare()
        favour_the_event_loop()

    def __serve_build_asgi_app__(self) -> FastAPI:
        app = http_app(self._registry, self._settings, self._monitor)
        app.add_middleware(ProxyErrorsAsDisconnects)
        app.get("/health")(self.health)
        app.get("/debug/workers")(self.workers)
        app.post("/debug/dump_event_trace")(self.dump_event_trace)
        app.include_router(trace_routes(self._settings.enable_tracing, self._monitor.roster))
        if self._exporter:
            self._exporter.attach(app, [served.log for served in self._registry])
        if self._settings.enable_debug:
            app.post("/debug/reset_engine")(self.reset_engine)
            app.post("/debug/cuda_profiler_{action}")(self.cuda_profiler)
        return app

    async def reconfigure(self, user_config: dict[str, Any]) -> None:
        """Serve calls this with the deployment's `user_config`, whose change restarts nothing."""
        for served, own in zip(self._registry, self._settings.each_model(), strict=True):
            served.admission.settings = own.reconfigured(user_config)

    async def drain(self) -> None:
        """`shardserve serve` calls this before it deletes the application, or Serve would cut streams with no error."""
        await asyncio.gather(*(served.admission.drain(self._settings.grace_period_s) for served in self._registry))
        if self._exporter:
            await self._exporter.close()  # while the shards still have their records

    async def call_with_name(self, method: str, *arguments: Any) -> tuple[str, Any]:
        """Calls a method for `call_ingresses`, and returns this ingress's name with the result."""
        return ingress_name(), await getattr(self, method)(*arguments)

    async def exchange_stats(self, ingresses: StatsByIngress) -> StatsByIngress:
        """Called by the monitors of the other ingresses."""
        return self._monitor.exchange(ingresses)

    async def check_health(self) -> None:
        """Serve replaces an ingress for which this raises."""
        self._receiver.check_running()

    async def health(self) -> Response:
        try:
            self._receiver.check_running()
        except RuntimeError as error:
            raise HTTPException(503, str(error)) from error
        if not all(served.admission.is_open for served in self._registry):
            raise HTTPException(503, "The server is shutting down.")
        for client in self._clients.values():
            replicas = await client.call_shards("replica_if_serving", STATUS_TIMEOUT_S)
            if client.settings.shards not in Counter(filter(None, replicas.values())).values():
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

    async def snapshot(self, query: TraceQuery) -> TraceSnapshot:
        if self._recorder is None:
            raise RequestError(TRACING_IS_OFF)
        return await asyncio.to_thread(self._recorder.snapshot, query, ray.get_runtime_context().get_node_id())

    async def reset_engine(self) -> Response:
        return await self._call_every_group("reset")

    async def cuda_profiler(self, action: str) -> Response:
        if action not in ("start", "stop"):
            raise HTTPException(404)
        shards = await call_shards("describe", STATUS_TIMEOUT_S)
        if any(shard and shard["device"] == "cpu" for shard in shards.values()):
            raise RequestError("The shards are not on GPUs.")
        return await self._call_every_group("debug_call_func_on_all_workers", f"shardserve.cuda_profiler_{action}")

    def _load(self, name: str, client: ServeClient) -> ServedModel:
        own = client.settings
        inputs = InputProcessor(find_checkpoint(own), own.chat_template, own, self._settings.splits_special_tokens)
        frontend = Frontend(name, inputs, Dispatcher(client, own.engine_wait_s, self._recorder), own.enable_debug)
        return ServedModel(frontend, Admission(own, lambda: own.sequences * client.engine_count))

    def _start_exporter(self, otlp: dict[str, str]) -> "RequestExporter":
        from deployments.observability.otlp.exporter import RequestExporter  # the SDK is slow to import

        collect = partial(collect_own, self._recorder, self._monitor.roster) if self._recorder else None
        return RequestExporter(otlp, collect)

    def _deliver(self, outputs: list[RequestOutput]) -> None:
        for served in self._registry:
            served.frontend.dispatcher.deliver(outputs)

    async def _call_every_group(self, method: str, *arguments: str) -> Response:
        for client in self._clients.values():
            await client.groups.broadcast(method, *arguments).results_async()
        return json_response(None)
