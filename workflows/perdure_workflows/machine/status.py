"""Derives a run's status, its current positions, and the times at which it must wake."""

from collections.abc import Iterator

from perdure_protocol.decisions import time_text
from perdure_protocol.format1_rules import Rule
from perdure_protocol.jobs import Notify
from perdure_protocol.position import Progress, Visit, active_visits, all_visits
from perdure_protocol.run import Run
from perdure_protocol.statuses import State
from perdure_workflows.machine import children, exclusive, takeover, tickets
from perdure_workflows.machine.approvals import deadline, open_requests


def status_of(run: Run) -> tuple[State, str | None]:
    if run.closed and run.ending:
        return run.ending.status, run.ending.reason
    if run.stall and run.undos and run.undos[0].stalled:
        return "blocked", run.undos[0].trouble
    if run.stall or (run.reroute_warning and not (run.ending or run.rollback)):
        return "blocked", run.stall or run.reroute_warning
    if run.takeover and not run.run_task.blocked:
        return "working", takeover.pending(run)
    visits, errands = _visits_at_work(run), [run.outbox] if run.outbox else []
    all_progress = _work_in_hand(run, visits)
    blocked = [each.trouble for each in all_progress if _blocks(run, each)]
    trouble = next((e.trouble for e in all_progress if e.trouble and not e.blocked), None)
    busy = any(progress.doing not in (None, Notify.tag) for progress in run.all_progress())
    busy |= any(outbox.not_before_ms and not outbox.after_child for outbox in errands)
    if run.run_task.job is not None or (busy and run.outdated):
        return "working", trouble
    if blocked:
        more = f" ({len(blocked) - 1} more are blocked too.)" if len(blocked) > 1 else ""
        return "blocked", f"{blocked[0]}{more}"
    if not (busy or run.undos) and run.ending and run.ending.held_until_ms:
        return "waiting", children.HELD
    if not busy and any(outbox.after_child for outbox in errands):
        return "waiting", trouble
    if not (busy or (run.paused and not run.undos)) and (why := exclusive.why_it_waits(run)):
        return "waiting", why
    if run.undos and not busy and children.awaited(run):
        return "waiting", trouble
    if busy or not visits or run.run_task.not_before_ms:
        return "working", trouble
    if run.spent:
        return "blocked", run.spent
    if run.paused:
        return "paused", None
    for visit in visits:
        asking = visit.request and not (visit.request.decision or visit.request.ballots)
        if (visit.not_before_ms or visit.lease_ms) and not asking:
            return "working", trouble
        if visit.wake_ms and run.graph.nodes[visit.node].kind == "sleep":
            until = time_text(visit.wake_ms)
            return "working", f"'{visit.node}' sleeps until {until}."
    return "waiting", _awaited(run)


def _visits_at_work(run: Run) -> list[Visit]:
    if run.ending or run.rollback or run.undos:
        return []
    return [loc.visit for loc in active_visits(run.root)]


def _work_in_hand(run: Run, visits: list[Visit]) -> list[Progress]:
    suspended = [s.visit for s in all_visits(run.root) if s.visit.doubt and visits]
    found = filter(None, [run.run_task, run.outbox, *run.undos[:1], *visits, *suspended])
    return list({id(each): each for each in found}.values())


def _blocks(run: Run, progress: Progress) -> bool:
    """Work that would be tried again by itself is not, while the run is paused."""
    if progress.outage is not None:
        return progress.blocked and not (run.paused or run.spent)
    if progress.stalled and run.paused and Rule.PAUSE_HIDES_STALLS.applies(run):
        return progress.blocked or all(progress is not visit for visit in _visits_at_work(run))
    return progress.blocked or progress.stalled


def troubled(run: Run) -> Progress | None:
    """The work that a blocked or working run's reason tells of, if that is one piece of work."""
    if run.stall or (run.reroute_warning and not (run.ending or run.rollback)):
        return None
    in_hand = _work_in_hand(run, _visits_at_work(run))
    blocked = (each for each in in_hand if _blocks(run, each) and run.run_task.job is None)
    return next(blocked, None) or next((e for e in in_hand if e.trouble and not e.blocked), None)


def _awaited(run: Run) -> str | None:
    """The first child or event that the run waits for, in words."""
    for loc in active_visits(run.root) if run.tickets or run.has_children else ():
        if loc.visit.awaited:
            return f"'{loc.path}' waits for its child, run {loc.visit.awaited.id}."
        if ticket := tickets.of(run, loc.visit):
            return f"'{loc.path}' waits for an event with the key {ticket.key!r}."
    return None


def positions(run: Run) -> list[str]:
    if run.closed:
        return []
    if run.undos:
        return [run.undos[0].effect.path]
    return [s.path for s in active_visits(run.root) if not (s.visit.block and s.visit.block.frames)]


def alarms(run: Run, now_ms: int) -> Iterator[int]:
    for progress in run.all_progress():
        for time in (progress.not_before_ms, progress.lease_ms, getattr(progress, "wake_ms", None)):
            if time is not None and time > now_ms:
                yield time
    if run.ending and run.ending.held_until_ms:
        yield run.ending.held_until_ms
    if not run.ending:
        yield from (due for _, r in open_requests(run) if (due := deadline(r)) is not None)
