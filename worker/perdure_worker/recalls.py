"""Keeps an effect that lay in a named queue from acting after its run was told to stop."""

from temporalio.client import Client

from perdure_activities.attempt import Superseded
from perdure_protocol.errors import PerdureError
from perdure_worker.attempts import HistoryAttempt
from perdure_workflows.temporal.requests import describe, now_ms


async def is_recalled(temporal: Client, attempt: HistoryAttempt) -> bool:
    """Whether the run wants this job back, counting the commands that no worker has seen yet.

    The run recalls its jobs itself. But that takes a moment, and a worker of its own queue.
    """
    run_id, execution, job = attempt.run_id, attempt.execution, attempt.job
    try:
        info = (await describe(temporal, run_id, execution)).workflow_execution_info
        async with attempt.journals.up_to(run_id, execution, job) as journal:
            await journal.read(until=lambda history: history.length >= info.history_length)
            fold, unseen = journal.history.fold, journal.history.waiting(now_ms())
            run = fold.then(unseen).run if unseen else fold.run
            return any(each.job == job and each.recalled for each in run.all_progress())
    except PerdureError:
        raise Superseded from None
