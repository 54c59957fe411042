"""Sends a run the result of an effect or an undo whose activity Temporal has given up on."""

from temporalio.client import Client

from perdure_protocol import wire
from perdure_protocol.events import ReportedLate
from perdure_protocol.jobs import TakeOver
from perdure_protocol.results import LateResult
from perdure_store.blob_store import BlobStore
from perdure_workflows.runs import reopening, sending
from perdure_workflows.runs.reading import Reader
from perdure_workflows.temporal.requests import RunNotFound


async def send(temporal: Client, blobs: BlobStore | None, run_id: str, late: LateResult) -> bool:
    """Returns False if it cannot be recorded, since the run was terminated or is gone.

    A run that has closed meanwhile is opened for a moment, if the result corrects its account.
    """
    while not await sending.signal(temporal, run_id, wire.LATE, late.to_json()):
        try:
            view = await Reader(temporal, blobs, run_id).view()
        except RunNotFound:
            return False
        if not view.journal.history.closed:
            continue
        if not view.run.closed:
            return False
        if view.fold.then([ReportedLate(late=late)]).run.warnings == view.run.warnings:
            break
        shell = view.run.copy_for("shell", takeover=TakeOver(), late=[late])
        await reopening.start(temporal, view, shell)
    return True
