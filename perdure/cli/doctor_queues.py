"""Checks for `perdure doctor` that each queue besides a strategy's own has a worker."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from temporalio.api.enums.v1 import PendingActivityState
from temporalio.client import Client

from perdure.cli.doctor_finding import Finding
from perdure.cli.status_output import count
from perdure_protocol.errors import PerdureError
from perdure_protocol.manifest import Manifest
from perdure_protocol.stored_names import NAMED_QUEUE
from perdure_workflows.runs import listing
from perdure_workflows.temporal.rates import in_words, rates
from perdure_workflows.temporal.requests import RunNotFound, describe
from perdure_workflows.temporal.visibility import workers

_RUNS_LOOKED_AT = 1_000
_RUNS_DESCRIBED = 100
_SCHEDULED = PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED


async def examine(temporal: Client, manifests: Sequence[Manifest]) -> list[Finding]:
    """A finding for each queue that these strategies name, or in which a run's step lies."""
    try:
        queues = sorted({*_named_in(manifests), *await _in_use(temporal)})
        return [await _finding(temporal, queue) for queue in queues]
    except PerdureError:
        return []  # The check of the workers fails too, and says why.


def _named_in(manifests: Sequence[Manifest]) -> Iterator[str]:
    for spec in (spec for manifest in manifests for spec in manifest.nodes.values()):
        if spec.queue:
            yield NAMED_QUEUE + spec.queue
        elif spec.activity:
            yield spec.activity.task_queue


async def _in_use(temporal: Client) -> set[str]:
    found, seen, described = set[str](), 0, 0
    async for run in listing.summaries(temporal, listing.Filter(only_open=True)):
        if run.status == "working":
            described += 1
            with suppress(RunNotFound):
                pending = (await describe(temporal, run.id)).pending_activities
                lying = (each for each in pending if each.state == _SCHEDULED)
                found |= {e.activity_options.task_queue.name for e in lying} - {run.strategy, ""}
        if (seen := seen + 1) == _RUNS_LOOKED_AT or described == _RUNS_DESCRIBED:
            break
    return found


async def _finding(temporal: Client, task_queue: str) -> Finding:
    name, serving = task_queue.removeprefix(NAMED_QUEUE), len(await workers(temporal, task_queue))
    check = f"task queue {name}" if name == task_queue else f"queue {name}"
    said, mend = f"It had {count(serving, 'worker')} in the last minute.", None
    if name == task_queue:
        mend = None if serving else "Start the worker that has its activities."
    elif not serving:
        mend = f"Start one with `perdure worker TARGET --queue {name}`."
    elif len(found := await rates(temporal, task_queue)) > 1:
        mend = f"They disagree on its rate: {in_words(*found)}. Give them all the same Queue."
    return Finding(check, "warning", f"{said} {mend}") if mend else Finding(check, "ok", said)
