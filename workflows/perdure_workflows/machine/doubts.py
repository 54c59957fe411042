"""Keeps an effect or an undo in doubt, from its fence until an outcome or a person settles it."""

from perdure_protocol import format1_rules, results
from perdure_protocol.format1_rules import Rule
from perdure_protocol.jobs import ACTING
from perdure_protocol.ledger import Undoing
from perdure_protocol.position import Doubt, Location, NodeError, Progress, all_visits
from perdure_protocol.results import Fate, Faulted, Report, Result
from perdure_protocol.run import Run
from perdure_workflows.machine import grants
from perdure_workflows.machine.turn import Turn

# These need no fate: an undo succeeded, a worker turned the job away, or the server's mark tells.
_PLAIN = results.Done | results.HandedBack | results.Outdated | results.Interrupted
# Nor do these, which tell how an activity of someone else's ended, or how a child's undo goes.
_TOLD = results.Called | results.NotYet | results.PartlyUndone


def presumed(turn: Turn, doing: str, report: Report) -> Result:
    """The result to act on. If it does not say what became of its effect, that is unknown."""
    result = report.result
    if not Rule.DOUBT_WITHOUT_FATE.applies(turn.run) or doing not in ACTING or report.untried:
        return result
    if isinstance(result, _PLAIN | _TOLD) or getattr(result, "fate", None):
        return result
    if not isinstance(result, Faulted):
        error = NodeError(node="", type="OutcomeUnknown", message="its worker did not say")
        result = Faulted(error=error)
    return result.model_copy(update={"fate": "unknown"})


def note_outcome(
    turn: Turn,
    progress: Progress,
    loc: Location | None,
    fate: Fate | None,
    *,
    idempotent: bool = False,
    raised: bool = False,
    cause: NodeError | None = None,
) -> None:
    """Records what a failed attempt revealed about whether its effect happened."""
    if fate == "not_done":
        clear(turn, progress)
    elif fate == "unknown":
        progress.doubt = Doubt(since_ms=turn.now_ms, idempotent=idempotent, raised=raised)
        if Rule.DOUBT_CAUSES.applies(turn.run):
            progress.doubt.cause = cause
        if loc is not None:
            turn.account(loc, "unknown", "outcome unknown")
        elif isinstance(progress, Undoing) and Rule.UNDO_DOUBTS_IN_LEDGER.applies(turn.run):
            _undo_unknown(turn, progress)


def clear(turn: Turn, progress: Progress) -> None:
    """Records that the attempt in doubt did not happen."""
    if (
        isinstance(progress, Undoing)
        and progress.doubt
        and Rule.UNDO_DOUBTS_IN_LEDGER.applies(turn.run)
    ):
        effect = progress.effect
        turn.log("undo", "its undo did not happen", path=effect.path, effect=effect)
    progress.doubt = None


def give_up(turn: Turn, undo: Undoing) -> None:
    """Drops an undo at a cancel. The ledger keeps its doubt, so that no rollback repeats it.

    A child that was told to undo its effects goes on with that, and nobody sees how far it gets.
    """
    if undo.effect.child is not None:
        turn.outwait(undo.effect.child)
    if undo.doubt or undo.child:
        _undo_unknown(turn, undo)
    else:
        raised = not Rule.DOUBT_IF_UNDO_RAISED.applies(turn.run) and _raised_in_format1(turn, undo)
        effect = undo.effect.with_status("unknown") if raised else None
        turn.log("undo", "not undone: the run was canceled", path=undo.effect.path, effect=effect)


def hold_unapproved(run: Run) -> None:
    """Keeps an idempotent effect in doubt from being simply repeated, if its yes is void.

    An export puts each effect in flight in doubt, even one whose approval had yet to be checked.
    """
    for loc in all_visits(run.root):
        doubt = loc.visit.doubt
        if doubt and any(grant.shown is None for grant in grants.guarding(run.graph, loc)):
            loc.visit.doubt = doubt.model_copy(update={"idempotent": False})


def recover(turn: Turn) -> None:
    """At an upgrade from format 1, makes up for the doubts that it took too lightly."""
    hold_unapproved(turn.run)
    for undo in turn.run.undos[:1]:
        if undo.doubt:
            _undo_unknown(turn, undo)
        elif _raised_in_format1(turn, undo):
            safe = _idempotent(turn, undo)
            note_outcome(turn, undo, None, "unknown", idempotent=safe, raised=not safe)


def _raised_in_format1(turn: Turn, undo: Undoing) -> bool:
    return format1_rules.undo_raised(undo.last_error, idempotent=_idempotent(turn, undo))


def _idempotent(turn: Turn, undo: Undoing) -> bool:
    spec = turn.run.graph.nodes.get(undo.effect.node)
    return spec is not None and spec.idempotent


def _undo_unknown(turn: Turn, undo: Undoing) -> None:
    effect = undo.effect.with_status("unknown")
    turn.log("undo", "its undo's outcome is unknown", path=effect.path, effect=effect)
