"""Handles attempts that come to nothing through no fault of the node: park, back off, or block.

While the cause lasts, a parked job waits for it to end, and writes no history. If that job passes
and the work still comes to nothing, waiting will not help, and the run blocks.
"""

from perdure_protocol import backoff, limits, results
from perdure_protocol.format1_rules import Rule
from perdure_protocol.jobs import ContinueAsNew, Probe
from perdure_protocol.ledger import Undoing
from perdure_protocol.position import Location, Progress
from perdure_protocol.results import Stalled
from perdure_protocol.values import StoredValue
from perdure_workflows.machine import run_tasks
from perdure_workflows.machine.turn import Turn


def outdated(turn: Turn, progress: Progress, loc: Location | None) -> None:
    run = turn.run
    run.outdated, run.stall, run.probe = True, None, None
    run.turned_away_on = progress.queue
    count(turn, progress, loc, "Its workers disagree on whether its graph is out of date.")


def handed_back(
    turn: Turn, progress: Progress, result: results.HandedBack, loc: Location | None
) -> None:
    run = turn.run
    run.segment.eager = False  # Otherwise the same worker would get every attempt.
    run.handed_back += 1
    if run.probe is not None:
        _note_cause(turn, progress, result.reason, loc)
    elif run.handed_back >= limits.HAND_BACKS and count(turn, progress, loc, result.reason):
        _park(turn, progress, Probe())


def stalled(
    turn: Turn, progress: Progress, doing: str, result: Stalled, loc: Location | None
) -> None:
    run = turn.run
    if doing == ContinueAsNew.tag and run_tasks.postpone_continue(turn):
        return
    everywhere = Rule.ALL_STALLS_BACK_OFF.applies(run)
    backs_off = progress is not run.run_task if everywhere else bool(loc and not run.probe)
    if backs_off:
        if not count(turn, progress, loc, result.reason):
            return
        progress.delays += 1
        progress.stalled, progress.trouble = True, result.reason
        if isinstance(progress, Undoing):
            progress.trouble = (
                f"{turn.name(progress, loc)} (key {progress.key}) cannot start: {result.reason} "
                f"To close the run without it, run `perdure cancel {turn.id}`."
            )
        back_off(turn, progress)
    if run.probe is None:
        needs = result.needs or ([loc.state] if loc else [])
        message = _stored_message(turn, loc)
        _park(turn, progress, Probe(needs=needs, store=result.store, message=message))
    _note_cause(turn, progress, result.reason, loc)


def unread(turn: Turn, progress: Progress, reason: str, loc: Location | None) -> None:
    """Parks a run whose jobs no worker begins, as when its workers lack a key to read them."""
    if progress.stalls >= limits.STALLS_BEFORE_PARKING and turn.run.probe is None:
        _park(turn, progress, Probe())
        _note_cause(turn, progress, reason + results.GOES_ON, loc)


def count(turn: Turn, progress: Progress, loc: Location | None, cause: str) -> bool:
    """Counts an attempt that came to nothing. After too many it blocks, and returns False."""
    run = turn.run
    progress.stalls += Rule.STALL_LIMITS.applies(run)
    if progress.stalls < limits.STALLS:
        return True
    if progress is run.run_task:
        run.stall = run.probe = None
    reason = (
        f"{turn.name(progress, loc)} came to nothing {progress.stalls} times in a row. "
        f"{cause.removesuffix(results.GOES_ON)} Mend the cause, then run "
        f"`perdure resume {turn.id}`."
    )
    turn.block(progress, "stalled", reason, loc)
    return False


def back_off(turn: Turn, progress: Progress) -> None:
    progress.not_before_ms = turn.now_ms + backoff.after_interruption_ms(progress.delays)


def _park(turn: Turn, progress: Progress, probe: Probe) -> None:
    """The probe waits where the work did, since another queue may have other workers."""
    turn.run.probe, turn.run.turned_away_on = probe, progress.queue


def _note_cause(turn: Turn, progress: Progress, reason: str, loc: Location | None) -> None:
    run = turn.run
    if run.probe and progress is run.run_task and Rule.STALL_LIMITS.applies(run):
        run.probe = run.probe.model_copy(update={"reports": run.probe.reports + 1})
    if run.stall != reason:
        run.stall = reason
        turn.log("blocked", "blocked", loc, detail=reason)


def _stored_message(turn: Turn, loc: Location | None) -> StoredValue | None:
    claimed = loc and Rule.EXACT_PROBES.applies(turn.run) and loc.visit.message
    return next((m.body for m in turn.run.inbox if m.id == claimed and m.body.address), None)
