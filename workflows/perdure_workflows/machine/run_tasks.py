"""Applies the result of a run task, such as a bind, migration, rollback or continue-as-new."""

from perdure_protocol import limits, results
from perdure_protocol.events import Opening
from perdure_protocol.jobs import Migrate
from perdure_protocol.ledger import Undoing
from perdure_protocol.position import Frame, Progress, all_visits
from perdure_protocol.results import Moved, Planned, Report
from perdure_protocol.run import Run
from perdure_protocol.values import Handle
from perdure_workflows.machine import (
    children,
    doubts,
    exclusive,
    inbox,
    redeploys,
    takeover,
    tickets,
)
from perdure_workflows.machine.approvals import open_requests
from perdure_workflows.machine.outputs import Continue
from perdure_workflows.machine.turn import ACCEPTED, Turn, refused


def handle(turn: Turn, doing: str, report: Report) -> None:
    run = turn.run
    run.stall = run.probe = run.turned_away_on = None
    run.run_task = Progress()
    match result := report.result:
        case results.Bound():
            run.bind, run.manifest, run.uid = None, result.manifest, result.uid
            run.searchable, run.segment_events = result.searchable, result.segment_events
            run.root = Frame(state=result.state)
            turn.go(run.root, result.next)
            tickets.rekey(run)
            turn.log("start", f"started on version {run.graph.version}", after=result.state)
        case results.Keyed():
            exclusive.on_key(turn, result)
        case results.Ended():
            turn.end(result.status, result.reason)
        case results.Moved():
            _migrate(turn, result)
        case results.Planned():
            _follow(turn, result)
        case results.Validated():
            _validated(turn, result.state)
        case results.Refused():
            _refuse(turn, result.reason)
        case results.Overtaken() if run.takeover:
            takeover.adopt(turn, result)
        case results.Overtaken():
            kept = {name: getattr(run, name) for name in ("format", "rollback", "segment", "jobs")}
            run = turn.run = Run.model_validate(result.run).model_copy(update=kept)
            run.closed, run.previous = False, result.previous
            _refuse(turn, f"Another rollback of run {turn.id} came first. Look at its log.")
        case results.ReadyToContinue():
            following = run.copy_for("execution", previous=result.previous)
            opening = Opening(
                format=run.format, run=following, changes=report.changes, log=run.segment.late
            )
            turn.outputs.append(Continue(opening))
        case results.Done() if doing == Migrate.tag:
            run.outdated, run.target = False, None
            redeploys.look_again(run)
        case results.Done() if doing == "Upgrade":
            old, run.format = run.format, report.format
            if run.manifest is not None:  # An unbound run has done nothing in the old format.
                turn.log("upgrade", f"upgraded to format {run.format}")
            if old == 1 < run.format:
                doubts.recover(turn)


def postpone_continue(turn: Turn) -> bool:
    """Postpones a failed continue-as-new. Returns False if the history nears Temporal's limits."""
    segment = turn.run.segment
    if segment.events >= limits.HISTORY_EVENTS or segment.size >= limits.HISTORY_BYTES:
        return False
    segment.postponed = segment.events + limits.POSTPONED_EVENTS
    return True


def undone(turn: Turn, summary: str) -> None:
    effect = turn.run.undos.pop(0).effect
    turn.log("undo", summary, path=effect.path, effect=effect.with_status("undone"))


def _validated(turn: Turn, state: Handle | None) -> None:
    run = turn.run
    run.unvalidated = None
    if run.root and state:
        before, run.root.state, run.step = run.root.state, state, run.step + 1
        turn.log("step", "its --set was validated", before=before, after=state)
        for loc in all_visits(run.root):
            loc.visit.since = run.step


def _migrate(turn: Turn, moved: Moved) -> None:
    run = turn.run
    if moved.root is not None:
        _let_go(turn, moved.root)
    summary = f"migrated from version {run.graph.version} to {moved.manifest.version}"
    before = run.root and run.root.state
    _adopt(turn, moved)
    turn.log(
        "migration",
        "; ".join([summary, *moved.remarks]),
        before=before,
        after=run.root and run.root.state,
        renames=moved.renames,
    )


