"""Handles a command. Each command gets a verdict, and a refused one changes nothing."""

from perdure_protocol import commands, limits
from perdure_protocol.commands import Command
from perdure_protocol.errors import InvalidValue
from perdure_protocol.events import Signaled
from perdure_protocol.format1_rules import Rule
from perdure_protocol.jobs import Migrate, RollbackOrder
from perdure_protocol.manifest import parent
from perdure_protocol.position import Resolution, Visit, all_visits
from perdure_protocol.run import Rollback, Verdict
from perdure_protocol.usage import Budget
from perdure_workflows.machine import approvals, calls, children, doubts, inbox, takeover, tickets
from perdure_workflows.machine.run_tasks import undone
from perdure_workflows.machine.turn import ACCEPTED, PENDING, Turn, refused


def handle(turn: Turn, signal: Signaled) -> None:
    run = turn.run
    given = signal.body.get("id") if isinstance(signal.body, dict) else None
    named = isinstance(given, str) and 0 < len(given) <= 256
    command_id = str(given) if named else f"unnamed-{run.jobs}-{run.segment.events}"
    if command_id in run.verdicts:
        return
    by = None
    try:
        command = commands.parse(signal, run.format).model_copy(update={"id": command_id})
        verdict, by = _apply(turn, command, signal.size), command.by
    except InvalidValue as error:
        verdict = refused(str(error))
    turn.settle(command_id, verdict)
    run.option_changes = 0
    name = signal.name if signal.name in commands.SIGNALS else "an unknown signal"
    if verdict.outcome == "refused":
        turn.log("command", f"{name} refused", by=by, detail=verdict.reason)
        if run.takeover and not named:  # Its sender gets no verdict, and this log is replaced.
            turn.warn(takeover.missed(name))
    elif name not in ("approve", "reject", "send"):  # These write their own log entries.
        turn.log("command", name, by=by)
    # A migration in flight works on a copy of the position from before this command, so drop it.
    matters = verdict.outcome != "refused" and (
        name != "send" or Rule.MESSAGES_RESTART_MIGRATION.applies(run)
    )
    outrun = run.run_task.doing == Migrate.tag and matters
    if outrun or len(run.segment.late) > limits.LATE_ENTRIES:
        turn.abandon(run.run_task)
        run.segment.late = []


def _apply(turn: Turn, command: Command, size: int) -> Verdict:
    run = turn.run
    if (why := takeover.pending(run)) and not (
        isinstance(command, commands.Resume) and (run.run_task.blocked or run.stall)
    ):
        return refused(f"{why} Send this again after that.")
    if isinstance(command, commands.Reject):
        return approvals.decide(turn, command)
    if run.ending and (run.closed or isinstance(command, commands.Send | commands.RollBack)):
        return refused(f"Run {turn.id} is {'' if run.closed else 'ending as '}{run.ending.status}.")
    match command:
        case commands.Send():
            return inbox.queue(turn, command, size)
        case commands.Pause():
            run.paused = True
        case commands.Resume():
            return _resume(turn)
        case commands.Cancel() if not command.from_parent or children.heeds(
            run, command.from_parent
        ):
            _cancel(turn, command)
        case commands.Resolve():
            return _resolve(turn, command)
        case commands.RollBack():
            return _roll_back(turn, command)
        case commands.MigrateNow():
            return _migrate(turn, command)
        case commands.SetBudget():
            limits_before = run.budget._limits() if run.budget else {}
            run.budget = Budget.model_validate(limits_before | command.budget._limits())
    return ACCEPTED


def _resume(turn: Turn) -> Verdict:
    run = turn.run
    troubled = [each for each in run.all_progress() if each.trouble and each.lease_ms is None]
    if not (run.paused or run.reroute_warning or run.stall or troubled):
        if run.spent:
            return refused(run.spent)
        if tickets.ask_again(turn) | children.look_now(run):
            return Verdict(outcome="accepted", reason="It looks again at what it waits for.")
        return refused(f"Run {turn.id} is neither paused nor blocked.")
    for loc in all_visits(run.root):
        if loc.visit.blocked:
            loc.frame.steps = loc.frame.short_waits = 0
    for progress in troubled:
        progress.start_afresh()
    run.paused, run.reroute_warning, run.target = False, None, None
    _unpark(turn)
    if any(progress.doubt and not progress.did_happen for progress in troubled):
        reason = (
            "An outcome is still unknown. Unless its effect is idempotent or has a reconcile, the "
            "run blocks again, until `perdure resolve` says whether it happened."
        )
        return Verdict(outcome="accepted", reason=reason)
    return ACCEPTED


def _unpark(turn: Turn) -> None:
    """Makes a stalled run try again at once."""
    run = turn.run
    if run.stall or run.probe:
        turn.abandon(run.run_task)
    run.stall, run.probe, run.handed_back, run.turned_away_on = None, None, 0, None
    run.run_task.start_afresh()


