"""Applies a worker's result to the run."""

from perdure_protocol import limits, results
from perdure_protocol.events import JobEnded
from perdure_protocol.format1_rules import Rule
from perdure_protocol.jobs import ACTING, LookAtChild, Notify
from perdure_protocol.labels import DerivedLabels
from perdure_protocol.position import Block, Location, Progress, all_visits
from perdure_protocol.results import Asked, Report, Rider, Stepped
from perdure_protocol.values import Handle
from perdure_workflows.machine import (
    approval_rules,
    approvals,
    budget,
    calls,
    catch_ups,
    children,
    detours,
    doubts,
    grants,
    inbox,
    listening,
    losses,
    on_failure,
    outages,
    outbox,
    questions,
    redeploys,
    run_tasks,
    stalls,
)
from perdure_workflows.machine.turn import ACCEPTED, Turn, refused

_HAPPENED = {
    "done": "done",
    "reconciled": "done, as reconcile found",
    "resolved": "done, by a person's word",
    "reused": "not repeated: its kept outcome was reused",
}


def handle(turn: Turn, event: JobEnded) -> bool:
    """Returns False if the job was abandoned, in which case its result is ignored."""
    run, report = turn.run, event.report
    loc = next((s for s in all_visits(run.root) if s.visit.job == event.job), None)
    whole = filter(None, (run.run_task, run.outbox, *run.undos[:1]))
    others = (progress for progress in whole if progress.job == event.job)
    progress = loc.visit if loc else next(others, None)
    if progress is None:
        return False
    doing, progress.job, progress.doing = progress.doing or "", None, None
    progress.losses += event.lost and Rule.LOSSES_COUNTED.applies(run)
    turn.riders = {rider.task: rider for rider in report.riders}
    if report.options is not None:
        redeploys.adopt_options(run, report.options)
    if event.lost and loc and not isinstance(report.result, results.Interrupted):
        turn.log("try", "its worker was lost after a checkpoint", loc)
    if doing in ACTING:
        losses.note_other(run, progress.key, losses.fate_of(doubts.presumed(turn, doing, report)))
        if event.lost and (mark := getattr(report.result, "mark", None)):
            losses.remember(turn, progress, loc, event.job, mark)
        moot = report.untried and isinstance(report.result, results.Faulted | results.Interrupted)
        if moot and not progress.resolution and any(e.key == progress.key for e in run.late):
            return True  # It could only ask what the late result is about to answer.
    apply(turn, progress, loc, doing, report)
    return True


def apply(turn: Turn, progress: Progress, loc: Location | None, doing: str, report: Report) -> None:
    run = turn.run
    if progress.outage is not None:
        progress.blocked = False
        if loc and isinstance(fault := report.result, results.Faulted) and fault.outage_seconds:
            if on_failure.escalate(turn, loc, fault.error):  # A deploy has added a way to do so.
                progress.outage = None
            else:
                outages.go_on(turn, loc, progress.outage, fault)  # It uses up no budget.
            return
    run.usage += report.usage
    if report.labels is not None:
        _label(turn, report.labels)
    if loc and loc.visit.child:
        run.told_children = None
    if doing == LookAtChild.tag and loc and progress.child:
        children.count(turn, loc, progress.child, report.usage)
    if progress is not run.outbox and not isinstance(report.result, results.HandedBack):
        run.handed_back = 0
    match result := doubts.presumed(turn, doing, report):
        case results.Recalled():
            progress.attempts -= 1
        case results.Prepared():
            calls.prepared(turn, progress, loc, result)
        case results.Called():
            calls.ended(turn, progress, loc, doing, result.end)
        case results.Outdated():
            progress.attempts -= 1
            stalls.outdated(turn, progress, loc)
        case results.HandedBack():
            progress.attempts -= 1
            stalls.handed_back(turn, progress, result, loc)
        case results.Stalled():
            progress.attempts -= 1
            stalls.stalled(turn, progress, doing, result, loc)
        case results.Interrupted():
            on_failure.interrupted(turn, progress, doing, result, loc)
        case results.Faulted():
            on_failure.faulted(turn, progress, doing, result, loc, report)
        case _ if progress is run.run_task:
            run_tasks.handle(turn, doing, report)
        case _ if progress is run.outbox:
            outbox.sent(turn, result)
        case results.NotYet() if loc is None:
            children.undo_goes_on(turn, run.undos[0], result)
        case results.PartlyUndone():
            children.partly_undone(turn, result.reason)
        case _ if loc is None:
            run_tasks.undone(turn, "undone")
        case _:
            assert loc is not None
            _take_result(turn, loc, doing, report)


def _label(turn: Turn, labels: DerivedLabels) -> None:
    kept = {"values": turn.run.derived.values} if labels.problem else {}
    turn.run.derived = labels.model_copy(update=kept)


