"""An OTLP receiver on loopback, which decodes what it gets with the protocol's own definitions."""

import threading
from collections import Counter
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


@dataclass
class Span:
    name: str
    trace: str
    id: str
    parent: str
    start: int
    end: int
    attributes: dict
    resource: dict
    failed: bool


def plain(pairs):
    return {pair.key: _value(pair.value) for pair in pairs}


def _value(value):
    inner = getattr(value, value.WhichOneof("value"))
    return [_value(each) for each in inner.values] if value.HasField("array_value") else inner


def the_root(spans):
    """Checks that the spans are one tree, in which none comes twice."""
    assert len({span.trace for span in spans}) == 1
    assert max(Counter(span.id for span in spans).values()) == 1
    [root] = [span for span in spans if not span.parent]
    assert {span.parent for span in spans} - {""} <= {span.id for span in spans}
    return root


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.spans, self.logs, self.raw = [], [], b""
        self._points = {}
        self.lock = threading.Lock()
        self.env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "OTEL_BSP_SCHEDULE_DELAY": "50",
            "OTEL_METRIC_EXPORT_INTERVAL": "100",
        }
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def total(self, metric, labels=None):
        """Over all processes: a counter's sum, or how many values a histogram took."""
        with self.lock:
            return sum(
                amount
                for (_, name, found), amount in self._points.items()
                if name == metric and set((labels or {}).items()) <= found
            )

    def on_traces(self, body):
        for group in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.spans += [
                Span(
                    span.name,
                    *(each.hex() for each in (span.trace_id, span.span_id, span.parent_span_id)),
                    span.start_time_unix_nano,
                    span.end_time_unix_nano,
                    plain(span.attributes),
                    plain(group.resource.attributes),
                    span.status.code == span.status.STATUS_CODE_ERROR,
                )
                for scope in group.scope_spans
                for span in scope.spans
            ]

    def on_metrics(self, body):
        for group in ExportMetricsServiceRequest.FromString(body).resource_metrics:
            process = plain(group.resource.attributes)["service.instance.id"]
            for metric in (metric for scope in group.scope_metrics for metric in scope.metrics):
                kind = metric.WhichOneof("data")
                for point in getattr(metric, kind).data_points:
                    key = process, metric.name, frozenset(plain(point.attributes).items())
                    self._points[key] = point.count if kind == "histogram" else point.as_int

    def on_logs(self, body):
        for group in ExportLogsServiceRequest.FromString(body).resource_logs:
            self.logs += [record for scope in group.scope_logs for record in scope.log_records]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        size = int(self.headers["Content-Length"])
        if len(body := self.rfile.read(size)) < size:
            return  # Its sender was killed.
        with self.server.lock:
            self.server.raw += body
            getattr(self.server, f"on_{self.path.removeprefix('/v1/')}")(body)
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass
