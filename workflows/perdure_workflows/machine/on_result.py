"""How a worker's answer changes a run."""

from perdure_protocol import results
from perdure_protocol.events import Answered
from perdure_protocol.manifest import parent
from perdure_protocol.position import Block, NodeError, Site, sites
from perdure_protocol.results import Asked, Report, Stepped
from perdure_protocol.values import Handle
from perdure_workflows.machine import approvals, grants, on_failure, run_tasks
from perdure_workflows.machine.turn import ACCEPTED, Turn, refused

_HAPPENED = {
    "done": "done",
    "reconciled": "done, as reconcile found",
    "resolved": "done, by a person's word",
    "reused": "not repeated: its kept outcome was reused",
}


def record(turn: Turn, event: Answered) -> bool:
    """Returns False for the answer to a job that was abandoned."""
    run, report = turn.run, event.report
    site = next((s for s in sites(run.root, held=True) if s.visit.job == event.job), None)
    others = (effort for effort in (run.chore, *run.undos[:1]) if effort.job == event.job)
    effort = site.visit if site else next(others, None)
    if effort is None:
        return False
    doing, effort.job, effort.doing = effort.doing or "", None, None
    run.usage += report.usage
    run.manifest = report.options or run.manifest
    if not isinstance(report.answer, results.HandedBack):
        run.handed_back = 0
    match answer := report.answer:
        case results.Outdated():
            run.outdated, run.stall, run.probe = True, None, None
            effort.attempts -= 1
        case results.HandedBack() | results.Stalled():
            effort.attempts -= 1
            on_failure.hold(turn, doing, answer, site)
        case results.Interrupted():
            on_failure.interrupted(turn, effort, doing, answer, site)
        case results.Faulted():
            on_failure.faulted(turn, effort, doing, answer, site, report)
        case _ if effort is run.chore:
            run_tasks.record(turn, doing, report)
        case _ if site is None:
            run_tasks.undone(turn, "undone")
        case _:
            assert site is not None
            if event.lost:
                turn.log("try", "its worker was lost after a checkpoint", site)
            _progress(turn, site, doing, report)
    return True


def _progress(turn: Turn, site: Site, doing: str, report: Report) -> None:
    visit, request = site.visit, site.visit.request
    visit.start_afresh()
    match answer := report.answer:
        case results.Stepped():
            _step(turn, site, answer, report)
        case results.Ended():
            _accept_ballot(turn, site)
            _consume(turn, site)
            on_failure.learn(turn, visit, site, answer.fate)
            visit.request = None
            turn.log("try", answer.status, site, detail=answer.reason, usage=report.usage)
            error = NodeError(node=site.path, type="Fail", message=answer.reason)
            if answer.status == "rejected" or not on_failure.escalate(
                turn, site, error, edges=False
            ):
                turn.end(answer.status, answer.reason)
        case results.Asked():
            _asked(turn, site, answer)
        case results.Outgrown():
            on_failure.learn(turn, visit, site, answer.fate)
            _amend(turn, site, answer.state, "rechecked")
            if visit.intended:
                turn.account(site, "not_done", "held back: its approval no longer holds")
                visit.intended = False
            grants.ask_again(turn, site, answer.approval, supersedes=True)
        case results.Refused():
            _refused(turn, site, answer.reason)
        case results.Dozing():
            visit.wake_ms = answer.until_ms
        case results.Opened():
            _amend(turn, site, answer.state, "rechecked")
            kind = turn.run.graph.nodes[visit.node].kind
            visit.block = Block.model_validate({"kind": kind, **dict(answer)})
            turn.run.step += 1
            items = f" with {answer.count} item{'s' * (answer.count != 1)}" if kind == "map" else ""
            turn.log("step", f"entered{items}", site, since=visit.since)
        case results.Done() if doing == "Notify" and request:
            request.notice_due = False
            turn.log("request", f"notified of request {request.id}", site)


def _amend(turn: Turn, site: Site, state: Handle | None, summary: str) -> None:
    """Records a change of state that leaves the run at the same node."""
    if state is not None:
        before = site.state
        site.owner.frame.state = state
        turn.run.step += 1
        turn.log("step", summary, site, since=site.visit.since, before=before, after=state)


def _asked(turn: Turn, site: Site, answer: Asked) -> None:
    request, site.visit.verify = site.visit.request, False
    if request and answer.state is None and request.terms.binding == answer.terms.binding:
        return
    edit = request.ballots.pop(0) if request and answer.state is not None else None
    _amend(turn, site, answer.state, "edited")
    fresh = approvals.ask(turn, site, answer.terms)
    if edit is not None:
        turn.settle(edit.command, approvals.vote(turn, site, fresh, edit.decision))


def _refused(turn: Turn, site: Site, reason: str) -> None:
    visit = site.visit
    turn.log("command", "refused as invalid", site, detail=reason)
    if visit.request and visit.request.ballots:
        turn.settle(visit.request.ballots.pop(0).command, refused(reason))
        approvals.recount(turn, site, visit.request)
    elif visit.resolution:
        turn.settle(visit.resolution.command, refused(reason))
        visit.resolution = None
    elif visit.message:
        turn.settle(visit.message, refused(reason))
        turn.run.inbox = [message for message in turn.run.inbox if message.id != visit.message]
        visit.message = None


