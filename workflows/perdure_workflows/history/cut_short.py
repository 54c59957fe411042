"""Settles the account of a run that Temporal closed before the machine did, as on terminate."""

from collections.abc import Collection, Sequence

from perdure_protocol.events import Event, JobEnded, Reset, Started
from perdure_protocol.jobs import ACTING
from perdure_protocol.position import Doubt, all_visits
from perdure_protocol.run import Entry, Run
from perdure_workflows.history.fold import Fold
from perdure_workflows.machine import doubts
from perdure_workflows.machine.turn import Turn

_DOUBTS_NAMED = 10


def settled(fold: Fold, unseen: Sequence[Event], unstarted: Collection[int], at_ms: int) -> Fold:
    """A copy of the fold whose ledger says what is known of the effects and undos in flight.

    `unseen` are the events that no workflow task took. `unstarted` are the jobs that no worker
    took. Any other effect or undo may have begun, so it is in doubt.
    """
    fold = _opened(fold, unseen).then(event for event in unseen if isinstance(event, Reset))
    run, acting = fold.run, acting_jobs(fold.run)
    blocked, run.run_task.blocked = run.run_task.blocked, True  # So that nothing new is started.
    for event in unseen:
        if isinstance(event, JobEnded) and event.job in acting:
            fold.feed(event)
    run.run_task.blocked = blocked

    turn, begun = Turn(fold.machine.id, run, at_ms), acting_jobs(run).difference(unstarted)
    for loc in all_visits(run.root):
        if loc.visit.job in begun:
            doubts.note_outcome(turn, loc.visit, loc, "unknown")
        elif loc.visit.yet_to_happen:
            turn.account(loc, "not_done", "not done")
    for undo in run.undos:
        if undo.job in begun:
            undo.doubt = Doubt(since_ms=at_ms)
        doubts.give_up(turn, undo)
    fold.log += (output for output in turn.outputs if isinstance(output, Entry))
    return fold


def _opened(fold: Fold, unseen: Sequence[Event]) -> Fold:
    """An execution that no workflow task began still has the run that it was to carry on."""
    started = next((event for event in unseen if isinstance(event, Started)), None)
    if started is None or started.opening.run is None:
        return fold
    run = started.opening.run.clone()
    blocked, run.run_task.blocked = run.run_task.blocked, True  # So that nothing new is started.
    opening = started.opening.model_copy(update={"run": run})
    fold = fold.then([started.model_copy(update={"opening": opening})])
    fold.run.run_task.blocked = blocked
    return fold


def acting_jobs(run: Run) -> set[int]:
    """The jobs in flight that run an effect or an undo."""
    return {each.job for each in run.all_progress() if each.job and each.doing in ACTING}


def doubts_in_words(run: Run) -> list[str]:
    """A sentence for each effect and undo in doubt, as far as a status has room."""
    found = [(f"Effect '{loc.path}'", loc.visit) for loc in all_visits(run.root)]
    named = [*found, *((f"The undo of '{undo.effect.path}'", undo) for undo in run.undos)]
    said = [
        f"{name} {'did happen' if progress.did_happen else 'may or may not have happened'} "
        f"(key {progress.key})."
        for name, progress in named
        if progress.doubt
    ]
    more = len(said) - _DOUBTS_NAMED
    return said[:_DOUBTS_NAMED] + ([f"The log has {more} more in doubt."] if more > 0 else [])
