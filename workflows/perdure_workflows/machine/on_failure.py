"""Handles a failed attempt: wait, retry, take an error edge, or block the run."""

from perdure_protocol import backoff, limits, results
from perdure_protocol.jobs import ACTING, ContinueAsNew, Notify, Probe, Undo
from perdure_protocol.position import Doubt, Location, NodeError, Progress
from perdure_protocol.results import Fate, Faulted, Interrupted, Report
from perdure_workflows.machine import run_tasks
from perdure_workflows.machine.turn import Turn


def wait_for_worker(
    turn: Turn, doing: str, result: results.HandedBack | results.Stalled, loc: Location | None
) -> None:
    """Handles a job that cannot run until another worker comes or a problem is fixed."""
    run = turn.run
    if isinstance(result, results.HandedBack):
        run.segment.eager = False  # Otherwise the same worker would get every attempt.
        run.handed_back += 1
        if run.probe is None:
            if run.handed_back >= limits.HAND_BACKS:
                run.probe = Probe()
            return
    elif doing == ContinueAsNew.tag and run_tasks.postpone_continue(turn):
        return
    elif run.probe is None:
        run.probe = Probe(needs=[loc.state] if loc else [], store=result.store)
        if loc is not None:  # Back off, or a probe that passes and a step that stalls would spin.
            loc.visit.delays += 1
            loc.visit.stalled, loc.visit.trouble = True, result.reason
            _wait(turn, loc.visit)
    if run.stall != result.reason:
        run.stall = result.reason
        turn.log("blocked", "blocked", loc, detail=result.reason)


def interrupted(
    turn: Turn, progress: Progress, doing: str, result: Interrupted, loc: Location | None
) -> None:
    turn.log("try", result.reason, loc)
    if result.mark and doing in ACTING:
        note_outcome(
            turn, progress, loc, "unknown", idempotent=result.mark == results.BEGAN_IDEMPOTENT
        )
    progress.crashes += bool(result.mark and result.crashed)
    progress.delays += 1
    progress.trouble = f"Its last try came to nothing: {result.reason}."
    if progress.crashes >= limits.LOST_WORKERS:
        reason = (
            f"{_name(turn, progress, loc)} lost its worker {progress.crashes} times in a row, so "
            "it may be what kills them. Look at the workers' logs and memory, then run "
            f"`perdure resume {turn.id}`."
        )
        turn.block(progress, reason, loc)
    elif progress.delays > 2:
        _wait(turn, progress)


def _wait(turn: Turn, progress: Progress) -> None:
    progress.not_before_ms = turn.now_ms + backoff.after_interruption_ms(progress.delays)


def faulted(
    turn: Turn,
    progress: Progress,
    doing: str,
    result: Faulted,
    loc: Location | None,
    report: Report,
) -> None:
    error = result.error
    progress.failures += result.counted
    progress.delays += not result.counted
    if result.counted:
        progress.last_error = error
    what = {Notify.tag: "notice", Undo.tag: "undo"}.get(doing, "try")
    waits = not result.counted and result.retry_seconds is not None
    summary = "waits before the next try" if waits else f"{what} failed ({error.type})"
    path = {} if loc else {"path": error.node or None}
    turn.log("try", summary, loc, detail=error.message, usage=report.usage, **path)
    note_outcome(turn, progress, loc, result.fate, idempotent=result.idempotent)
    name = _name(turn, progress, loc)
    if result.retry_seconds is not None:
        progress.not_before_ms = turn.now_ms + round(result.retry_seconds * 1000)
        progress.trouble = f"{name} will be tried again, after: {error}"
    elif doing == Notify.tag and loc and loc.visit.request:
        loc.visit.request.notice_due = False
        progress.start_afresh()
        turn.log("request", "nobody was notified", loc)
    elif progress.doubt and not (result.idempotent and progress.doubt.idempotent):
        reason = (
            f"{name} may or may not have happened (key {progress.key}; {error}). Look it up, then "
            f"run `perdure resolve {turn.id} --done` or `perdure resolve {turn.id} --retry`."
        )
        turn.block(progress, reason, loc)
    elif progress.doubt or not (loc and escalate(turn, loc, error)):
        tries = "" if progress.failures < 2 else f" {progress.failures} times"
        mend = f"Mend the cause, then run `perdure resume {turn.id}`."
        if progress.doubt or doing == Undo.tag:
            mend = (
                f"It may have happened all the same (key {progress.key}). If so, run `perdure "
                f"resolve {turn.id} --done`. To try it again, run `perdure resume {turn.id}`."
            )
        turn.block(progress, f"{name} failed{tries}: {str(error).rstrip('.')}. {mend}", loc)


def _name(turn: Turn, progress: Progress, loc: Location | None) -> str:
    if loc is not None:
        return f"{'Effect' if progress.intended else 'Node'} '{loc.path}'"
    if progress is turn.run.run_task:
        return f"Run {turn.id}"
    return f"The undo of '{turn.run.undos[0].effect.path}'"


def note_outcome(
    turn: Turn,
    progress: Progress,
    loc: Location | None,
    fate: Fate | None,
    *,
    idempotent: bool = False,
) -> None:
    """Records what a failed attempt revealed about whether its effect happened."""
    if fate == "not_done":
        progress.doubt = None
    elif fate == "unknown":
        progress.doubt = Doubt(since_ms=turn.now_ms, idempotent=idempotent)
        if loc is not None:
            turn.account(loc, "unknown", "outcome unknown")


def escalate(turn: Turn, loc: Location, error: NodeError, *, edges: bool = True) -> bool:
    """Passes a failure to the nearest enclosing block that handles it. False if none does."""
    for inner in loc.outwards():
        if inner.above is None or (block := inner.above.visit.block) is None:
            break
        spec = turn.run.graph.nodes[inner.above.visit.node]
        if spec.tolerant or (edges and any(edge.on == "error" for edge in spec.edges)):
            # `Walk.wind_down` waits for this child's effects in flight, then records its error.
            block.failing[inner.index] = error = error.model_copy(update={"node": loc.path})
            if not spec.tolerant:
                block.error = block.error or error
            return True
    return False
