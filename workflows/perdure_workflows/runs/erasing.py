"""Erases runs from Temporal and the store. To finish an interrupted erasure, run it again."""

import asyncio
import time
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass, field

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import PendingActivityState
from temporalio.api.workflowservice.v1 import (
    DeleteWorkflowExecutionRequest,
    DescribeWorkflowExecutionResponse,
    GetWorkflowExecutionHistoryRequest,
    TerminateWorkflowExecutionRequest,
)
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from perdure_protocol import wire
from perdure_protocol.checkpoint_file import claim_name
from perdure_protocol.errors import InvalidValue, Unavailable
from perdure_protocol.events import Started
from perdure_protocol.records import View
from perdure_store.blob_store import BlobStore
from perdure_store.facts import Facts
from perdure_workflows.history.execution import History
from perdure_workflows.runs import listing, sending, subjects
from perdure_workflows.temporal.requests import RunNotFound, describe, is_closed, translated
from perdure_workflows.temporal.store_binding import require_bound
from perdure_workflows.temporal.visibility import executions

ROUNDS = 5
"""How often an erasure deletes what it finds, before it gives up on runs that keep coming."""

_DELETE_SECONDS = 90.0
_LIST_SECONDS = 60.0
_STARTED = PendingActivityState.PENDING_ACTIVITY_STATE_STARTED

Description = DescribeWorkflowExecutionResponse


class Erasure(View):
    runs: list[str]
    ended: list[str]
    """The runs that were still open, and so were terminated."""
    facts: int
    events: int = 0
    """The published events that no run had taken."""


async def erase_run(
    temporal: Client, blobs: BlobStore | None, run_id: str, *, end: bool
) -> Erasure:
    found = await described(temporal, run_id)
    if found is not None and not is_run(found):
        raise RunNotFound(f"'{run_id}' is a Temporal workflow, but not a run of Perdure's.")
    # Query the store first, so that an outage fails here and does not leave the run half erased.
    owned = blobs is not None and run_id in await blobs.store.owners()
    if found is None and not owned and not await _chain(temporal, run_id, None):
        raise RunNotFound(f"There is no run '{run_id}'. See `perdure list`.")
    ended = await erase_all(temporal, blobs, {run_id: found}, end=end)
    for rounds_done in range(1, ROUNDS + 1):
        if found is None or (again := await _reopened(temporal, found)) is None:
            break
        require_erasable({run_id: again}, rounds_done, end=end)
        ended = await erase_all(temporal, blobs, {run_id: again}, end=end) or ended
    if blobs is not None:
        # A run whose key is lost can still be erased. Its index entry stays, but is unreadable.
        with suppress(Unavailable):
            subject = found and await subjects.subject_of(temporal, found.workflow_execution_info)
            index = subjects.index(blobs)
            lines = await (index.find(subject, run_id) if found else index.find())
            await index.remove(line for line in lines if line.path[1] == run_id)
    return Erasure(runs=[run_id], ended=ended, facts=0)


async def _reopened(temporal: Client, erased: Description) -> Description | None:
    """The execution that a rollback gave the run while it was being erased, if any."""
    was = erased.workflow_execution_info
    found = await described(temporal, was.execution.workflow_id)
    if found is not None and wire.STARTED in (now := found.workflow_execution_info).memo.fields:
        with suppress(Unavailable):  # Nobody can reopen a run whose key is lost.
            if await listing.started_ms(temporal, now) == await listing.started_ms(temporal, was):
                return found
    return None


async def erase_all(
    temporal: Client, blobs: BlobStore | None, runs: dict[str, Description | None], *, end: bool
) -> list[str]:
    """Returns the runs that were open. After a first round, call `require_erasable` before it."""
    if (opened := _open(runs)) and not end:
        raise InvalidValue(
            f"Nothing was erased, since run {', '.join(opened[:10])} is still open. Cancel it "
            "first, or add --yes (in Python, end=True) to end it with nothing undone."
        )
    if blobs is not None and None in runs.values():
        await require_bound(temporal, blobs.store)
    await _erase(temporal, blobs, runs)
    return opened


