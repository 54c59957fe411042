"""How a worker's answer changes a run."""

from perdure_strategies import answers, limits
from perdure_strategies.answers import Asked, Fate, Faulted, Interrupted, Report, Stepped
from perdure_strategies.context import NodeError
from perdure_strategies.decisions import Grant
from perdure_strategies.jobs import Probe
from perdure_strategies.manifest import is_within, parent
from perdure_strategies.position import Block, Doubt, Effort, Site, sites
from perdure_strategies.values import Handle
from perdure_workflows.machine import approvals, chores
from perdure_workflows.machine.events import Answered
from perdure_workflows.machine.turn import ACCEPTED, Turn, refused

_HAND_BACKS_BEFORE_PARKING = 12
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
    if not isinstance(report.answer, answers.HandedBack):
        run.handed_back = 0
    match answer := report.answer:
        case answers.Outdated():
            run.outdated, run.stall, run.probe = True, None, None
            effort.attempts -= 1
        case answers.HandedBack() | answers.Stalled():
            effort.attempts -= 1
            _hold(turn, doing, answer, site)
        case answers.Interrupted():
            _interrupted(turn, effort, doing, answer, site)
        case answers.Faulted():
            _faulted(turn, effort, doing, answer, site, report)
        case _ if effort is run.chore:
            chores.record(turn, doing, report)
        case _ if site is None:
            chores.undone(turn, "undone")
        case _:
            assert site is not None
            _progress(turn, site, doing, report)
    return True


def _hold(
    turn: Turn, doing: str, answer: answers.HandedBack | answers.Stalled, site: Site | None
) -> None:
    """No user code ran, and none can until another worker comes or something is mended."""
    run = turn.run
    if isinstance(answer, answers.HandedBack):
        run.segment.eager = False  # Or the same worker would get every try.
        run.handed_back += 1
        if run.probe is None:
            if run.handed_back >= _HAND_BACKS_BEFORE_PARKING:
                run.probe = Probe()
            return
    elif doing == "Seal" and chores.postpone_seal(turn):
        return
    elif run.probe is None:
        run.probe = Probe(needs=[site.state] if site else [], store=answer.store)
        if site is not None:  # Should the probe pass and the step stall again, it must not spin.
            site.visit.delays += 1
            site.visit.not_before_ms = turn.now_ms + _pause_ms(site.visit)
    if run.stall != answer.reason:
        run.stall = answer.reason
        turn.log("blocked", "blocked", site, detail=answer.reason)


def _interrupted(
    turn: Turn, effort: Effort, doing: str, answer: Interrupted, site: Site | None
) -> None:
    turn.log("try", answer.reason, site)
    if answer.mark and doing in ("Perform", "Undo"):
        _learn(turn, effort, site, "unknown", idempotent=answer.mark == answers.BEGAN_IDEMPOTENT)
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


def _faulted(
    turn: Turn, effort: Effort, doing: str, answer: Faulted, site: Site | None, report: Report
) -> None:
    error = answer.error
    effort.failures += answer.counted
    effort.delays += not answer.counted
    if answer.counted:
        effort.last_error = error
    what = {"Notify": "notice", "Undo": "undo"}.get(doing, "try")
    summary = f"{what} failed ({error.type})" if answer.counted else "waits before the next try"
    path = {} if site else {"path": error.node or None}
    turn.log("try", summary, site, detail=error.message, usage=report.usage, **path)
    _learn(turn, effort, site, answer.fate, idempotent=answer.idempotent)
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
    elif not (site and _escalate(turn, site, error.model_copy(update={"node": site.path}))):
        tries = "" if effort.failures < 2 else f" {effort.failures} times"
        mend = f"Mend the cause, then run `perdure resume {turn.id}`."
        turn.block(effort, f"{name} failed{tries}: {str(error).rstrip('.')}. {mend}", site)


def _name(turn: Turn, effort: Effort, site: Site | None) -> str:
    if site is not None:
        return f"{'Effect' if effort.intended else 'Node'} '{site.path}'"
    if effort is turn.run.chore:
        return f"Run {turn.id}"
    return f"The undo of '{turn.run.undos[0].effect.path}'"


def _learn(
    turn: Turn, effort: Effort, site: Site | None, fate: Fate | None, *, idempotent: bool = False
) -> None:
    """Takes in what a try that did not succeed says about its effect."""
    if fate == "not_done":
        effort.doubt = None
    elif fate == "unknown":
        effort.doubt = Doubt(since_ms=turn.now_ms, idempotent=idempotent)
        if site is not None:
            turn.account(site, "unknown", "outcome unknown")


