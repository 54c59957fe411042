"""Builds the SDK's providers around exporters. The SDK reads the rest of the settings itself."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from opentelemetry.logs import LoggerProvider as AnyLoggerProvider
from opentelemetry.logs import SeverityNumber, get_logger_provider, set_logger_provider
from opentelemetry.metrics import set_meter_provider
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import BatchLogRecordProcessor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import set_tracer_provider

from perdure_worker.telemetry import has_provider
from perdure_worker.telemetry.logs import whereabouts

_SEVERITIES = (
    (logging.CRITICAL, SeverityNumber.FATAL),
    (logging.ERROR, SeverityNumber.ERROR),
    (logging.WARNING, SeverityNumber.WARN),
    (logging.INFO, SeverityNumber.INFO),
    (logging.NOTSET, SeverityNumber.DEBUG),
)
# These loggers report on exporting, so exporting their records would loop.
_EXPORTERS_OWN = ("opentelemetry", "urllib3", "grpc")


def install(
    stack: ExitStack,
    service: str,
    *,
    traces: Sequence[Any],
    metrics: Sequence[Any],
    logs: Sequence[Any],
) -> None:
    """Takes each signal's exporter classes. Closing the stack flushes them."""
    resource = Resource.create()
    if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
        resource = resource.merge(Resource({SERVICE_NAME: service}))
    if metrics and not has_provider("metrics"):
        readers = [_reader(exporter()) for exporter in metrics]
        meters = MeterProvider(readers, resource, shutdown_on_exit=False)
        stack.callback(meters.shutdown)
        set_meter_provider(meters)
    if logs and not has_provider("logs"):
        loggers = LoggerProvider(resource, shutdown_on_exit=False)
        stack.callback(loggers.shutdown)
        for exporter in logs:
            loggers.add_log_record_processor(BatchLogRecordProcessor(exporter()))
        set_logger_provider(loggers)
        handler = _Forwarder(get_logger_provider())
        logging.root.addHandler(handler)
        stack.callback(logging.root.removeHandler, handler)
    if traces and not has_provider("trace"):
        tracers = TracerProvider(resource=resource, shutdown_on_exit=False)
        stack.callback(tracers.shutdown)
        for exporter in traces:
            tracers.add_span_processor(BatchSpanProcessor(exporter()))
        set_tracer_provider(tracers)


def _reader(exporter: Any) -> MetricReader:
    """A pull exporter, such as Prometheus's, is already a reader."""
    pulled = isinstance(exporter, MetricReader)
    return exporter if pulled else PeriodicExportingMetricReader(exporter)


class _Forwarder(logging.Handler):
    def __init__(self, provider: AnyLoggerProvider) -> None:
        super().__init__()
        self._provider = provider

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.startswith(_EXPORTERS_OWN):
            return
        try:
            where = whereabouts()
            attributes = {"perdure.run.id": where.get("run_id"), "perdure.path": where.get("node")}
            self._provider.get_logger(record.name).emit(
                timestamp=int(record.created * 1e9),
                severity_number=next(n for level, n in _SEVERITIES if record.levelno >= level),
                severity_text=record.levelname,
                body=record.getMessage().encode(errors="replace").decode(),
                attributes={name: value for name, value in attributes.items() if value},
                exception=record.exc_info[1] if record.exc_info else None,
            )
        except Exception:
            self.handleError(record)