def take_rider(turn: Turn, loc: Location, rider: Rider) -> None:
    if rider.labels is not None:
        _label(turn, rider.labels)
    _take_result(turn, loc, "", Report(format=turn.run.format, result=rider.result))


def _take_result(turn: Turn, loc: Location, doing: str, report: Report) -> None:
    visit, request = loc.visit, loc.visit.request
    visit.start_afresh()
    visit.call_end = visit.call_end if isinstance(report.result, results.Refused) else None
    match result := report.result:
        case results.Stepped():
            _step(turn, loc, result, report)
        case results.Ended():
            _accept_ballot(turn, loc)
            inbox.consume(turn, loc, report.event)
            doubts.note_outcome(turn, visit, loc, result.fate)
            visit.request = None
            turn.log("try", result.status, loc, detail=result.reason, usage=report.usage)
            if result.status == "failed":
                on_failure.failed(turn, loc, result.reason)
            else:
                turn.end(result.status, result.reason)
        case results.Asked():
            if result.holding is not None:
                questions.asked(turn, loc, result)
            _asked(turn, loc, result)
        case results.Answered():
            _accept_ballot(turn, loc)
            questions.answered(loc)
        case results.ApprovalStale():
            doubts.note_outcome(turn, visit, loc, result.fate)
            _amend(turn, loc, result.state, "rechecked")
            if visit.intended:
                turn.account(loc, "not_done", "held back: its approval no longer holds")
                visit.intended = False
            grants.ask_again(turn, loc, result.approval, supersedes=True)
        case results.Refused() | results.NotTaken() if listening.is_delivering(turn.run, visit):
            listening.pass_on(turn, loc, result)
        case results.Keyed():
            listening.listen(turn, loc, result)
        case results.Spawned():
            _spawned(turn, loc, result)
        case results.NotYet() if visit.awaited:
            children.still_open(turn, visit, visit.awaited, result)
        case results.NotYet():
            listening.wait_for_offer(turn, visit)
        case results.Refused():
            _refused(turn, loc, result.reason)
        case results.NotTaken():
            inbox.pass_on(turn, loc, result.takers)
        case results.Sleeping():
            visit.wake_ms = result.until_ms
            budget.note_wait(turn, loc, result.until_ms)
        case results.Opened():
            _opened(turn, loc, result)
        case results.Done() if doing == Notify.tag and request:
            request.notice_due = False
            turn.log("request", f"notified of request {request.id}", loc)


def _opened(turn: Turn, loc: Location, result: results.Opened) -> None:
    visit, kind = loc.visit, turn.run.graph.nodes[loc.visit.node].kind
    if turn.run.graph.in_supersteps(loc.frame.graph):  # Its values are as they were.
        loc.frame.state = result.state or loc.frame.state
    else:
        _amend(turn, loc, result.state, "rechecked")
    visit.block = Block.model_validate({"kind": kind, **dict(result)})
    turn.run.step += 1
    noun = {"map": "item", "fan_out": "task"}.get(kind)
    items = f" with {result.count} {noun}{'s' * (result.count != 1)}" if noun else ""
    turn.log("step", f"entered{items}", loc, since=visit.since, enters=True)


def _amend(turn: Turn, loc: Location, state: Handle | None, summary: str) -> None:
    """Records a change of state that leaves the run at the same node."""
    if state is not None:
        before = loc.state
        loc.owner.frame.state = state
        turn.run.step += 1
        turn.log("step", summary, loc, since=loc.visit.since, before=before, after=state)


def _asked(turn: Turn, loc: Location, result: Asked) -> None:
    request, loc.visit.verify = loc.visit.request, False
    if request and result.state is None and request.terms.binding == result.terms.binding:
        if result.objection:
            approval_rules.overrule(turn, loc, request, result.terms, result.objection)
        elif Rule.DEPLOYED_APPROVAL_RULES.applies(turn.run):
            approval_rules.take_up(turn, loc, request, result.terms)
        return
    edit = request.ballots.pop(0) if request and result.state is not None else None
    _amend(turn, loc, result.state, "edited")
    fresh = approvals.ask(turn, loc, result.terms)
    if request and Rule.EDITS_SHOWN.applies(turn.run):
        fresh.edited = request.edited | ((edit and edit.decision.edit) or {})
    if edit is not None:
        turn.settle(edit.command, approvals.vote(turn, loc, fresh, edit.decision))


def _refused(turn: Turn, loc: Location, reason: str) -> None:
    visit, request = loc.visit, loc.visit.request
    if visit.message:
        inbox.refuse(turn, loc, reason)
        return
    if not (request and request.ballots and Rule.BALLOTS_LOGGED.applies(turn.run)):
        turn.log("command", "refused as invalid", loc, detail=reason)
    if request and request.ballots:
        turn.turn_down(loc, request.ballots.pop(0), refused(reason))
        approvals.recount(turn, loc, request)
    elif visit.resolution:
        turn.settle(visit.resolution.command, refused(reason))
        visit.resolution = None