def require_erasable(runs: dict[str, Description | None], rounds_done: int, *, end: bool) -> None:
    """Raises if an erasure that has begun must leave some of the runs that appeared meanwhile."""
    if (opened := _open(runs)) and not end:
        raise InvalidValue(
            f"The erasure is not finished: run {', '.join(opened[:10])} was started or reopened "
            "meanwhile, and is still open. Run this again with --yes (in Python, end=True), to "
            "end it with nothing undone."
        )
    if runs and rounds_done >= ROUNDS:
        raise Unavailable(
            f"The erasure is not finished: run {', '.join(list(runs)[:10])} is left, since runs "
            "keep being started or reopened. Stop what does that, then run this again."
        )


async def confirm_source(
    temporal: Client, blobs: BlobStore | None, run_id: str, source: str, execution: str
) -> None:
    """Erases a run that has just started, if the execution that it was copied from is gone.

    If the source is still there, any erasure of it has yet to look again, and will find the copy.
    """
    if await described(temporal, source, execution) is None:
        await _withdraw(temporal, blobs, run_id)
        copy = "the rollback" if run_id == source else f"its fork {run_id}"
        raise RunNotFound(f"Run {source} was erased meanwhile, so {copy} was erased too.")


async def confirm_noted(temporal: Client, blobs: BlobStore | None, note: subjects.Note) -> None:
    """Erases a run that has just started, if an erasure took its index line and its values.

    If the line is still there, any erasure has yet to remove it and look again.
    """
    if blobs is not None and await subjects.was_removed(blobs, note):
        await _withdraw(temporal, blobs, note.run_id)
        raise InvalidValue(
            f"Run {note.run_id} was erased as it started, since all about its subject was being "
            "erased. If it is still wanted, start it again."
        )


async def confirm_outlived(
    temporal: Client, blobs: BlobStore | None, run_id: str, subject: str | None, visit: str
) -> None:
    """Erases what an effect has stored, if its run was erased while it was at work.

    If the run is still there, any erasure of it has yet to clear the store.
    """
    if blobs is not None and await described(temporal, run_id) is None:
        if subject:
            await Facts(blobs).forget_from(subject, visit)
        await blobs.store.release(run_id)


async def _withdraw(temporal: Client, blobs: BlobStore | None, run_id: str) -> None:
    found = await described(temporal, run_id)
    await _erase(temporal, blobs, {run_id: found})
    subject = found and await subjects.subject_of(temporal, found.workflow_execution_info)
    if blobs is not None and subject:
        index, facts = subjects.index(blobs), Facts(blobs)
        for fact in await facts.listed(subject, None):  # A worker may have taken a step of it.
            if fact.run == run_id:
                await facts.forget(subject, None, fact.id)
        await index.remove(await index.find(subject, run_id))


def _open(runs: dict[str, Description | None]) -> list[str]:
    return [run_id for run_id, found in runs.items() if found and is_open(found)]


async def _erase(
    temporal: Client, blobs: BlobStore | None, runs: dict[str, Description | None]
) -> None:
    quiet_at = 0.0
    for run_id in _open(runs):
        quiet_at = max(quiet_at, await _end(temporal, run_id))
        runs[run_id] = await described(temporal, run_id)  # It may have continued as new.
    doomed = [await delete(temporal, run_id, found) for run_id, found in runs.items()]
    await asyncio.sleep(quiet_at - time.monotonic())
    try:
        await deleted(temporal, [each for chain in doomed for each in chain])
    finally:
        if blobs is not None:
            for run_id in runs:
                await blobs.store.release(run_id)


async def _end(temporal: Client, run_id: str) -> float:
    """Terminates a run, with no worker. Returns the monotonic time by which its steps will stop."""
    found = await described(temporal, run_id) or Description()
    request = TerminateWorkflowExecutionRequest(
        namespace=temporal.namespace,
        workflow_execution=WorkflowExecution(workflow_id=run_id),
        reason="Erased.",
        identity=temporal.identity,
    )
    await _unless_gone(temporal.workflow_service.terminate_workflow_execution(request, retry=True))
    # A worker learns of the termination at its next heartbeat. For effects, see `confirm_outlived`.
    steps = (each for each in found.pending_activities if each.state == _STARTED)
    beats = (step.activity_options.heartbeat_timeout.ToMilliseconds() / 1000 for step in steps)
    return time.monotonic() + max(beats, default=0)


