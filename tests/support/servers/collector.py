"""A real OTLP receiver on loopback, over either protocol, and the traces that it has been sent."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from tests.support.servers.loopback import HttpServer, QuietHandler
from tests.support.tiers.cluster import PATIENCE_S, eventually


class Span:
    def __init__(self, resource, span):
        self.resource = _plain(resource.attributes)
        self.tier = self.resource["service.name"].removeprefix("tandem-")
        self.name, self.id, self.parent = span.name, span.span_id.hex(), span.parent_span_id.hex()
        self.trace_id = span.trace_id.hex()
        self.start, self.end = span.start_time_unix_nano / 1e9, span.end_time_unix_nano / 1e9
        self.attributes = _plain(span.attributes)
        self.events = [(event.name, _plain(event.attributes)) for event in span.events]
        self.has_failed = span.status.code == span.status.STATUS_CODE_ERROR
        self.message = span.status.message

    @property
    def label(self):
        return f"{self.tier}:{'chat' if self.name.startswith('chat') else self.name}"

    def __repr__(self):
        return self.label


class Trace:
    def __init__(self, spans):
        self.spans = sorted(spans, key=lambda span: span.start)
        self._by_id = {span.id: span for span in spans}

    def all(self, label):
        return [span for span in self.spans if span.label == label]

    def __getitem__(self, label):
        [span] = self.all(label)
        return span

    def parent_of(self, span):
        return self._by_id.get(span.parent)

    def children_of(self, parent):
        return [span for span in self.spans if span.parent == parent.id]

    @property
    def edges(self):
        """Each span's label with its parent's, which is "None" if that is not in the trace."""
        return {(str(self.parent_of(span)), span.label) for span in self.spans}


class Collector(otlp_grpc.TraceServiceServicer):
    def __init__(self, protocol):
        self.spans, self.received = [], b""
        self._protocol, self._lock = protocol, threading.Lock()
        self._stack = ExitStack()

    def __enter__(self):
        port = self._serve_grpc() if self._protocol == "grpc" else self._serve_http()
        self.environment = environment_for(port, self._protocol)
        return self

    def __exit__(self, *_):
        self._stack.close()

    def trace(self, trace_id, *labels):
        """Once it has all of these spans. A label that is given twice must be there twice."""

        def whole():
            trace = Trace([span for span in list(self.spans) if span.trace_id == trace_id])
            return all(len(trace.all(each)) >= labels.count(each) for each in labels) and trace

        return eventually(whole)

    def Export(self, request, context):
        with self._lock:
            self.received += request.SerializeToString()
            self.spans += [
                Span(batch.resource, span)
                for batch in request.resource_spans
                for scope in batch.scope_spans
                for span in scope.spans
            ]
        return otlp.ExportTraceServiceResponse()

    def _serve_grpc(self):
        server = grpc.server(ThreadPoolExecutor(2))
        otlp_grpc.add_TraceServiceServicer_to_server(self, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        self._stack.callback(server.stop, None)
        return port

    def _serve_http(self):
        export = self.Export

        class Handler(QuietHandler):
            def do_POST(self):
                assert self.path == "/v1/traces"
                body = self.rfile.read(int(self.headers["Content-Length"]))
                export(otlp.ExportTraceServiceRequest.FromString(body), None)
                self.send_response(200)
                self.send_header("Content-Length", "0")
                self.end_headers()

        return self._stack.enter_context(HttpServer(Handler)).server_port


def environment_for(port, protocol):
    return {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        "OTEL_EXPORTER_OTLP_TIMEOUT": str(PATIENCE_S),
        "OTEL_BSP_SCHEDULE_DELAY": "20",
        "no_proxy": "127.0.0.1",
    }


def _plain(attributes):
    return {each.key: _value(each.value) for each in attributes}


def _value(value):
    inner = getattr(value, value.WhichOneof("value"))
    return list(map(_value, inner.values)) if value.HasField("array_value") else inner
