"""Remembers each effect or undo whose worker was taken for dead, and what has happened since."""

from perdure_protocol import limits, results
from perdure_protocol.format1_rules import Rule
from perdure_protocol.ledger import LostAttempt, Undoing
from perdure_protocol.position import Location, Progress
from perdure_protocol.results import Fate, Result
from perdure_protocol.run import Run
from perdure_workflows.machine.turn import Turn

_STATES = {"before": None, "after": None, "status": "unknown"}


def fate_of(result: Result) -> Fate | None:
    """What the result of an effect's or an undo's job says of the call."""
    if isinstance(result, results.Interrupted):
        return "unknown" if result.mark else None
    return "done" if isinstance(result, results.Done) else getattr(result, "fate", None)


def remember(turn: Turn, progress: Progress, loc: Location | None, job: int, mark: str) -> None:
    """Call it before the loss is noted as a doubt."""
    run = turn.run
    if not Rule.LATE_RESULTS.applies(run):
        return
    if isinstance(progress, Undoing):
        effect = progress.effect.model_copy(update=_STATES)
    else:
        assert loc is not None
        effect = turn.entry(loc, "unknown")
    lost = LostAttempt(
        job=job,
        key=progress.key or "",
        undo=loc is None,
        effect=effect,
        step=run.step,
        graph=run.graph.identity,
        idempotent=mark == results.BEGAN_IDEMPOTENT,
        first=progress.doubt is None,
    )
    run.lost = [*run.lost, lost][-limits.REMEMBERED_LOSSES :]


def note_other(run: Run, key: str | None, fate: Fate | None) -> None:
    """Notes what another attempt under this key has told."""
    for lost in (each for each in run.lost if each.key == key and each.others != "done"):
        if fate == "done":
            lost.others = "done"
        elif fate == "reconciled":
            lost.others = lost.others or "found"
        elif fate == "unknown":
            lost.others = "unknown"