def _accept_ballot(turn: Turn, site: Site) -> None:
    if (request := site.visit.request) and request.ballots:
        ballot = request.ballots.pop(0)
        turn.settle(ballot.command, ACCEPTED)
        approvals.conclude(turn, site, request, ballot.decision)


def _consume(turn: Turn, site: Site) -> None:
    if site.visit.message:
        turn.run.inbox = [each for each in turn.run.inbox if each.id != site.visit.message]
        for each in site.outwards():
            each.frame.steps = 0


def _step(turn: Turn, site: Site, answer: Stepped, report: Report) -> None:
    run, visit, frame, owner = turn.run, site.visit, site.frame, site.owner.frame
    _accept_ballot(turn, site)
    _consume(turn, site)
    before = site.state
    owner.state = answer.state or before
    run.step += 1
    turn.log(
        "step",
        f"took its error edge ({answer.error.type})" if answer.error else "finished",
        site,
        detail=answer.error and answer.error.message,
        usage=report.usage,
        since=visit.since,
        also=answer.also,
        checkpoint=answer.checkpoint,
        before=before,
        after=site.state,
    )
    if answer.fate in _HAPPENED:
        _acted(turn, site, answer.fate, before)
    elif visit.intended:
        visit.doubt = None
        turn.account(site, "not_done", "not done", step=run.step)
    if visit.acted:
        grants.spend(run.graph, site)
        frame.acted = list(dict.fromkeys([*frame.acted, visit.node]))
    route = grants.route(site)
    if visit.request:
        frame.decision = visit.request.decision
        grants.give(site, answer.grant)
    for node in (visit.node, *answer.also):
        frame.passed[node] = frame.passed.get(node, 0) + 1
    frame.steps += 1 + len(answer.also)
    frame.error = answer.error
    frame.stack.pop()
    if visit.errand is None:
        turn.go(frame, answer.next)
    else:
        _return(turn, site, answer, route)


def _acted(turn: Turn, site: Site, fate: str, before: Handle) -> None:
    run, visit = turn.run, site.visit
    inherited = any(effect.key == visit.key and effect.inherited for effect in run.kept)
    run.kept = [effect for effect in run.kept if effect.key != visit.key]
    outcome = {"before": before, "after": site.state, "inherited": inherited}
    turn.account(site, "done", _HAPPENED[fate], step=run.step, **outcome)
    if visit.resolution:
        turn.settle(visit.resolution.command, ACCEPTED)
    if run.graph.nodes[visit.node].undo and not inherited and visit.node not in run.owed:
        run.owed.append(visit.node)
    for each in site.outwards():
        each.visit.acted = True
    if run.ending and run.ending.reason and not run.ending.undo:
        run.ending.reason += f" Effect '{site.path}' was on its way, and was done."


def _return(turn: Turn, site: Site, answer: Stepped, route: str | None) -> None:
    """After an errand, the run goes on where it stood, or turns onto the route just chosen.

    `route` is where an approval that was asked again had led the time before.
    """
    errand, frame, manifest = site.visit, site.frame, turn.run.graph
    standing = {visit.node for visit in frame.stack}
    if errand.errand == "ask_again":
        stays = answer.grant is not None and route in (None, answer.next)
    else:
        stays = answer.next in standing or answer.next in frame.passed
        bypassed = manifest.after(errand.node) - manifest.reachable([answer.next])
        if stays:
            frame.stack = [v for v in frame.stack if not (v.errand and v.node in bypassed)]
    if stays:
        for held in sites(frame, held=True):
            held.visit.verify = held.visit.request is not None
        return
    # A branch's siblings are still at work, so no route leads out of one.
    way = (each for each in site.outwards() if each.owner.frame is site.owner.frame)
    home = next((each for each in way if each.frame.graph == parent(errand.node)), None)
    if home is None:
        how = "decided otherwise" if answer.grant else "not approved"
        turn.end("rejected", f"'{errand.node}' was asked again and {how}.")
        return
    dropped = list(sites(home.frame, home.above, home.index, held=True))
    behind = [*errand.abandons, *(each.path for each in dropped if each.visit.doubt)]
    if errand.errand == "ask_again" and answer.grant:
        done = [*home.frame.acted, *(v.node for v in home.frame.stack if v.acted)]
        behind += [node for node in done if node in manifest.after(errand.node)]
    turn.drop(dropped, "the run took another route")
    home.frame.decision = frame.decision
    turn.go(home.frame, answer.next)
    if behind:
        turn.run.held = (
            f"{'Catching up on' if errand.errand == 'catch_up' else 'The new decision at'} "
            f"'{site.path}' leads to {answer.next}, a route that leaves behind the effect of "
            f"{', '.join(dict.fromkeys(behind))}. Run `perdure cancel {turn.id} --undo` to take "
            f"that back, or `perdure resume {turn.id}` to go on and let it stand."
        )
        turn.log("blocked", "blocked", site, detail=turn.run.held)
