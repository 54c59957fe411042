"""Starts spans in a run's trace, and by default keeps user and model content out of them."""

import copy
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.trace import Span, SpanContext, StatusCode, TraceFlags

from perdure_activities.error_text import printable
from perdure_protocol import jobs
from perdure_worker.telemetry import ids

CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"

Attributes = Mapping[str, Any]


class Spans:
    def __init__(self) -> None:
        provider = trace.get_tracer_provider()
        self.tracer = provider.get_tracer("perdure")
        self._sampler = getattr(provider, "sampler", None)
        setting = os.environ.get(CAPTURE, "").strip().lower()
        self.content = setting in ("true", "span_only", "span_and_event")
        """Whether prompts, replies, arguments, results and error texts may be recorded."""

    def start(
        self,
        name: str,
        attributes: Attributes,
        *,
        trace_id: int,
        span_id: int,
        start_ms: int | None = None,
    ) -> Span:
        """Starts the root span of a run's trace, or a child of the root, with the given ids."""
        # The API cannot be told a span's id. A copy of the SDK's tracer can, and still feeds the
        # provider's own sampler and processors.
        tracer: Any = copy.copy(self.tracer)
        tracer.id_generator = _Given(trace_id, span_id)
        is_root = span_id == ids.span_id(trace_id)
        span: Span = tracer.start_span(
            name,
            context=Context() if is_root else self._under_root(trace_id),
            attributes=present(attributes),
            start_time=start_ms and start_ms * 1_000_000,
        )
        return span

    def _under_root(self, trace_id: int) -> Context:
        # The root span is written last, so ask the sampler now whether it will be sampled.
        verdict = self._sampler and self._sampler.should_sample(Context(), trace_id, "run")
        sampled = verdict is None or verdict.decision.is_sampled()
        flags = TraceFlags(TraceFlags.SAMPLED if sampled else TraceFlags.DEFAULT)
        root = SpanContext(trace_id, ids.span_id(trace_id), is_remote=False, trace_flags=flags)
        return trace.set_span_in_context(trace.NonRecordingSpan(root), Context())

    @contextmanager
    def inside(self, span: Span) -> Iterator[None]:
        """Makes a span current, then ends it. Error text is recorded only if content is allowed."""
        with trace.use_span(
            span, end_on_exit=True, record_exception=False, set_status_on_exception=False
        ):
            try:
                yield
            except BaseException as error:
                self.fail(span, type(error).__name__, error)
                raise

    def fail(self, span: Span, kind: str, text: object = None) -> None:
        span.set_attribute("error.type", kind)
        span.set_status(StatusCode.ERROR, printable(text) if self.content and text else None)


@dataclass
class _Given(IdGenerator):
    trace_id: int
    span_id: int

    def generate_trace_id(self) -> int:
        return self.trace_id

    def generate_span_id(self) -> int:
        return self.span_id


def present(attributes: Attributes) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}


def has_span(job: jobs.Job) -> bool:
    """False before the run is bound, when it has no trace, and for a parked job, which repeats."""
    return bool(job.uid) and job.parked is None


def job_name(job: jobs.Job) -> str:
    """Such as "step pay", "undo pay", "ask review" or "migrate"."""
    verb = "step" if isinstance(job.task, jobs.Step) else job.task.tag.lower()
    verb = "call" if isinstance(job.task, jobs.Call) else verb
    return f"{verb} {job.place.node}" if job.place else verb


def job_attributes(job: jobs.Job) -> Attributes:
    place, child = job.place, getattr(job.task, "child", None)
    return {
        "perdure.child.id": getattr(child, "id", child),
        "perdure.queue": job.queue,
        "perdure.version": job.version,
        "perdure.node": place and place.node,
        "perdure.path": place and (place.path or place.node),
        "perdure.visit": place and place.visit,
        "perdure.attempt": place and place.attempt,
        "perdure.effect.key": place.key
        if place and isinstance(job.task, jobs.RunEffect | jobs.Undo | jobs.CallEffect)
        else None,
    }
