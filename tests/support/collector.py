"""An OpenTelemetry collector on loopback, which speaks OTLP over both gRPC and HTTP and keeps what it is sent."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import add_TraceServiceServicer_to_server

from tests.support.servers import wait_until

CALLERS_SPAN = "b7ad6b7169203331"


def traceparent(trace_id, is_sampled=True):
    return {"traceparent": f"00-{trace_id}-{CALLERS_SPAN}-{is_sampled:02x}"}


class Collector:
    def __init__(self):
        self.spans, self.headers, self.paths = [], {}, set()
        self.may_answer = threading.Event()
        self.may_answer.set()

    def take(self, request, headers):
        self.headers |= {name.lower(): value for name, value in headers}
        self.may_answer.wait()
        for batch in request.resource_spans:
            self.spans += [_span(span, batch.resource) for scope in batch.scope_spans for span in scope.spans]
        return ExportTraceServiceResponse()

    def requests(self):
        """The span of each request, by its reply's id."""
        return {span.attributes["gen_ai.response.id"]: span for span in self.spans if span.name == "llm_request"}

    def wait_for(self, reply_id):
        """A request's span, which is sent last, and its children."""
        span = wait_until(lambda: self.requests().get(reply_id))
        return span, [each for each in self.spans if each.parent == span.id]


@contextmanager
def collecting():
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            collector.paths.add(self.path)
            body = self.rfile.read(int(self.headers["Content-Length"]))
            collector.take(ExportTraceServiceRequest.FromString(body), self.headers.items())
            with suppress(OSError):  # the exporter has given up
                self.send_response_only(200)
                self.end_headers()

    over_grpc = grpc.server(ThreadPoolExecutor(2))
    service = SimpleNamespace(Export=lambda request, call: collector.take(request, call.invocation_metadata()))
    add_TraceServiceServicer_to_server(service, over_grpc)
    collector.grpc_url = f"http://127.0.0.1:{over_grpc.add_insecure_port('127.0.0.1:0')}"
    over_grpc.start()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as over_http:
        collector.http_url = f"http://127.0.0.1:{over_http.server_port}"
        threading.Thread(target=over_http.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield collector
        finally:
            collector.may_answer.set()
            over_http.shutdown()
            over_grpc.stop(None).wait()


def _span(span, resource):
    return SimpleNamespace(
        name=span.name,
        trace=span.trace_id.hex(),
        id=span.span_id.hex(),
        parent=span.parent_span_id.hex(),
        state=span.trace_state,
        start=span.start_time_unix_nano,
        end=span.end_time_unix_nano,
        error=span.status.message if span.status.code == span.status.STATUS_CODE_ERROR else None,
        attributes=_values(span.attributes),
        resource=_values(resource.attributes),
    )


def _values(pairs):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in pairs}
