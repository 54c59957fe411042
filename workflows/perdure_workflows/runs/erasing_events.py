"""Erases events that no run has taken. One that was taken is in its run's history alone."""

from collections.abc import Callable, Collection
from contextlib import suppress

from temporalio.client import Client

from perdure_protocol import formats
from perdure_protocol.errors import Unavailable
from perdure_protocol.events import JobEnded
from perdure_protocol.results import Keyed
from perdure_protocol.stored_names import REGISTRATION_TYPE
from perdure_protocol.waitlists import Drop, Envelope
from perdure_workflows.runs import erasing, publishing, subjects
from perdure_workflows.runs.connection import Connection
from perdure_workflows.runs.erasing import Erasure
from perdure_workflows.temporal import stored_records
from perdure_workflows.temporal.requests import RunNotFound
from perdure_workflows.temporal.visibility import page
from perdure_workflows.waitlists import letters, names


async def _waitlists_of(connection: Connection, runs: Collection[str]) -> set[str]:
    """The waitlists on which these runs have waited, and on which no other run waits now."""
    found: set[str] = set()
    for run_id in runs:
        with suppress(RunNotFound, Unavailable):  # A run whose key is lost can still be erased.
            view = await connection.reader(run_id).view()
            specs = view.run.manifest.nodes.values() if view.run.manifest else ()
            if any(spec.keyed for spec in specs):
                async for fold in view.timeline.segments():
                    reports = (e.report.result for e in fold.events if isinstance(e, JobEnded))
                    found |= {each.waitlist for each in reports if isinstance(each, Keyed)}
    for id in list(found):
        waiters = (await letters.read(connection.temporal, id, connection.clock())).waiters
        for other in {waiter.run for waiter in waiters.values()}.difference(runs):
            if (run := await erasing.described(connection.temporal, other)) and erasing.is_open(
                run
            ):
                found.remove(id)
                break
    return found


async def may_exist(temporal: Client) -> bool:
    """False if no strategy here has keys."""
    return bool((await page(temporal, f"WorkflowType = '{REGISTRATION_TYPE}'", 1, b"")).executions)


async def erase_with_run(connection: Connection, run_id: str, *, end: bool) -> Erasure:
    """Erases a run, and the events of the keys for which it has waited."""
    temporal, events = connection.temporal, 0
    found = await erasing.described(temporal, run_id)
    doomed = found and erasing.is_run(found) and (end or not erasing.is_open(found))
    if found and doomed and (waitlists := await _waitlists_of(connection, [run_id])):
        subject = await subjects.subject_of(temporal, found.workflow_execution_info)
        await erasing.wait_for_list(temporal)
        for id in waitlists:
            prefix = names.record(id, "")
            events += await _erase(connection, prefix, lambda _, e: e.subject in (None, subject))
    erasure = await erasing.erase_run(temporal, connection.blobs, run_id, end=end)
    return erasure.model_copy(update={"events": events})


async def erase_about(connection: Connection, subject: str, runs: Collection[str]) -> int:
    waitlists = await _waitlists_of(connection, runs)

    def is_about(waitlist: str, event: Envelope) -> bool:
        return subject in (event.subject, event.key) or (
            waitlist in waitlists and not event.subject
        )

    return await _erase(connection, names.records_of(None), is_about)


async def erase_key(connection: Connection, strategy: str, key: object) -> int:
    prefix = await publishing.prefix_for(connection.temporal, strategy, key)
    await erasing.wait_for_list(connection.temporal)
    return await _erase(connection, prefix, lambda *_: True)


async def _erase(
    connection: Connection, prefix: str, doomed: Callable[[str, Envelope], bool]
) -> int:
    temporal = connection.temporal
    records = [
        record
        async for record in publishing.records(temporal, prefix)
        if doomed(
            names.of_record(record.execution.workflow_id)[0],
            formats.read(Envelope, record.memo, "An event"),
        )
    ]
    for record in records:
        waitlist, event = names.of_record(record.execution.workflow_id)
        if record.status == "open":
            await letters.send(temporal, waitlist, Drop(event=event))
        await stored_records.remove(temporal, record.execution)
    await erasing.deleted(temporal, [record.execution for record in records])
    return sum(record.status != "removed" for record in records)
