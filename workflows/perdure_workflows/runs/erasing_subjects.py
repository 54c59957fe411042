"""Erases every run and fact about one person, even while others start, fork or reopen such runs.

It erases what it finds and looks again, until a look finds nothing. A run that starts too late for
that look erases itself: see `erasing.confirm_source` and `erasing.confirm_noted`.
"""

from collections.abc import Collection

from temporalio.client import Client

from perdure_protocol.errors import PerdureError
from perdure_store.blob_store import BlobStore
from perdure_store.facts import Facts
from perdure_strategies.memory import checked_subject
from perdure_workflows.runs import erasing, erasing_events, subjects
from perdure_workflows.runs.connection import Connection
from perdure_workflows.runs.erasing import Description, Erasure


async def erase_subject(connection: Connection, subject: str, *, end: bool) -> Erasure:
    checked_subject(subject)
    temporal, blobs = connection.temporal, connection.blobs
    has_events = await erasing_events.may_exist(temporal)
    erased = Erasure(runs=[], ended=[], facts=0)
    for rounds_done in range(erasing.ROUNDS + 1):
        if blobs is None or has_events:
            await erasing.wait_for_list(temporal)
        lines = await subjects.index(blobs).find(subject) if blobs else []
        runs = await _look(temporal, subject, {line.path[1] for line in lines}, erased.runs)
        if rounds_done:
            await _require_erasable(blobs, subject, runs, rounds_done, end=end)
        if has_events and (end or not any(map(erasing.is_open, filter(None, runs.values())))):
            # First, since only the runs' histories tell for which keys they waited.
            erased.events += await erasing_events.erase_about(connection, subject, runs)
        ended = await erasing.erase_all(temporal, blobs, runs, end=end)
        erased.runs, erased.ended = sorted({*erased.runs, *runs}), sorted({*erased.ended, *ended})
        if blobs is not None:  # Only the lines that this round has seen to.
            await subjects.index(blobs).remove(lines)
        if not runs:
            break
    if blobs is not None:  # Last, so that no run is left to write new facts.
        erased.facts = await Facts(blobs).forget(subject, None, None)
    return erased


async def _look(
    temporal: Client, subject: str, noted: set[str], erased: Collection[str]
) -> dict[str, Description | None]:
    """The subject's runs. One that Temporal does not have may have left values in the store."""
    runs: dict[str, Description | None] = {}
    # An erased id is asked for again: its run may have been reopened, or have been about to start.
    for run_id in sorted({*noted, *erased, *await subjects.listed(temporal, subject)}):
        if (found := await erasing.described(temporal, run_id)) is None:
            if run_id in noted or run_id not in erased:
                runs[run_id] = None
        elif subject == await subjects.subject_of(temporal, found.workflow_execution_info):
            runs[run_id] = found
    return runs


async def _require_erasable(
    blobs: BlobStore | None,
    subject: str,
    runs: dict[str, Description | None],
    rounds_done: int,
    *,
    end: bool,
) -> None:
    try:
        erasing.require_erasable(runs, rounds_done, end=end)
    except PerdureError:
        for run_id in runs:  # An earlier round may have removed its line, and the list may lag.
            await subjects.note(blobs, subject, run_id)
        raise
