"""Names how a run stands, so that a resume or a cancel can be bound to what its sender saw."""

from perdure_protocol.records import digest
from perdure_protocol.run import Run, Verdict
from perdure_workflows.machine.turn import refused
from perdure_workflows.runs.reading import RunView
from perdure_workflows.runs.unresolved import unresolved


def is_undoing(run: Run) -> bool:
    """A cancel with no undo would then cut the undos short."""
    return not run.closed and bool(run.rollback or run.undos or (run.ending and run.ending.undo))


def token_of(view: RunView) -> str:
    """Covers the doubts, the hold, the pause and the undoing. Ordinary steps do not change it."""
    run = view.run
    pauses = (
        e.at_ms for e in reversed(view.fold.log) if (e.kind, e.summary) == ("command", "pause")
    )
    doubts = [each.shown.attempt for each in unresolved(run)]
    pause = next(pauses, 0) if run.paused else None
    return digest(doubts, run.reroute_warning, pause, is_undoing(run), run.epoch)[:12]


def refusal_if_changed(view: RunView, seen: str | None) -> Verdict | None:
    if seen in (None, token_of(view)):
        return None
    return refused(
        f"Run {view.journal.run_id} has changed since you looked: in a doubt, a hold, a pause "
        "or an undo. Nothing was done. Look at it again."
    )
