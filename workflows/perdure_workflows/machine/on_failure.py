"""What becomes of a try that came to nothing: a wait, a retry, an error edge, or a blocked run."""

from perdure_protocol import limits, results
from perdure_protocol.jobs import Probe
from perdure_protocol.position import Doubt, Effort, NodeError, Site
from perdure_protocol.results import Fate, Faulted, Interrupted, Report
from perdure_workflows.machine import run_tasks
from perdure_workflows.machine.turn import Turn

_HAND_BACKS_BEFORE_PARKING = 12


def hold(
    turn: Turn, doing: str, answer: results.HandedBack | results.Stalled, site: Site | None
) -> None:
    """No user code ran, and none can until another worker comes or something is mended."""
    run = turn.run
    if isinstance(answer, results.HandedBack):
        run.segment.eager = False  # Or the same worker would get every try.
        run.handed_back += 1
        if run.probe is None:
            if run.handed_back >= _HAND_BACKS_BEFORE_PARKING:
                run.probe = Probe()
            return
    elif doing == "Seal" and run_tasks.postpone_seal(turn):
        return
    elif run.probe is None:
        run.probe = Probe(needs=[site.state] if site else [], store=answer.store)
        if site is not None:  # Should the probe pass and the step stall again, it must not spin.
            site.visit.delays += 1
            site.visit.stalled, site.visit.trouble = True, answer.reason
            site.visit.not_before_ms = turn.now_ms + _pause_ms(site.visit)
    if run.stall != answer.reason:
        run.stall = answer.reason
        turn.log("blocked", "blocked", site, detail=answer.reason)


def interrupted(
    turn: Turn, effort: Effort, doing: str, answer: Interrupted, site: Site | None
) -> None:
    turn.log("try", answer.reason, site)
    if answer.mark and doing in ("Perform", "Undo"):
        learn(turn, effort, site, "unknown", idempotent=answer.mark == results.BEGAN_IDEMPOTENT)
    effort.crashes += bool(answer.mark and answer.crashed)
    effort.delays += 1
    effort.trouble = f"Its last try came to nothing: {answer.reason}."
    if effort.crashes >= limits.LOST_WORKERS:
        reason = (
            f"{_name(turn, effort, site)} lost its worker {effort.crashes} times in a row, so it "
            "may be what kills them. Look at the workers' logs and memory, then run "
            f"`perdure resume {turn.id}`."
        )
        turn.block(effort, reason, site)
    elif effort.delays > 2:
        effort.not_before_ms = turn.now_ms + _pause_ms(effort)


def _pause_ms(effort: Effort) -> int:
    return min(30_000, 25 << min(effort.delays, 12))


def faulted(
    turn: Turn, effort: Effort, doing: str, answer: Faulted, site: Site | None, report: Report
) -> None:
    error = answer.error
    effort.failures += answer.counted
    effort.delays += not answer.counted
    if answer.counted:
        effort.last_error = error
    what = {"Notify": "notice", "Undo": "undo"}.get(doing, "try")
    waits = not answer.counted and answer.retry_seconds is not None
    summary = "waits before the next try" if waits else f"{what} failed ({error.type})"
    path = {} if site else {"path": error.node or None}
    turn.log("try", summary, site, detail=error.message, usage=report.usage, **path)
    learn(turn, effort, site, answer.fate, idempotent=answer.idempotent)
    name = _name(turn, effort, site)
    if answer.retry_seconds is not None:
        effort.not_before_ms = turn.now_ms + round(answer.retry_seconds * 1000)
        effort.trouble = f"{name} will be tried again, after: {error}"
    elif doing == "Notify" and site and site.visit.request:
        site.visit.request.notice_due = False
        effort.start_afresh()
        turn.log("request", "nobody was notified", site)
    elif effort.doubt and not (answer.idempotent and effort.doubt.idempotent):
        reason = (
            f"{name} may or may not have happened (key {effort.key}; {error}). Look it up, then "
            f"run `perdure resolve {turn.id} --done` or `perdure resolve {turn.id} --retry`."
        )
        turn.block(effort, reason, site)
    elif effort.doubt or not (site and escalate(turn, site, error)):
        tries = "" if effort.failures < 2 else f" {effort.failures} times"
        mend = f"Mend the cause, then run `perdure resume {turn.id}`."
        if effort.doubt or doing == "Undo":
            mend = (
                f"It may have happened all the same (key {effort.key}). If so, run `perdure "
                f"resolve {turn.id} --done`. To try it again, run `perdure resume {turn.id}`."
            )
        turn.block(effort, f"{name} failed{tries}: {str(error).rstrip('.')}. {mend}", site)


def _name(turn: Turn, effort: Effort, site: Site | None) -> str:
    if site is not None:
        return f"{'Effect' if effort.intended else 'Node'} '{site.path}'"
    if effort is turn.run.chore:
        return f"Run {turn.id}"
    return f"The undo of '{turn.run.undos[0].effect.path}'"


def learn(
    turn: Turn, effort: Effort, site: Site | None, fate: Fate | None, *, idempotent: bool = False
) -> None:
    """Takes in what a try that did not succeed says about its effect."""
    if fate == "not_done":
        effort.doubt = None
    elif fate == "unknown":
        effort.doubt = Doubt(since_ms=turn.now_ms, idempotent=idempotent)
        if site is not None:
            turn.account(site, "unknown", "outcome unknown")


def escalate(turn: Turn, site: Site, error: NodeError, *, edges: bool = True) -> bool:
    """Passes a failure out to the nearest block that takes it. Returns whether one does."""
    for inner in site.outwards():
        if inner.above is None or (block := inner.above.visit.block) is None:
            break
        spec = turn.run.graph.nodes[inner.above.visit.node]
        if spec.tolerant or (edges and any(edge.on == "error" for edge in spec.edges)):
            # The frame winds down: dispatch lets its effects in flight land, then reports it.
            block.failing[inner.index] = error = error.model_copy(update={"node": site.path})
            if not spec.tolerant:
                block.error = block.error or error
            return True
    return False