def _escalate(turn: Turn, site: Site, error: NodeError, *, edges: bool = True) -> bool:
    """Passes a failure out to the nearest block that takes it. Returns whether one does."""
    for inner in site.outwards():
        if inner.above is None or (block := inner.above.visit.block) is None:
            break
        spec = turn.run.graph.nodes[inner.above.visit.node]
        if spec.tolerant or (edges and any(edge.on == "error" for edge in spec.edges)):
            # The frame winds down: dispatch lets its effects in flight land, then reports it.
            block.failing[inner.index] = error
            if not spec.tolerant:
                block.error = block.error or error
            return True
    return False


def _progress(turn: Turn, site: Site, doing: str, report: Report) -> None:
    visit, request = site.visit, site.visit.request
    visit.start_afresh()
    match answer := report.answer:
        case answers.Stepped():
            _step(turn, site, answer, report)
        case answers.Ended():
            _accept_ballot(turn, site)
            _consume(turn, site)
            _learn(turn, visit, site, answer.fate)
            visit.request = None
            turn.log("try", answer.status, site, detail=answer.reason, usage=report.usage)
            error = NodeError(node=site.path, type="Fail", message=answer.reason)
            if answer.status == "rejected" or not _escalate(turn, site, error, edges=False):
                turn.end(answer.status, answer.reason)
        case answers.Asked():
            _asked(turn, site, answer)
        case answers.Outgrown():
            _learn(turn, visit, site, answer.fate)
            _amend(turn, site, answer.state, "rechecked")
            if visit.intended:
                turn.account(site, "not_done", "held back: its approval no longer holds")
                visit.intended = False
            turn.ask_again(site, answer.approval, supersedes=True)
        case answers.Refused():
            _refused(turn, site, answer.reason)
        case answers.Dozing():
            visit.wake_ms = answer.until_ms
        case answers.Opened():
            kind = turn.run.graph.nodes[visit.node].kind
            visit.block = Block.model_validate({"kind": kind, **dict(answer)})
            turn.run.step += 1
            items = f" with {answer.count} items" if kind == "map" else ""
            turn.log("step", f"entered{items}", site, since=visit.since)
        case answers.Done() if doing == "Notify" and request:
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
        _learn(turn, visit, site, answer.fate)
        if visit.doubt:  # Should the run come back here, the same key makes the retry safe.
            frame.keyed[visit.node] = frame.keyed.get(visit.node, 1) - 1
        else:
            turn.account(site, "not_done", "not done", step=run.step)
    if visit.acted:
        _spend_grants(turn, site)
        frame.acted = list(dict.fromkeys([*frame.acted, visit.node]))
    if visit.request:
        frame.decision = visit.request.decision
        others = [grant for grant in owner.grants if grant.node != visit.node]
        owner.grants = [*others, answer.grant] if answer.grant else others
    for node in (visit.node, *answer.also):
        frame.passed[node] = frame.passed.get(node, 0) + 1
    frame.steps += 1 + len(answer.also)
    frame.error = answer.error
    frame.stack.pop()
    if visit.errand is None:
        turn.go(frame, answer.next)
    else:
        _return(turn, site, answer)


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


def _spend_grants(turn: Turn, site: Site) -> None:
    """A yes counts once. An effect that it names needs a new one before it can run again."""
    node, owner = site.visit.node, site.owner.frame
    for grant in turn.guards(site):
        owner.grants.remove(grant)
        used = [n for n in grant.guards or [] if is_within(n, node)]
        rest = [n for n in grant.guards or [] if n not in used]
        if used:
            owner.grants.append(Grant(node=grant.node, guards=used))
        if rest:
            owner.grants.append(grant.model_copy(update={"guards": rest}))


def _return(turn: Turn, site: Site, answer: Stepped) -> None:
    """After an errand, the run goes on where it stood, or turns onto the route just chosen."""
    errand, frame, manifest = site.visit, site.frame, turn.run.graph
    standing = {visit.node for visit in frame.stack}
    if errand.errand == "ask_again":
        stays = answer.grant is not None
    else:
        stays = answer.next in standing or answer.next in frame.passed
        bypassed = manifest.after(errand.node) - manifest.reachable([answer.next])
        if stays:
            frame.stack = [v for v in frame.stack if not (v.errand and v.node in bypassed)]
    if stays:
        for held in sites(frame, held=True):
            held.visit.verify = held.visit.request is not None
        return
    home = next((s for s in site.outwards() if s.frame.graph == parent(errand.node)), None)
    if home is None:
        turn.end("rejected", f"'{errand.node}' was asked again and not approved.")
        return
    turn.drop(sites(home.frame, home.above, home.index, held=True), "the run took another route")
    home.frame.decision = frame.decision
    turn.go(home.frame, answer.next)
    if errand.abandons:
        turn.run.held = (
            f"Catching up on '{site.path}' leads to {answer.next}, a route that leaves behind the "
            f"effect of {', '.join(errand.abandons)}. Run `perdure cancel {turn.id} --undo` to "
            f"take that back, or `perdure resume {turn.id}` to go on and let it stand."
        )
        turn.log("blocked", "blocked", site, detail=turn.run.held)