def _cancel(turn: Turn, command: commands.Cancel) -> None:
    run = turn.run
    who = f" by {command.by}" if command.by else ""
    if command.undo and run.ending and run.ending.status == "completed":
        run.ending = None  # Not closed yet, and a run whose effects are undone is not complete.
    turn.end("canceled", command.reason or f"Canceled{who}.", undo=command.undo)
    assert run.ending is not None
    run.ending.undo = command.undo and run.manifest is not None
    held = command.from_parent == "hold"
    run.ending.held_until_ms = turn.now_ms + limits.HOLD_MS if held and run.intents else None
    run.told_children = None
    if run.rollback:
        turn.settle(run.rollback.command, refused(f"Run {turn.id} was canceled first."))
        # Keep a rollback that reopens the run: it must still verify the history that it reopened.
        run.rollback.canceled = True
        run.rollback = run.rollback if run.rollback.reopens else None
    turn.abandon(run.run_task)
    _unpark(turn)
    if not (command.undo or held):
        for undo in run.undos:
            if undo.job is None:
                doubts.give_up(turn, undo)
            undo.canceled = bool(undo.queue or undo.child or calls.undoer(run, undo))
        run.undos = [undo for undo in run.undos if undo.job is not None]


def _resolve(turn: Turn, command: commands.Resolve) -> Verdict:
    run = turn.run
    progress = next((e for e in run.all_progress() if e.key == command.key and e.blocked), None)
    visit = progress if isinstance(progress, Visit) else None
    if progress is None or progress.attempts != command.attempt or (visit and not visit.unsettled):
        return refused(
            f"That attempt no longer waits to be resolved. See `perdure status {turn.id}`."
        )
    if command.set and (command.outcome == "retry" or visit is None or visit.twin):
        return refused("--set goes with --done, for an effect whose outcome was not recorded.")
    if progress.resolution and progress.resolution.late and command.outcome == "retry":
        return refused("It did happen, as its own late result says. Use --done.")
    if progress.did_happen and command.outcome == "retry":
        return refused("It did happen: its activity completed. Use --done, or `perdure resume`.")
    twins = (each.key for each in run.kept if visit and each.key == visit.twin)
    twin = next((key for key in twins if all(key != e.key for e in run.all_progress())), None)
    if visit and visit.twin and command.outcome == "done" and twin is None:
        return refused("The kept outcome has gone to another item. Use --retry, or roll back.")
    progress.start_afresh()
    if progress.resolution and Rule.LAST_RESOLVE_COUNTS.applies(run):  # It could not be recorded.
        if progress.resolution.set or run.verdicts.get(progress.resolution.command) == PENDING:
            turn.settle(progress.resolution.command, refused("A later `resolve` replaced it."))
        progress.resolution = None
    if visit and visit.twin:
        visit.key, visit.twin = twin if command.outcome == "done" else visit.key, None
    elif command.outcome == "retry":
        progress.call_end = None
        doubts.clear(turn, progress)
    elif visit is None:
        undone(turn, "undone, by a person's word")
    else:
        visit.resolution = Resolution(
            command=command.id or "", set=command.set, built=command.built
        )
        # In supersteps, a worker also checks that the run can tell where to go.
        checked = command.set or run.graph.in_supersteps(parent(visit.node))
        return PENDING if checked else ACCEPTED
    return ACCEPTED


def _roll_back(turn: Turn, command: commands.RollBack) -> Verdict:
    run = turn.run
    if run.rollback or run.undos:
        return refused(f"Run {turn.id} is already being rolled back. Let that finish first.")
    if command.intents != run.intents:
        return refused(
            f"Run {turn.id} began an effect or was rolled back after this rollback was checked. "
            "Look at --dry-run again, then repeat the command."
        )
    if run.manifest is None or command.to > run.step:
        return refused(f"Run {turn.id} has no step {command.to}.")
    order = RollbackOrder.model_validate(dict(command))
    run.rollback = Rollback(command=command.id or "", order=order, by=command.by)
    _unpark(turn)
    return PENDING


def _migrate(turn: Turn, command: commands.MigrateNow) -> Verdict:
    run = turn.run
    if run.pinned and not command.unpin:
        return refused(f"Run {turn.id} is pinned to its version. Add --unpin to move it.")
    version = run.manifest.version if run.manifest else 0
    if command.version < version or (
        command.version == version and command.fingerprint in run.past_graphs
    ):
        return refused(f"Run {turn.id} has already left that graph, and no run moves backward.")
    run.pinned = False
    if run.manifest is not None:
        run.outdated, run.target = True, (command.version, command.fingerprint)
        _unpark(turn)
    return ACCEPTED