async def delete(
    temporal: Client, run_id: str, found: Description | None
) -> list[WorkflowExecution]:
    """Asks Temporal to delete a closed run. It does so in the background: see `deleted`."""
    doomed = await _chain(temporal, run_id, found)
    for execution in doomed:
        await delete_execution(temporal, execution)
    return doomed


async def delete_execution(temporal: Client, execution: WorkflowExecution) -> None:
    request = DeleteWorkflowExecutionRequest(
        namespace=temporal.namespace, workflow_execution=execution
    )
    await _unless_gone(temporal.workflow_service.delete_workflow_execution(request, retry=True))


async def deleted(temporal: Client, doomed: list[WorkflowExecution]) -> None:
    deadline = time.monotonic() + _DELETE_SECONDS
    for execution in doomed:
        while await described(temporal, execution.workflow_id, execution.run_id):
            if time.monotonic() > deadline:
                raise Unavailable(
                    f"Temporal has agreed to delete run {execution.workflow_id}, but has not done "
                    "so yet. Run this again in a few minutes, to finish and to be sure."
                )
            await asyncio.sleep(0.1)


async def _chain(
    temporal: Client, run_id: str, found: Description | None
) -> list[WorkflowExecution]:
    """A run's executions and its import's claim, with the newest execution last.

    Uses both Temporal's list, which may lag, and the links, which stop at a deleted execution.
    """
    newest = [found.workflow_execution_info.execution.run_id] if found else []
    waiting, chain = [*await executions(temporal, run_id), *newest], []
    seen = set()
    while waiting:
        if (execution := waiting.pop()) not in seen:
            seen.add(execution)
            if links := await _links(temporal, run_id, execution):
                chain += [WorkflowExecution(workflow_id=run_id, run_id=execution), *links.claims]
                waiting += links.earlier
    return chain[::-1]


@dataclass
class _Links:
    earlier: list[str]
    claims: list[WorkflowExecution] = field(default_factory=list)


async def _links(temporal: Client, run_id: str, execution: str) -> _Links | None:
    """None if the execution is gone, not a run, or open: a newer run must not be erased."""
    found = await described(temporal, run_id, execution)
    if found is None or is_open(found) or not is_run(found):
        return None
    request = GetWorkflowExecutionHistoryRequest(
        namespace=temporal.namespace,
        execution=WorkflowExecution(workflow_id=run_id, run_id=execution),
        maximum_page_size=1,
        skip_archival=True,
    )
    try:
        page = await temporal.workflow_service.get_workflow_execution_history(request, retry=True)
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise translated(error, run_id) from error
        return None
    first = page.history.events[0]
    if earlier := first.workflow_execution_started_event_attributes.continued_execution_run_id:
        return _Links([earlier])
    with suppress(Unavailable):  # If the run's key is lost, Temporal's list finds the rest.
        started = await History(run_id, temporal.data_converter, temporal.namespace).decode(first)
        if isinstance(started, Started) and (run := started.opening.run) is not None:
            if run.previous is not None:
                return _Links([run.previous.execution])
            if claim := await described(temporal, claim_name(run)):
                return _Links([], [claim.workflow_execution_info.execution])
    return _Links([])


async def described(temporal: Client, run_id: str, execution: str = "") -> Description | None:
    try:
        return await describe(temporal, run_id, execution)
    except RunNotFound:
        return None


def is_open(found: Description) -> bool:
    return not is_closed(found.workflow_execution_info)


def is_run(found: Description) -> bool:
    """Goes by the memo alone, so that no other workflow in the namespace is ever deleted."""
    return wire.MEMO in found.workflow_execution_info.memo.fields


async def _unless_gone(call: Awaitable[object]) -> None:
    try:
        await call
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise translated(error, "") from error


async def wait_for_list(temporal: Client) -> None:
    """Waits until Temporal's list shows a workflow that starts now, and so those before it."""
    name, deadline = f"perdure.erasure.{sending.new_id()}", time.monotonic() + _LIST_SECONDS
    await sending.claim(temporal, name, "")
    while not (shown := await executions(temporal, name)):
        if time.monotonic() > deadline:
            raise Unavailable(
                "The erasure is not finished: Temporal's list of runs is over a minute behind, so "
                "it may lack some. Run this again in a few minutes."
            )
        await asyncio.sleep(0.1)
    await delete_execution(temporal, WorkflowExecution(workflow_id=name, run_id=shown[0]))
