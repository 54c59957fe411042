"""Records a span for each attempt. Activities are never replayed, so no span is duplicated."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from perdure_activities.observer import ModelCall, Observer, RemoteCall, Try
from perdure_protocol import jobs, results
from perdure_protocol.manifest import leaf
from perdure_strategies.agents.calls import Call
from perdure_worker.telemetry import genai, ids
from perdure_worker.telemetry.instruments import Instruments
from perdure_worker.telemetry.spans import Spans, has_span, job_attributes, job_name, present


class StepObserver(Observer):
    def __init__(self, spans: Spans, instruments: Instruments) -> None:
        self._spans, self._instruments = spans, instruments

    @contextmanager
    def job(self, current: Try) -> Iterator[None]:
        with super().job(current):
            if has_span(current.job):
                with self._traced(current):
                    yield
            else:
                yield

    @contextmanager
    def _traced(self, current: Try) -> Iterator[None]:
        job, place = current.job, current.job.place
        labels = present(
            {"perdure.strategy": current.strategy, "perdure.node": place and place.node}
        )
        trace_id = ids.trace_id(current.run_id, job.uid)
        span = self._spans.start(
            job_name(job),
            {**labels, "perdure.run.id": current.run_id, **job_attributes(job)},
            trace_id=trace_id,
            span_id=ids.span_id(trace_id, current.execution, job.number),
        )
        if _is_retry(job):
            self._instruments.retries.add(1, labels)
        began = time.monotonic()
        with self._spans.inside(span):
            yield
            assert current.report is not None
            result = current.report.result
            if isinstance(result, results.Stepped) and result.also:
                span.set_attribute("perdure.also", result.also)
            if fate := getattr(result, "fate", None):
                span.set_attribute("perdure.effect.outcome", fate)
            if trouble := _trouble(result):
                self._spans.fail(span, *trouble)
                labels["error.type"] = trouble[0]
            if place and _is_try(job, result):
                self._instruments.try_duration.record(time.monotonic() - began, labels)

    def node(self, path: str, state: object) -> AbstractContextManager[None]:
        unseen = super().node(path, state)
        # Only the node named after the tool runs it. The call's other nodes get no tool span.
        if isinstance(state, Call) and leaf(path) == state.tool:
            return genai.local_tool(self._spans, state)
        return unseen

    def model(self, call: ModelCall) -> AbstractContextManager[None]:
        return genai.chat(self._spans, self._instruments, call)

    def remote_tool(self, call: RemoteCall) -> AbstractContextManager[None]:
        return genai.remote_tool(self._spans, call)


def _is_try(job: jobs.Job, result: results.Result) -> bool:
    """False for the jobs around a wait, and around a call, which the run's observer times."""
    around = isinstance(result, results.Prepared | results.Keyed | results.NotYet)
    return not (around or isinstance(job.task, jobs.LookAtChild) or _ends_a_call(job))


def _ends_a_call(job: jobs.Job) -> bool:
    return getattr(job.task, "call_end", None) is not None


def _is_retry(job: jobs.Job) -> bool:
    if (place := job.place) is None or _ends_a_call(job):
        return False
    if isinstance(job.task, jobs.RunNode | jobs.RunEffect | jobs.Undo):
        return place.attempt > 1
    # An approval, a sleep or a block takes several jobs, and `attempt` counts them all.
    return bool(place.failures or place.delays)


def _trouble(result: results.Result) -> tuple[str, str] | None:
    """The type and the text of what went wrong, if anything did."""
    match result:
        case results.Faulted(error=error) | results.Stepped(error=error) if error:
            return error.type, error.message
        case results.Ended(status="failed"):
            return "Fail", result.reason
        case results.Stalled():
            return "Stalled", result.reason
    return None
