"""Calls someone else's activity in three jobs: its arguments, the call itself, and its outcome.

The first and the last run the user's code. To the rest of the machine they are one attempt.
An undo that completes has no outcome to work out, and so no third job.
"""

from perdure_protocol import jobs, limits
from perdure_protocol.ledger import Undoing
from perdure_protocol.manifest import ActivitySpec, NodeSpec
from perdure_protocol.position import CallEnd, Doubt, Location, Progress, Visit
from perdure_protocol.results import Prepared
from perdure_protocol.run import Run
from perdure_workflows.machine import doubts, run_tasks
from perdure_workflows.machine.turn import Turn


def prepared(turn: Turn, progress: Progress, loc: Location | None, result: Prepared) -> None:
    """The call starts in this turn or not at all, so its arguments are of the present state."""
    if progress.doubt and result.fate == "not_done":
        intend_again(turn, loc)
    doubts.note_outcome(turn, progress, loc, result.fate)
    progress.attempts -= 1
    turn.prepared[progress.key] = result


def of_visit(turn: Turn, visit: Visit, spec: NodeSpec) -> jobs.Call | None:
    """The visit's call, if its arguments came with this event."""
    if spec.activity is None or (found := turn.prepared.pop(visit.key, None)) is None:
        return None
    kind = jobs.CallEffect if spec.kind == "effect" else jobs.Call
    within = limits.RECHECK_SECONDS if found.rechecked else None
    return kind(activity=spec.activity, arguments=found.arguments, start_within_seconds=within)


def undoer(run: Run, undo: Undoing) -> ActivitySpec | None:
    """The activity that is to do this undo, if one is."""
    node = run.graph.nodes.get(undo.effect.node)
    spec = node.activity if node else None
    return spec.model_copy(update={"name": spec.undo}) if spec and spec.undo else None


def of_undo(turn: Turn, undo: Undoing) -> jobs.CallEffect | None:
    """The undo's call, if its arguments came with this event."""
    if undo.key in turn.prepared and (spec := undoer(turn.run, undo)):
        return jobs.CallEffect(activity=spec, arguments=turn.prepared.pop(undo.key).arguments)
    return None


def ended(turn: Turn, progress: Progress, loc: Location | None, doing: str, end: CallEnd) -> None:
    """An effect is in doubt until its end is recorded, so that nothing drops or repeats it."""
    run, earlier = turn.run, progress.doubt
    if loc is None and end.error is None:
        run_tasks.undone(turn, "undone")
        return
    node = run.graph.nodes[loc.visit.node if loc else run.undos[0].effect.node]
    assert node.activity is not None
    name = node.activity.name if loc else node.activity.undo
    progress.attempts -= 1
    progress.call_end = end.model_copy(update={"activity": name, "doubted": earlier is not None})
    if doing not in jobs.ACTING:
        return
    safe = node.idempotent and (earlier is None or earlier.idempotent)
    if loc is None:
        doubts.note_outcome(turn, progress, None, "unknown", idempotent=safe)
    else:
        progress.doubt = Doubt(since_ms=turn.now_ms, idempotent=safe)
        turn.account(loc, "unknown", f"its activity {'failed' if end.error else 'completed'}")


def intend_again(turn: Turn, loc: Location | None) -> None:
    """Takes back the doubt that `ended` put in the ledger."""
    if loc is not None:
        turn.account(loc, "intended", "it did not happen")
