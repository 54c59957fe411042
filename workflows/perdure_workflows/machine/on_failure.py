"""Handles a failed attempt: wait, retry, take an error edge, or block the run."""

from perdure_protocol import limits, results
from perdure_protocol.causes import CauseKind
from perdure_protocol.format1_rules import Rule
from perdure_protocol.jobs import ACTING, Notify, Undo
from perdure_protocol.position import Location, NodeError, Progress
from perdure_protocol.results import Faulted, Interrupted, Report
from perdure_workflows.machine import calls, catch_ups, outages, stalls, tool_calls
from perdure_workflows.machine.doubts import note_outcome
from perdure_workflows.machine.turn import Turn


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
    progress.traceback = None
    progress.trouble = f"Its last try came to nothing: {result.reason}."
    if progress.crashes >= limits.LOST_WORKERS:
        reason = (
            f"{turn.name(progress, loc)} lost its worker {progress.crashes} times in a row, so "
            "it may be what kills them. Look at the workers' logs and memory, then run "
            f"`perdure resume {turn.id}`."
        )
        turn.block(progress, "lost_workers", reason, loc)
    elif stalls.count(turn, progress, loc, progress.trouble):
        if progress.delays > 2:
            stalls.back_off(turn, progress)
        if not (result.mark or result.crashed):
            stalls.unread(turn, progress, progress.trouble, loc)


def faulted(
    turn: Turn,
    progress: Progress,
    doing: str,
    result: Faulted,
    loc: Location | None,
    report: Report,
) -> None:
    error = result.error
    if error.type == "OutcomeUnknown":  # It only found the doubt again, which the last one left.
        result = result.model_copy(update={"traceback": progress.traceback})
    progress.failures += result.counted
    progress.delays += not result.counted
    progress.stalls, progress.traceback, progress.outage = 0, result.traceback, None
    if result.counted:
        progress.last_error = error
    what = {Notify.tag: "notice", Undo.tag: "undo"}.get(doing, "try")
    waits = not result.counted and result.retry_seconds is not None
    summary = "waits before the next try" if waits else f"{what} failed ({error.type})"
    more = {"traceback": result.traceback} | ({} if loc else {"path": error.node or None})
    turn.log("try", summary, loc, detail=error.message, usage=report.usage, **more)
    if progress.did_happen:
        _block_with_result(turn, progress, loc, error)
        return
    if progress.call_end and result.fate == "not_done":
        calls.intend_again(turn, loc)
    progress.call_end = None  # The next attempt calls anew.
    note_outcome(
        turn,
        progress,
        loc,
        result.fate,
        idempotent=result.idempotent,
        raised=result.raised,
        cause=error,
    )
    name = turn.name(progress, loc)
    if result.retry_seconds is not None:
        progress.not_before_ms = turn.now_ms + round(result.retry_seconds * 1000)
        progress.trouble = f"{name} will be tried again, after: {error}"
    elif doing == Notify.tag and loc and loc.visit.request:
        loc.visit.request.notice_due = False
        progress.start_afresh()
        turn.log("request", "nobody was notified", loc)
    elif progress.doubt and not (
        result.raised or (result.idempotent and progress.doubt.idempotent)
    ):
        looked = result.fate is None and error.type != "OutcomeUnknown" and doing != Undo.tag
        _block_in_doubt(turn, progress, loc, error, "lookup_failed" if looked else "in_doubt")
    elif progress.doubt or not (loc and escalate(turn, loc, error)):
        if loc and result.outage_seconds:
            outages.begin(turn, loc, result)
        else:
            _block_as_failed(turn, progress, doing, loc, error)


def failed(turn: Turn, loc: Location, reason: str) -> None:
    """Handles `Fail`: the nearest map that skips failed items does so, or else the run ends."""
    visit, error = loc.visit, NodeError(node=loc.path, type="Fail", message=reason)
    blocks = (each.above.visit.node for each in loc.outwards() if each.above)
    if (
        visit.doubt
        and Rule.DOUBT_BLOCKS_FAIL.applies(turn.run)
        and any(turn.run.graph.nodes[b].tolerant for b in blocks)
    ):
        # The map would wait for it, and try it for ever.
        _block_in_doubt(turn, visit, loc, error, "in_doubt")
    elif not escalate(turn, loc, error, edges=False):
        turn.end("failed", reason)


def _block_as_failed(
    turn: Turn, progress: Progress, doing: str, loc: Location | None, error: NodeError
) -> None:
    tries = "" if progress.failures < 2 else f" {progress.failures} times"
    mend = f"Mend the cause, then run `perdure resume {turn.id}`."
    if progress.doubt or (doing == Undo.tag and not Rule.PLAIN_UNDO_FAILURES.applies(turn.run)):
        mend = (
            f"It may have happened all the same (key {progress.key}). If so, run `perdure "
            f"resolve {turn.id} --done`. To try it again, run `perdure resume {turn.id}`."
        )
    elif doing == Undo.tag:
        mend += f" Or undo it by hand, and run `perdure resolve {turn.id} --done`."
    elif loc and loc.visit.answers:
        mend += f" To take back its answer, run `perdure rollback {turn.id} --to {loc.path}`."
    reason = f"{turn.name(progress, loc)} failed{tries}: {str(error).rstrip('.')}. {mend}"
    turn.block(progress, "undo_failed" if doing == Undo.tag else "failed", reason, loc, error)
    # They cannot settle themselves under a catch-up that is blocked, so a person must be able to.
    for under in catch_ups.doubts(turn.run.graph, loc) if loc else ():
        if not (under.visit.blocked or under.visit.has_outcome):
            _block_in_doubt(turn, under.visit, under, error, "in_doubt")


def _block_with_result(
    turn: Turn, progress: Progress, loc: Location | None, error: NodeError
) -> None:
    """The activity's result is kept, so that an `output=` that raised can be given it again."""
    reason = (
        f"{turn.name(progress, loc)} did happen (key {progress.key}), but its result could not be "
        f"taken: {str(error).rstrip('.')}. Mend that and run `perdure resume {turn.id}`, which "
        f"does not call it again. Or go on with `perdure resolve {turn.id} --done --set JSON`."
    )
    turn.block(progress, "failed", reason, loc, error)


def _block_in_doubt(
    turn: Turn, progress: Progress, loc: Location | None, error: NodeError, kind: CauseKind
) -> None:
    if error.type == "OutcomeUnknown" and progress.doubt and progress.doubt.cause:
        error = progress.doubt.cause  # This attempt only found the doubt again.
    reason = (
        f"{turn.name(progress, loc)} may or may not have happened (key {progress.key}; {error}). "
        f"Look it up, then run `perdure resolve {turn.id} --done` or "
        f"`perdure resolve {turn.id} --retry`."
    )
    turn.block(progress, kind, reason, loc, error)


def escalate(turn: Turn, loc: Location, error: NodeError, *, edges: bool = True) -> bool:
    """Passes a failure to the nearest enclosing block that handles it. False if none does."""
    if edges and tool_calls.holds_effects(turn.run, loc):
        return False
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
