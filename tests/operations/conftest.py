import os

import pytest
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tests.operations.collector import Collector


@pytest.fixture(autouse=True)
def no_telemetry_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def collector():
    with Collector() as collector:
        yield collector
        collector.shutdown()


class Recorded:
    """The SDK's providers as a library user would set them, exporting to memory."""

    def __init__(self):
        self._exporter, self._reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.tracers = TracerProvider(shutdown_on_exit=False)
        self.tracers.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.meters = MeterProvider([self._reader], shutdown_on_exit=False)

    @property
    def spans(self):
        return self._exporter.get_finished_spans()

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def points(self, metric, labels=None):
        data = self._reader.get_metrics_data()
        return [
            point
            for group in (data.resource_metrics if data else ())
            for scope in group.scope_metrics
            for each in scope.metrics
            for point in each.data.data_points
            if each.name == metric and (labels or {}).items() <= dict(point.attributes).items()
        ]

    def total(self, metric, labels=None):
        return sum(point.value for point in self.points(metric, labels))


@pytest.fixture
def recorded(monkeypatch):
    made = Recorded()
    # A process can set its providers only once, and each test needs its own.
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: made.tracers)
    monkeypatch.setattr(metrics, "get_meter_provider", lambda: made.meters)
    return made
