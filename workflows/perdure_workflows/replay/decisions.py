"""What a replay compares at an approval, and at the effects that its yes guards."""

from typing import Any

from perdure_activities import approvals
from perdure_activities.work import Work
from perdure_protocol import jobs, results
from perdure_protocol.decisions import Grant, Terms
from perdure_protocol.records import Json, digest
from perdure_strategies.graph import nodes
from perdure_workflows.replay.findings import Differs
from perdure_workflows.replay.step import Step


async def ask(step: Step, task: jobs.Ask) -> None:
    """The wording of a question changes nothing that the run does, so it is not compared."""
    await step.judge.outcome(lambda: step.run(lambda work: approvals.ask(work, task)))


async def decide(step: Step, task: jobs.ApplyDecision) -> None:
    decision, result, waited_ms = task.decision, step.job.result, step.job.waited_ms
    if not isinstance(result, results.Stepped | results.Ended | results.Faulted):
        return
    if not isinstance(step.node, nodes.Approval):  # A node that asked from inside was rejected.
        await step.compare_route("rejected")
        return
    rule = step.program.rule(step.place.node)
    if waited_ms is not None:
        in_time(rule.expires_seconds, waited_ms, came=decision.outcome != "expired")
    if decision.approved:
        await _yes(step, task, rule)
    elif decision.outcome == "rejected":
        late_ms = rule.escalates_after_ms if waited_ms is None else waited_ms
        _counts("rejection", rule.objection(decision, late_ms or 0, rule.answer_schema))
    await step.compare_route(None if decision.outcome == "approved" else decision.outcome)
    grant = result.grant if isinstance(result, results.Stepped) else None
    if grant and (terms := await _terms(step, step.place.node, await step.after())):
        step.replay.approved[_name(grant)] = terms


async def _yes(step: Step, task: jobs.ApplyDecision, rule: Terms) -> None:
    async def edit(work: Work[Any]) -> Json:
        return approvals.edited(work, task)[1]

    unedited = task.model_copy(update={"decision": task.decision.model_copy(update={"edit": {}})})
    _counts("approval", approvals.objection_to(rule, unedited))
    is_old = task.decision.edit and step.is_converted
    with step.judge.at_most_unknown("its edit names an old version's fields" if is_old else None):
        _counts("approval", approvals.objection_to(rule, task))
        await step.compare_action(edit)


def _counts(what: str, objection: str | None) -> None:
    if objection:
        raise Differs(f"The recorded {what} would not count, since {objection}.")


def in_time(limit_seconds: float | None, waited_ms: int, *, came: bool) -> None:
    limit_ms = None if limit_seconds is None else round(limit_seconds * 1000)
    if came and limit_ms is not None and limit_ms < waited_ms:
        raise Differs(f"It waited {waited_ms / 1000:g} s, and now expires after {limit_seconds:g}.")
    if not came and (limit_ms is None or limit_ms > waited_ms):
        raise Differs(f"It expired after {waited_ms / 1000:g} s, and would now go on waiting.")


async def check_grants(step: Step, grants: list[Grant]) -> None:
    """Compares whether what a person approved is still so. What a `recheck` finds is not known."""
    result = step.job.result
    stale = result.approval if isinstance(result, results.ApprovalStale) else None
    for grant in grants:
        name, then = step.translation.node(grant.node), step.replay.approved.get(_name(grant))
        node = step.program.nodes.get(name or "")
        if name and then and isinstance(node, nodes.Approval) and node.recheck is None:
            now = await _terms(step, name, step.place.state.value)
            holds = now and grant.for_terms(then).holds(now)
            if now and bool(holds) == (stale == grant.node):
                was, does = ("asked again", "holds") if holds else ("held", "asks again")
                raise Differs(f"The yes at '{name}' {was} here, and now {does}.")
        if stale == grant.node:
            break


async def _terms(step: Step, approval: str, value: Json) -> Terms | None:
    async def make() -> Terms:
        return step.program.terms(approval, value)

    found = await step.judge.without_failure().outcome(make)
    return None if found is ... else found


def _name(grant: Grant) -> str:
    return digest(grant.node, grant.question, grant.shown)
