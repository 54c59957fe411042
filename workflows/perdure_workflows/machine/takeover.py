"""Carries a run on from the execution before this one, after a reset or for a late result.

Temporal's reset goes back to an earlier point of a history, and forgets what came after: payments,
approvals and all. So the run drops that copy, reads itself as it last stood, and waits for a person
to say whether it is to be rolled back.
"""

from perdure_protocol import results
from perdure_protocol.jobs import ACTING, TakeOver
from perdure_protocol.ledger import Undoing
from perdure_protocol.position import Location, Progress, all_visits
from perdure_protocol.run import Run
from perdure_workflows.machine import children, doubts, losses, tickets
from perdure_workflows.machine.outputs import Restart
from perdure_workflows.machine.turn import Turn

CUT_SHORT = (
    "It was closed before a worker had read its past, so its log and ledger lack effects that it "
    "may have done. Reset it in Temporal, with a worker up, to get them back."
)


def pending(run: Run) -> str | None:
    """Why the run can neither be read in full nor take a command for now."""
    if run.takeover is None:
        return None
    why = "has a late result to take" if run.takeover.reset_to is None else "was reset in Temporal"
    return f"The run {why}, and a worker has yet to read what it had done by then."


def missed(command: str) -> str:
    return (
        f"A command ({command}) came straight through Temporal before a worker had read the run's "
        "past, and was refused. Unless the log shows that it counted earlier, send it again."
    )


def reset(turn: Turn) -> None:
    run = turn.run
    for progress in run.all_progress():
        turn.abandon(progress)
    turn.run = run.copy_for("shell", takeover=TakeOver(reset_to=run.step), segment=run.segment)


def adopt(turn: Turn, found: results.Overtaken) -> None:
    shell, run = turn.run, Run.model_validate(found.run)
    assert shell.takeover is not None
    was_closed, old_format = run.closed, run.format
    run.format, run.segment, run.jobs = shell.format, shell.segment, max(run.jobs, shell.jobs)
    run.verdicts, run.late = shell.verdicts | run.verdicts, [*run.late, *shell.late]
    run.run_task, run.stall, run.probe = Progress(), None, None
    run.closed, run.previous, run.segment.borrowed = False, found.previous, True
    turn.run = run
    turn.outputs.append(Restart())
    for warning in dict.fromkeys(shell.warnings):
        turn.warn(warning)
    for loc in all_visits(run.root):
        _lose(turn, loc.visit, loc)
    for undo in run.undos:
        _lose(turn, undo, None)
    if run.outbox is not None:
        run.outbox.job = run.outbox.doing = None
    tickets.enter_again(turn)
    children.look_now(run)
    if old_format == 1:
        doubts.recover(turn)
    if (step := shell.takeover.reset_to) is not None:
        _hold(turn, step)
    elif not was_closed:
        turn.end("canceled", "Closed through Temporal.")


def _lose(turn: Turn, progress: Progress, loc: Location | None) -> None:
    """A job that was in flight belongs to an execution that has ended."""
    job, acting = progress.job, progress.doing in ACTING and (loc is None or progress.intended)
    progress.job = progress.doing = None
    if job is not None and acting and progress.resolution is None:
        node = progress.effect.node if isinstance(progress, Undoing) else loc and loc.visit.node
        spec = turn.run.graph.nodes.get(node or "")
        safe = bool(spec and spec.idempotent) and (not progress.doubt or progress.doubt.idempotent)
        losses.note_other(turn.run, progress.key, "unknown")
        losses.remember(
            turn, progress, loc, job, results.BEGAN_IDEMPOTENT if safe else results.BEGAN
        )
        doubts.note_outcome(turn, progress, loc, "unknown", idempotent=safe)


def _hold(turn: Turn, step: int) -> None:
    run = turn.run
    if run.root is None:
        return
    turn.log("command", f"reset in Temporal to step {step}: nothing was undone or repeated")
    told = (
        f"Run {turn.id} was reset in Temporal to step {step}. A reset undoes no effect, so the run "
        f"stays at step {run.step}. To go back, see `perdure rollback {turn.id} --to {step} "
        "--dry-run`."
    )
    if run.ending or run.rollback:
        turn.warn(told)
    else:
        also = f" {run.reroute_warning}" if run.reroute_warning else ""
        run.reroute_warning = f"{told} To go on from here, run `perdure resume {turn.id}`.{also}"
        turn.log("blocked", "blocked", detail=run.reroute_warning)
