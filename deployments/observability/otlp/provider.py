"""Sets up the SDK. It sends from a thread of its own, and drops the oldest spans when its queue is full."""

import logging
import os

from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from deployments.observability.otlp.environment import protocol


def tracer_provider(variables: dict[str, str]) -> TracerProvider:
    """Not the process's global provider, which Ray's own tracing may use."""
    os.environ.update(variables)
    logging.getLogger("opentelemetry.trace").setLevel(logging.ERROR)  # its warnings quote clients' bad headers
    resource = Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": "shardserve"}))
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)  # an exit must not wait for a dead collector
    provider.add_span_processor(BatchSpanProcessor(GrpcExporter() if protocol(variables) == "grpc" else HttpExporter()))
    return provider
