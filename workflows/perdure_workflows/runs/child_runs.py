"""Passes a child's outcome to its parent, and the parent's cancel or undo to the child."""

from pydantic_core import to_json

from perdure_protocol import limits
from perdure_protocol.commands import addressed
from perdure_protocol.jobs import RollbackOrder
from perdure_protocol.ledger import LedgerEntry
from perdure_protocol.outbox import ChildOutcome
from perdure_protocol.records import digest
from perdure_protocol.results import Link, NotYet
from perdure_protocol.run import Ending, Rollback
from perdure_protocol.values import StoredValue
from perdure_workflows.history.rollback_plan import has_undo, standing
from perdure_workflows.history.timeline import Timeline
from perdure_workflows.machine.children import heeds
from perdure_workflows.runs import reopening, sending
from perdure_workflows.runs.connection import Connection
from perdure_workflows.runs.log_and_state import state_at
from perdure_workflows.runs.reading import RunView
from perdure_workflows.temporal.requests import RunNotFound


async def outcome_of(view: RunView) -> ChildOutcome | None:
    """How a child that is about to close ends."""
    run = view.run
    if run.ending is None:
        return None
    outcome = ChildOutcome(status=run.ending.status, reason=run.ending.reason, usage=run.usage)
    if outcome.status == "completed":
        final, outcome.versions = await state_at(view, None), run.graph.versions
        if len(to_json(final)) <= limits.CHILD_OUTCOME_BYTES:
            outcome.final = StoredValue(value=final)
    return outcome


async def cancel(
    connection: Connection, parent: str, child: str, *, hold: bool, left: bool = False
) -> None:
    """With `hold`, a child that has ended passes the word on to the runs that it left going.

    Not so one that a rollback has `left`, since no undo will reach those.
    """
    try:
        view = await connection.reader(child).view()
    except RunNotFound:
        return
    word, did = ("hold", "took it back") if hold else ("cancel", "has ended or gone another way")
    run = view.run
    if not view.journal.history.closed and heeds(run, word):
        body = sending.body_of(reason=f"Its parent, run {parent}, {did}.", from_parent=word)
        await sending.signal(connection.temporal, child, "cancel", addressed(body, run.format))
    elif hold and not left and run.ending and run.has_children:
        await cancel_all(connection, child, view.timeline, hold=True)


async def cancel_all(connection: Connection, parent: str, past: Timeline, *, hold: bool) -> None:
    for effect in await standing(past):
        if effect.child is not None:
            await cancel(connection, parent, effect.child, hold=hold, left=effect.status == "left")


async def undo(connection: Connection, parent: str, child: str, key: str) -> list[str] | NotYet:
    """Returns what still stands once the child has closed. `key` is the undo's."""
    try:
        view = await connection.reader(child).view()
    except RunNotFound:
        return ["Temporal no longer has it, so its effects are not known"]
    run, reason = view.run, f"Its parent, run {parent}, took it back."
    canceling, again = digest(key, "cancel"), digest(key, "reopen")
    told = again in run.verdicts or bool(
        (verdict := run.verdicts.get(canceling)) and verdict.accepted
    )
    if not view.journal.history.closed:
        if not (told or run.closed or (run.rollback and run.rollback.command == again)):
            id = sending.new_id() if canceling in run.verdicts else canceling
            body = addressed(sending.body_of(id, undo=True, reason=reason), run.format)
            if not await sending.signal(connection.temporal, child, "cancel", body):
                return NotYet(closing=True)
        return NotYet(closing=run.told_others or run.closed)
    effects = await standing(view.timeline)
    if run.closed and not told and any(e.status != "unknown" and has_undo(run, e) for e in effects):
        await _reopen(connection, view, again, reason)
        return NotYet()
    return await _in_words(view.timeline, effects)


async def _in_words(timeline: Timeline, effects: list[LedgerEntry], where: str = "") -> list[str]:
    """An effect that started a run is told by what stands in that run."""
    said = []
    for effect in effects:
        below = []
        if effect.child is not None and (child := await timeline.of_run(effect.child)):
            below = await _in_words(child, await standing(child), f" of run {effect.child}")
        stands = "may have happened" if effect.status == "unknown" else "stands"
        said += below or [f"'{effect.path}'{where} {stands}"]
    return said


async def _reopen(connection: Connection, view: RunView, command: str, reason: str) -> None:
    """Opens it as for a rollback that was canceled with `undo`, which first checks its history."""
    order = RollbackOrder(to=0)
    rollback = Rollback(command=command, order=order, reopens=True, canceled=True, unwinds=True)
    run = view.run.copy_for("execution", closed=False, rollback=rollback)
    run.ending = Ending(status="canceled", reason=reason, undo=True)
    run.previous = Link(execution=view.journal.execution)
    await reopening.start(connection.temporal, view, run)