def _accept_ballot(turn: Turn, loc: Location) -> None:
    if (request := loc.visit.request) and request.ballots:
        ballot = request.ballots.pop(0)
        turn.settle(ballot.command, ACCEPTED)
        if Rule.EDITS_CLEAR_VOTES.applies(turn.run):
            request.votes = []  # They were given without this ballot's edit.
        approvals.conclude(turn, loc, request, ballot.decision)


def _step(turn: Turn, loc: Location, result: Stepped, report: Report) -> None:
    run, visit, frame, owner = turn.run, loc.visit, loc.frame, loc.owner.frame
    _accept_ballot(turn, loc)
    inbox.consume(turn, loc, report.event)
    before = loc.state
    owner.state = result.state or before
    run.step += 1
    ended = "was interrupted" if result.interrupted else "finished"
    turn.log(
        "step",
        f"took its error edge ({result.error.type})" if result.error else ended,
        loc,
        detail=result.error and result.error.message,
        traceback=result.traceback,
        usage=report.usage,
        since=visit.since,
        also=result.also,
        checkpoint=result.checkpoint,
        before=before,
        after=loc.state,
    )
    if visit.awaited:
        children.ended(turn, loc, visit.awaited, before, failed=result.error is not None)
    elif result.fate in _HAPPENED:
        _acted(turn, loc, result.fate, before)
    elif visit.intended:
        visit.doubt = None
        turn.account(loc, "not_done", "not done", step=run.step)
    if visit.acted:
        grants.spend(run.graph, loc)
        frame.acted = list(dict.fromkeys([*frame.acted, visit.node]))
    if result.warning:
        turn.warn(result.warning)
    questions.left(turn, loc, result)
    route = grants.route(loc)
    if visit.request:
        frame.decision = visit.request.decision
        if frame.decision and result.answer is not None:
            settled = {"answer": result.answer, "validated": True}
            frame.decision = frame.decision.model_copy(update=settled)
        grants.give(loc, result.grant)
        if frame.decision is None and Rule.FAILED_APPROVALS_WITHDRAW.applies(run):
            turn.withdraw(loc, "its approval failed" if result.error else "its node went on")
    for node in (visit.node, *result.also):
        take = frame.passed.pop if Rule.PASSED_IN_ORDER.applies(run) else frame.passed.get
        frame.passed[node] = take(node, 0) + 1
    frame.steps += 1 + len(result.also)
    frame.error, run.option_changes = result.error, 0
    if result.error and run.graph.nodes[visit.node].kind in budget.WAITS:
        budget.note_wait(turn, loc, turn.now_ms)
    catch_ups.replace_copies(run.graph, loc, result.copies)
    lifted = detours.lift(turn, loc)
    frame.stack.pop()
    if visit.detour is None:
        turn.go(frame, result.next)
    frame.stack += lifted
    if visit.detour is not None:
        detours.return_from(turn, loc, result, route)


def _spawned(turn: Turn, loc: Location, result: results.Spawned) -> None:
    """The start of a child is a step of its own, after which the visit waits."""
    run, visit = turn.run, loc.visit
    assert visit.child is not None
    run.step += 1
    turn.log("step", "started its child", loc, detail=visit.child.id, since=visit.since)
    _acted(turn, loc, result.fate, loc.state, awaiting=True)
    visit.intended, visit.doubt, visit.resolution = False, None, None
    visit.child.since_ms = turn.now_ms


def _acted(turn: Turn, loc: Location, fate: str, before: Handle, *, awaiting: bool = False) -> None:
    run, visit = turn.run, loc.visit
    inherited = any(effect.key == visit.key and effect.inherited for effect in run.kept)
    run.kept = [effect for effect in run.kept if effect.key != visit.key]
    outcome: dict[str, object] = {"before": before, "after": loc.state, "base": loc.base}
    outcome |= {"inherited": inherited, "awaiting": awaiting}
    turn.account(loc, "done", _HAPPENED[fate], step=run.step, **outcome)
    if visit.resolution and not visit.resolution.late:
        turn.settle(visit.resolution.command, ACCEPTED)
    if run.graph.nodes[visit.node].undo and not inherited and visit.node not in run.owed:
        run.owed.append(visit.node)
    if visit.child and visit.child.id not in run.children:
        run.children = [*run.children, visit.child.id][-limits.CHILDREN_SHOWN :]
    for each in loc.outwards():
        each.visit.acted = True
    if run.ending and run.ending.reason and not run.ending.undo:
        turn.add_to_reason(f"Effect '{loc.path}' was on its way, and was done.")