def _let_go(turn: Turn, root: Frame) -> None:
    """Closes out the requests, resolutions and intended effects that a migration drops."""
    visits = [loc.visit for loc in all_visits(root)]
    keys = {visit.key for visit in visits}
    requests = {visit.request.id for visit in visits if visit.request}
    resolutions = {visit.resolution.command for visit in visits if visit.resolution}
    for loc in all_visits(turn.run.root):
        visit = loc.visit
        if visit.request and visit.request.id not in requests:
            turn.withdraw(loc, "the migration changed what it asks")
        if (word := visit.resolution) and not word.late and word.command not in resolutions:
            reason = "The run has moved to another version. Give --set again, for its new state."
            turn.settle(word.command, refused(reason))
        if visit.intended and visit.key not in keys:
            turn.account(loc, "not_done", "not done: the migration went past it")


def _adopt(turn: Turn, moved: Moved) -> None:
    run = turn.run
    if moved.manifest.version != run.graph.version:
        run.past_graphs = []
    elif moved.manifest.fingerprint != run.graph.fingerprint:
        run.past_graphs = [*run.past_graphs, run.graph.fingerprint][-limits.REMEMBERED_GRAPHS :]
    run.manifest, run.outdated, run.target = moved.manifest, False, None
    run.unvalidated = None  # A migration or a rollback has validated the state.
    run.step += 1
    inbox.forget_takers(run)
    tickets.rekey(run)
    if moved.root is not None:
        run.root = moved.root.model_copy(deep=True)
        for loc in all_visits(run.root):
            if loc.visit.since < 0:  # The worker made this visit without knowing the step number.
                loc.visit.since = run.step
    elif run.root is not None:
        turn.drop(all_visits(run.root), "the run is ending")
        run.root.stack = []
    run.owed = [new for node in run.owed if (new := moved.renames.get(node, node))]
    run.kept = [effect.renamed(moved.renames) for effect in run.kept]
    for undo in run.undos:
        undo.effect = undo.effect.renamed(moved.renames)
    for lost in run.lost:
        lost.effect = lost.effect.renamed(moved.renames)


def _follow(turn: Turn, plan: Planned) -> None:
    run = turn.run
    rollback, version = run.rollback, run.graph.version
    before = run.root and run.root.state
    run.withdrawn |= {loc.visit.node: asked.terms.binding for loc, asked in open_requests(run)}
    children.hand_over(run)
    turn.drop(all_visits(run.root), "the run was rolled back" if rollback else "the run ended")
    run.undos = [Undoing(effect=effect, key=effect.undo_key) for effect in plan.undo]
    run.kept, run.reroute_warning = list(plan.keep), None
    run.previous = plan.previous or run.previous
    _adopt(turn, plan.moved)
    notes = plan.moved.remarks
    if run.graph.version != version:
        notes = [f"on version {run.graph.version}", *notes]
    if rollback is not None:
        run.rollback = run.ending = None
        children.hold_for_undos(turn)
        run.epoch, run.intents = run.epoch + 1, run.intents + 1
        turn.settle(rollback.command, ACCEPTED)
        turn.log(
            "rollback",
            "; ".join([f"rolled back to step {rollback.order.to}", *notes]),
            by=rollback.by,
            since=rollback.order.to,
            before=before,
            after=run.root and run.root.state,
            renames=plan.moved.renames,
        )
    elif run.ending is not None:
        run.ending.undo = False
        turn.log("rollback", "; ".join(["undoing its effects", *notes]), renames=plan.moved.renames)
        names = (f"{e.node} (run {e.child})" if e.child else e.node for e in plan.leave)
        if remaining := ", ".join(dict.fromkeys(names)):
            turn.add_to_reason(f"Not undone: {remaining}.")
    for effect in run.kept:
        turn.log("effect", "not undone: kept", path=effect.path, effect=effect.with_status("kept"))
    for effect in plan.leave:
        left = effect.renamed(plan.moved.renames).with_status("left")
        turn.log("effect", "not undone: left as it is", path=effect.path, effect=left)


def _refuse(turn: Turn, reason: str) -> None:
    run = turn.run
    if run.rollback is not None:
        turn.settle(run.rollback.command, refused(reason))
        if run.rollback.unwinds:
            turn.log("command", "reopened by its parent, to undo its effects")
        else:
            turn.log("command", "rollback refused", by=run.rollback.by, detail=reason)
        run.rollback = None
    else:
        mend = f"To close it without undoing, run `perdure cancel {turn.id}`."
        turn.block(run.run_task, "failed", f"{reason} {mend}")
