"""Says which runs a command for many must pass over, and which it must leave for a person."""

from typing import Literal, NamedTuple

from perdure_protocol.ledger import Undoing
from perdure_protocol.position import Progress, Visit
from perdure_protocol.run import Run
from perdure_workflows.history.rollback_plan import standing
from perdure_workflows.machine.status import status_of
from perdure_workflows.machine.summary import summary_of
from perdure_workflows.runs.concurrently import for_each
from perdure_workflows.runs.connection import Connection
from perdure_workflows.runs.reading import RunView
from perdure_workflows.temporal.requests import RunNotFound


class Hindrance(NamedTuple):
    outcome: Literal["needs_person", "skipped"]
    reason: str


def against_pause(run: Run) -> Hindrance | None:
    return Hindrance("skipped", "It is paused already.") if run.paused else None


def against_resume(view: RunView, *, by_cause: bool) -> Hindrance | None:
    """A resume lifts all that holds a run. With a cause, it was meant for that one alone."""
    run, run_id = view.run, view.journal.run_id
    if (status := status_of(run)[0]) not in ("blocked", "paused") and not run.paused:
        return Hindrance("skipped", f"It is {status} now.")
    if any(each.blocked and _needs_a_word(each) for each in run.all_progress()):
        return _in_doubt(run_id)
    alone, cause = f"To go on, run `perdure resume {run_id}`.", summary_of(run).cause
    if run.paused and by_cause:
        return Hindrance("needs_person", f"Someone has paused it as well. {alone}")
    if run.reroute_warning and not (by_cause and cause and cause.kind == "held"):
        return Hindrance("needs_person", run.reroute_warning)
    if run.paused and _is_untouched_copy(view):
        copy = "It is a fork or an import, whose source may still be running."
        return Hindrance("needs_person", f"{copy} {alone}")
    return None


def _needs_a_word(work: Progress) -> bool:
    """An effect in doubt needs none if it is idempotent, or only its `reconcile` has failed."""
    if work.cause is not None:
        return work.cause.kind in ("in_doubt", "kept") or bool(work.doubt and work.doubt.raised)
    if not isinstance(work, Visit):  # Format 1 has no cause, and no doubt of an undo that raised.
        return isinstance(work, Undoing)
    return work.unsettled and not (work.doubt and work.doubt.idempotent)


def _is_untouched_copy(view: RunView) -> bool:
    log = view.fold.log  # A copy's first entry names its source.
    is_copy = bool(log) and log[0].kind == "start" and log[0].detail is not None
    return is_copy and all((entry.kind, entry.summary) != ("command", "resume") for entry in log)


async def against_cancel(connection: Connection, view: RunView, *, undo: bool) -> Hindrance | None:
    """A cancel reaches a run's descendants, so it is left if any of those would be."""
    if own := _against_own_cancel(view, undo=undo):
        return own
    return await _among_children(connection, view, undo=undo)


def _against_own_cancel(view: RunView, *, undo: bool) -> Hindrance | None:
    """A second cancel would drop the undos of the first, and any cancel would bury a doubt."""
    run, run_id = view.run, view.journal.run_id
    undoing = run.rollback or run.undos or (run.ending and run.ending.undo)
    if any(each.doubt and each.job is None for each in run.all_progress()):
        return _in_doubt(run_id)
    if undoing and any(each.blocked for each in run.undos):
        failed = f"One of its undos has failed. See `perdure status {run_id}`."
        return Hindrance("needs_person", failed)
    if run.ending and (undoing or not undo):
        return Hindrance("skipped", f"It is ending as {run.ending.status} already.")
    if undoing:
        cut_short = "It is being rolled back, and a cancel would cut that short."
        return Hindrance("needs_person", cut_short)
    return None


async def _among_children(connection: Connection, view: RunView, *, undo: bool) -> Hindrance | None:
    async def of_child(run_id: str) -> Hindrance | None:
        try:
            child = await connection.reader(run_id).view()
        except RunNotFound:
            return None
        if child.journal.history.closed:  # An undo goes on to the runs that it left going.
            return await _among_children(connection, child, undo=undo) if undo else None
        found = await against_cancel(connection, child, undo=undo)
        if found is None or found.outcome == "skipped":
            return None
        return found._replace(reason=f"It would cancel run {run_id} too. {found.reason}")

    effects = await standing(view.timeline) if view.run.has_children else []
    children = dict.fromkeys(effect.child for effect in effects if effect.child)
    return next(iter(await for_each(children, of_child)), None)


def _in_doubt(run_id: str) -> Hindrance:
    doubt = f"An outcome is in doubt. `perdure status {run_id}` says how to resolve it."
    return Hindrance("needs_person", doubt)
