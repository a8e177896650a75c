"""What an ingress has, whether it is called by HTTP or through a Serve handle: frontends, monitoring and traces."""

import asyncio
from functools import partial
from typing import TYPE_CHECKING, Any

import ray
from ray.serve.handle import DeploymentHandle

from deployments.client.engine_client import model_version
from deployments.client.resumable import Dispatcher
from deployments.cluster.directory import ingress_name
from deployments.cluster.output_sockets import OutputReceiver
from deployments.cluster.serve_client import ServeClient
from deployments.cluster.shared_adapters import SharedAdapters
from deployments.cluster.shared_version import SharedVersion
from deployments.frontend.adapters.loaded import LoadedAdapters
from deployments.frontend.frontend import Frontend
from deployments.frontend.helpers import keep_a_spare
from deployments.frontend.input_processor import InputProcessor
from deployments.frontend.workers import favour_the_event_loop
from deployments.ingress.admission import Admission
from deployments.ingress.registry import ModelRegistry, ServedModel
from deployments.ingress.trace_reader import TRACING_IS_OFF, TraceReader
from deployments.observability.metrics.cluster_monitor import ClusterMonitor
from deployments.observability.metrics.monitor import StatsByIngress
from deployments.observability.traces.collect import collect_own
from deployments.settings.logs import show_logs
from deployments.settings.serve import ServeSettings
from engine_worker.checkpoints.source import find_checkpoint
from engine_worker.data.output import RequestOutput
from engine_worker.errors import RequestError
from engine_worker.trace import EventTraceRecorder
from engine_worker.trace.snapshot import TraceQuery, TraceSnapshot

if TYPE_CHECKING:
    from deployments.observability.otlp.exporter import RequestExporter


class BaseIngress:
    async def __init__(  # type: ignore[misc]
        self, settings: ServeSettings, *groups: DeploymentHandle, otlp: dict[str, str] | None = None
    ) -> None:
        """`groups` has one handle for each model, in the order of `settings.each_model()`."""
        show_logs()
        self._settings = settings
        self._recorder = EventTraceRecorder() if settings.enable_tracing else None
        self._receiver = OutputReceiver(ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address())
        loaded = [self._load(own, handle) for own, handle in zip(settings.each_model(), groups, strict=True)]
        self._clients = {served.frontend.name: client for served, client in loaded}
        self._registry = ModelRegistry([served for served, _ in loaded])
        self._monitor = ClusterMonitor(self._clients, self._registry.stats)
        self._traces = TraceReader(settings.enable_tracing, self._monitor.roster)
        self._exporter = self._start_exporter(otlp) if otlp else None
        self._receiver.start(self._deliver)
        keep_a_spare()
        favour_the_event_loop()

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

    async def snapshot(self, query: TraceQuery) -> TraceSnapshot:
        if self._recorder is None:
            raise RequestError(TRACING_IS_OFF)
        return await asyncio.to_thread(self._recorder.snapshot, query, ray.get_runtime_context().get_node_id())

    def _load(self, own: ServeSettings, groups: DeploymentHandle) -> tuple[ServedModel, ServeClient]:
        name, checkpoint = own.served_model_name or own.model, find_checkpoint(own)
        client = ServeClient(own, groups, self._receiver.address, checkpoint.model)
        inputs = InputProcessor(checkpoint, own.chat_template, own, self._settings.splits_special_tokens)
        loaded = LoadedAdapters()
        if own.allow_runtime_lora_updating:
            loaded = SharedAdapters(groups.deployment_name, model_version(own))
        adapters = own.adapter_catalog(checkpoint.model, loaded)
        dispatcher = Dispatcher(client, own.engine_wait_s, self._recorder)
        if own.allow_weight_updates:
            dispatcher.versions = SharedVersion(groups.deployment_name, model_version(own))
        frontend = Frontend(name, inputs, dispatcher, own.enable_debug, adapters)
        return ServedModel(frontend, Admission(own, lambda: own.sequences * client.engine_count)), client

    def _start_exporter(self, otlp: dict[str, str]) -> "RequestExporter":
        from deployments.observability.otlp.exporter import RequestExporter  # the SDK is slow to import

        collect = partial(collect_own, self._recorder, self._monitor.roster) if self._recorder else None
        return RequestExporter(otlp, collect)

    def _deliver(self, outputs: list[RequestOutput]) -> None:
        for served in self._registry:
            served.frontend.dispatcher.deliver(outputs)
