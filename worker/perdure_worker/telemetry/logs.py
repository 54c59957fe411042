"""Tags each log record with the run, node and trace that it came from."""

import copy
import json
import logging
import sys
from datetime import UTC, datetime

from perdure_activities.observer import current_try
from perdure_worker.telemetry import ids

FIELDS = ("run_id", "node", "trace_id", "span_id")


class LogFilter(logging.Filter):
    """Add it to a handler, whose format may then use `run_id`, `node`, `trace_id` and `span_id`.

    Each is empty outside a run. It drops no record, and replaces nothing that came in `extra`.
    """

    def filter(self, record: logging.LogRecord) -> bool:
        for name, value in (dict.fromkeys(FIELDS, "") | whereabouts()).items():
            vars(record).setdefault(name, value)
        return True


def whereabouts() -> dict[str, str]:
    """The FIELDS that are known in the current context."""
    found: dict[str, str] = {}
    if current := current_try.get():
        found = {"run_id": current.run_id, "node": current.path or ""}
        if current.job.uid:  # Even with no tracing, a trace id ties a run's lines together.
            found["trace_id"] = f"{ids.trace_id(current.run_id, current.job.uid):032x}"
    if trace := sys.modules.get("opentelemetry.trace"):
        span = trace.get_current_span().get_span_context()
        if span.is_valid:
            found |= {"trace_id": f"{span.trace_id:032x}", "span_id": f"{span.span_id:016x}"}
    return {name: value for name, value in found.items() if value}


def tag_log(*, as_json: bool) -> None:
    """Makes the root logger's handlers tag each line, as text or as JSON."""
    for handler in logging.root.handlers:
        handler.setFormatter(_JsonLines() if as_json else _Tagged(handler.formatter))


class _Tagged(logging.Formatter):
    def __init__(self, inner: logging.Formatter | None) -> None:
        super().__init__()
        self._inner = inner or logging.Formatter()

    def format(self, record: logging.LogRecord) -> str:
        if where := whereabouts():
            tags = " ".join(f"{name}={where[name]}" for name in FIELDS[:3] if name in where)
            record = copy.copy(record)  # Other handlers share the record.
            record.msg, record.args = f"[{tags}] {record.getMessage()}", None
        return self._inner.format(record)


class _JsonLines(logging.Formatter):
    """One object a line, so that no text in a message can pass for another record."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **whereabouts(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)
