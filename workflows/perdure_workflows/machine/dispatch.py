"""Decides what a run does next. A run task is a barrier: it starts once no job is in flight."""

from perdure_protocol import jobs, limits
from perdure_protocol.format1_rules import Rule
from perdure_protocol.jobs import ACTING, Place, RunTask
from perdure_protocol.position import Location, all_visits
from perdure_protocol.run import Run
from perdure_protocol.values import refs_in
from perdure_workflows.machine import (
    calls,
    children,
    doubts,
    exclusive,
    interrupts,
    outbox,
    recalls,
    tickets,
)
from perdure_workflows.machine.outputs import Close
from perdure_workflows.machine.scheduling import ready, schedule
from perdure_workflows.machine.turn import Turn, refused
from perdure_workflows.machine.walk import Walk


def advance(turn: Turn) -> None:
    run = turn.run
    run.spent = None
    if not run.run_task.blocked:
        _advance(turn)
    tickets.give_up_unused(turn)
    outbox.flush(turn)


def _advance(turn: Turn) -> None:
    run = turn.run
    if run.root is not None and not (run.root.stack or run.undos or run.reroute_warning):
        turn.end("completed")
    if run.ending and not run.rollback:
        for loc in all_visits(run.root):
            if loc.visit.doing not in ACTING:
                turn.abandon(loc.visit)
    held = children.is_held(turn)
    children.let_go(turn)
    if run.undos and run.undos[0].canceled and run.undos[0].job is None:
        doubts.give_up(turn, run.undos.pop(0))
    interrupted = interrupts.halt(turn)
    if run.run_task.job is None and not (run.upgrade_due or run.outdated or run.probe):
        # Record resolved effects first: that has no side effect, and what follows may depend on it.
        for loc in all_visits(run.root):
            if loc.visit.has_outcome and not _detour_at_work(run, loc):
                Walk(turn, 1, interrupted).visit(loc)
    in_flight = len(flying := {e.job: e.queue for e in run.all_progress() if e.job is not None})
    run.segment.heavy = {job: size for job, size in run.segment.heavy.items() if job in flying}
    if any(flying.values()):
        recalls.ask(turn)

    if run.run_task.job is not None:
        return
    # Upgrade before closing, or an older client would never learn that it had misread the run.
    goes_on = run.rollback or run.undos or run.upgrade_due or held
    if run.ending and not (goes_on or run.ending.undo):
        if not in_flight and _has_taken_leave(turn):
            _close(turn)
        return
    run.told_others = False
    children.retract_outcome(turn)
    if (run_task := _run_task(run)) is not None:
        if not in_flight and ready(turn, run.run_task):
            run.segment.late = []
            if isinstance(run_task, jobs.ContinueAsNew):  # Only now, as a map may hold thousands.
                run_task.refs = list(dict.fromkeys(refs_in(run)))
            schedule(turn, run.run_task, run_task)
    elif not exclusive.may_work(turn):
        return
    elif run.undos:
        _undo(turn)
    elif run.root is not None and not (run.paused or run.reroute_warning or held):
        laden = sum(run.segment.heavy.values()) >= limits.HEAVY_JOBS_BYTES
        room = 0 if laden else limits.CONCURRENCY - in_flight
        Walk(turn, room, interrupted).frame(run.root, None, 0)


def _has_taken_leave(turn: Turn) -> bool:
    """Tells the run's waitlists and parent that it closes. True once they all know."""
    run = turn.run
    tickets.give_up_all(turn)
    children.wake_parent(turn)
    run.told_others = run.outbox is not None
    return run.outbox is None


def _detour_at_work(run: Run, loc: Location) -> bool:
    """A detour has the same state as the visit that it suspends, so only one may have a job."""
    return Rule.DETOURS_OUTLIVE_OUTCOMES.applies(run) and any(e.visit.job for e in loc.detours())


def _run_task(run: Run) -> RunTask | None:
    segment = run.segment
    full = segment.events >= run.segment_events or segment.size >= limits.SEGMENT_BYTES
    overdue = segment.events >= segment.postponed or segment.size >= limits.HISTORY_BYTES
    if run.upgrade_due:
        return jobs.Upgrade()
    if run.takeover is not None:
        return run.takeover
    if run.bind is not None:
        return run.bind
    if run.rollback is not None and run.rollback.reopens:  # First verify the reopened history.
        return jobs.Plan(order=run.rollback.order, reopens=True, canceled=run.rollback.canceled)
    if (full or segment.borrowed) and overdue:
        return jobs.ContinueAsNew(events=segment.events)
    if run.rollback is not None:
        return jobs.Plan(order=run.rollback.order)
    # An activity's result is recorded by the new graph. Until then its effect cannot be undone.
    unrecorded = run.outdated and any(loc.visit.did_happen for loc in all_visits(run.root))
    if run.ending and run.ending.undo and not (run.undos or unrecorded):
        return jobs.Plan()
    if run.outdated:
        leaves = run.ending and not unrecorded
        root = None if leaves or run.root is None else run.root.model_copy(deep=True)
        task = jobs.Migrate(manifest=run.graph, root=root, owed=list(run.owed), target=run.target)
        if root and Rule.KEPT_EFFECTS_WEIGHED.applies(run):
            task.kept = sorted({effect.node for effect in run.kept})
        return task
    if run.unvalidated and not run.ending:
        return run.unvalidated
    return run.probe or exclusive.key_task(run)


def _undo(turn: Turn) -> None:
    undo = turn.run.undos[0]
    effect = undo.effect
    if ready(turn, undo) and effect.after is not None:
        place = Place(
            node=effect.node,
            path=effect.path,
            key=undo.key or "",
            state=effect.after,
            base=effect.base,
            attempt=undo.attempts + 1,
            failures=undo.failures,
            delays=undo.delays,
        )
        task = calls.of_undo(turn, undo) or jobs.Undo(
            versions=effect.versions,
            doubt=undo.doubt,
            child=children.to_undo(turn, undo),
            call_end=undo.call_end,
        )
        schedule(turn, undo, task, place)


def _close(turn: Turn) -> None:
    run = turn.run
    ending = run.ending
    assert ending is not None
    unsettled = [s for s in all_visits(run.root) if s.visit.doubt and s.visit.intended]
    if happened := [s.path for s in unsettled if s.visit.did_happen]:
        turn.add_to_reason(f"{', '.join(happened[:10])} did happen, with no result recorded.")
    if doubts := [s.path for s in unsettled if not s.visit.did_happen]:
        turn.add_to_reason(f"The outcome of {', '.join(doubts[:10])} is unknown.")
    turn.drop(all_visits(run.root), f"the run is {ending.status}")
    for message in run.inbox:
        turn.settle(message.id, refused(f"Run {turn.id} ended before it read the message."))
    if run.inbox:
        turn.log("message", f"{len(run.inbox)} left unread")
    if not ending.logged:
        turn.log("end", ending.status, detail=ending.reason)
    run.inbox, run.stall, run.probe = [], None, None
    run.closed = ending.logged = True
    turn.outputs.append(Close(ending))
