"""Finds one person's runs and facts. It uses no search attribute, since those are not encrypted."""

from contextlib import suppress
from typing import NamedTuple

from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.client import Client

from perdure_protocol import stored_names, wire
from perdure_protocol.errors import InvalidValue, Unavailable
from perdure_store.blob_store import BlobStore
from perdure_store.facts import Facts
from perdure_store.record_store import RecordStore
from perdure_strategies.memory import checked_subject
from perdure_workflows.runs.listing import LATEST
from perdure_workflows.temporal.requests import now_ms
from perdure_workflows.temporal.visibility import memo_value, search


def index(blobs: BlobStore) -> RecordStore:
    """Run start times, by `subject, run id`. Unlike Temporal's list, it never lags or expires."""
    return RecordStore(blobs, stored_names.SUBJECTS)


class Note(NamedTuple):
    """A line that was added to the index, and its key in the store."""

    subject: str
    run_id: str
    key: str


async def note(blobs: BlobStore | None, subject: str | None, run_id: str) -> Note | None:
    """Adds the run to the subject's index. Call it before writing anything else for the run."""
    if blobs is None or subject is None:
        return None
    return Note(subject, run_id, await index(blobs).put([subject, run_id], now_ms()))


async def was_removed(blobs: BlobStore, note: Note) -> bool:
    with suppress(Unavailable):  # The run has started, so an outage must not fail its start.
        # `gc` may have moved the line to another key, which it writes before it removes this one.
        return not (
            await blobs.store.records(note.key)
            or await index(blobs).find(note.subject, note.run_id)
        )
    return False


async def subject_of(temporal: Client, info: WorkflowExecutionInfo) -> str | None:
    if wire.MEMO not in info.memo.fields:
        return None
    try:
        summary = await memo_value(temporal, info, wire.MEMO)
    except Unavailable as error:
        raise Unavailable(
            f"Cannot tell whom run {info.execution.workflow_id} is about. {error} If that key is "
            "lost, erase the run by its id."
        ) from error
    subject: str | None = summary.get("subject")
    return subject


async def listed(temporal: Client, subject: str) -> set[str]:
    """The subject's runs in Temporal's list. Someone else's run may have one of the ids now."""
    return {
        info.execution.workflow_id
        async for info in search(temporal, LATEST)
        if await subject_of(temporal, info) == subject
    }


def facts(blobs: BlobStore | None) -> Facts:
    if blobs is None:
        raise Unavailable("Memory is kept in the store. Set PERDURE_STORE as the workers have it.")
    return Facts(blobs)


async def forget(
    blobs: BlobStore | None, subject: str | None, concept: str | None, id: str | None
) -> int:
    if subject is None and concept is None and id is None:
        raise InvalidValue("Say what to forget: a subject, a concept or a fact's id.")
    return await facts(blobs).forget(checked_subject(subject), concept, id)
