"""Stops a run that has used up its budget or its `max_steps`, or that waits in a tight loop."""

from perdure_protocol import jobs, limits
from perdure_protocol.format1_rules import Rule
from perdure_protocol.position import Location, active_visits
from perdure_workflows.machine.turn import Turn

WAITS = ("approval", "receive", "sleep")


def allows(turn: Turn, loc: Location, task: jobs.NodeTask) -> bool:
    """Whether the task may start. Settling an effect in doubt always may."""
    run, visit = turn.run, loc.visit
    most = run.graph.graphs[loc.frame.graph].max_steps
    waits = isinstance(task, jobs.StartSleep | jobs.Deliver | jobs.Ask) and not visit.message
    if waits and _spins(turn, loc):
        reason = (
            f"Run {turn.id} came through {loc.frame.short_waits - 1} waits in a row that took no "
            f"time, so it may be in an endless loop at '{loc.path}'. Make them longer, or run "
            f"`perdure resume {turn.id}` to allow as many again."
        )
        turn.block(visit, "loop", reason, loc)
        return False
    counts = isinstance(task, jobs.RunNode | jobs.RunEffect | jobs.Open | jobs.Interrupt)
    if not counts or visit.doubt or visit.call_end:
        return True
    if loc.frame.steps >= most:
        reason = (
            f"Run {turn.id} took {most} steps with no message or decision, so it may be "
            f"in an endless loop at '{loc.path}'. Run `perdure resume {turn.id}` to "
            "allow as many again, or raise max_steps."
        )
        turn.block(visit, "loop", reason, loc)
        return False
    return _affordable(turn, metered=run.graph.nodes[visit.node].metered)


def note_wait(turn: Turn, loc: Location, until_ms: int | None) -> None:
    """Counts short waits. A loop of waits alone is not held to `max_steps`, and may be meant to
    last for ever, so only one in which no time passes is stopped."""
    if Rule.SHORT_WAIT_LIMIT.applies(turn.run):
        short = until_ms is not None and until_ms - turn.now_ms < limits.SHORT_WAIT_MS
        loc.frame.short_waits = loc.frame.short_waits + 1 if short else 0


def note_message(turn: Turn) -> None:
    """A message may be what ends a loop of short waits, so it allows as many again."""
    for loc in active_visits(turn.run.root):
        visit = loc.visit
        waits = turn.run.graph.nodes[visit.node].kind in WAITS
        if waits and _spins(turn, loc) and not (visit.failures or visit.delays or visit.stalls):
            visit.start_afresh()
        loc.frame.short_waits = 0


def _spins(turn: Turn, loc: Location) -> bool:
    most = turn.run.graph.graphs[loc.frame.graph].max_steps
    return loc.frame.short_waits > max(most, limits.SHORT_WAITS)


def _affordable(turn: Turn, *, metered: bool) -> bool:
    run = turn.run
    budgets = [budget._limits() for budget in (run.graph.budget, run.budget) if budget]
    for name, limit in {k: v for budget in budgets for k, v in budget.items()}.items():
        used = getattr(run.usage, name)
        if metered and name == "requests":  # Count jobs in flight, or a map would overshoot.
            flying = (s.visit for s in active_visits(run.root) if s.visit.doing == jobs.RunNode.tag)
            ahead = sum(run.graph.nodes[visit.node].metered for visit in flying)
            if used < limit <= used + ahead:
                return False
        if used > limit or (metered and used == limit):
            run.spent = (
                f"Run {turn.id} has used {used:g} of its budget of {limit:g} {name}. "
                f"Raise it with `perdure budget {turn.id} --{name} N`."
            )
            return False
    return True
