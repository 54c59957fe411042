"""Runs an approval's tasks, and checks before an effect that its approval still holds."""

from contextlib import suppress
from typing import Any

from pydantic import RootModel

from perdure_activities.user_code import call
from perdure_activities.work import Work
from perdure_protocol import jobs, limits, sizes
from perdure_protocol.decisions import ApprovalRequest, Decision, Grant, Terms
from perdure_protocol.errors import InvalidValue, PermanentError
from perdure_protocol.format1_rules import Rule
from perdure_protocol.patches import overlay
from perdure_protocol.records import Json
from perdure_protocol.results import Answered, ApprovalStale, Asked, Done, Refused, Result
from perdure_protocol.schema_checks import check_answer
from perdure_strategies.graph import nodes
from perdure_strategies.graph.nodes import Node
from perdure_strategies.state.values import equal, objects


async def ask(work: Work[nodes.Approval], task: jobs.Ask) -> Result:
    return Asked(terms=work.program.terms(work.place.node, work.before))


async def notify(work: Work[nodes.Approval], task: jobs.Notify) -> Result:
    if work.node.notify is not None:
        await call(work.node.notify, ApprovalRequest.model_validate(task.request), ctx=work.ctx)
    return Done()


async def apply_decision(work: Work[Any], task: jobs.ApplyDecision) -> Result:
    name, decision = work.place.node, task.decision
    if decision.outcome == "expired":
        return work.turned_down("expired", f"Nobody decided '{work.ctx.node}' in time.")
    if decision.outcome == "rejected":
        by = f" by {decision.by}" if decision.by else ""
        why = f": {decision.comment}" if decision.comment else "."
        return work.turned_down("rejected", f"'{work.ctx.node}' was rejected{by}{why}")
    if not isinstance(work.node, nodes.Approval):
        return _answered(work, task)
    terms = work.program.terms(name, work.before)
    if terms.binding != task.binding:
        return Asked(terms=terms)
    if objection := objection_to(terms, task):
        if not Rule.DEPLOYED_APPROVAL_RULES.applies(work.job):  # The run cannot ask again.
            raise PermanentError(
                f"its rule has changed, so that {objection}. Asking again needs format 2: unset "
                "PERDURE_FORMAT on the workers, or roll the run back"
            )
        return Asked(terms=terms, objection=objection)
    try:
        answer, value = edited(work, task)
    except InvalidValue as error:
        return Refused(reason=f"The decision is not valid: {error}. The request is still open.")
    terms = work.program.terms(name, value)
    # The quorum may have been lowered to one, and then nobody else has to see the edit.
    if not task.final and (terms.quorum > 1 or task.waited_ms is None):
        return Asked(
            terms=terms, state=work.states.save(value, work.place.state, lean=work.place.lean)
        )
    guards = work.program.guards.get(name)
    result = work.finished(work.state(value))
    if answer is not None and Rule.SETTLED_ANSWERS.applies(work.job):
        result.answer = _settled(work, answer)
    result.grant = Grant(node=name, guards=guards, route=result.next).for_terms(terms)
    return result


def _answered(work: Work[Node], task: jobs.ApplyDecision) -> Result:
    """Takes a yes for a node that asked from inside. Its next attempt compares the terms."""
    given = [*(each.decision for each in work.place.answers or ()), task.decision]
    try:
        if task.answer_schema is not None:
            check_answer(task.decision.answer, task.answer_schema)
        if sum(map(sizes.of, given)) > limits.ANSWERS_BYTES:
            raise InvalidValue(f"One visit's answers hold {limits.ANSWERS_BYTES // limits.KB} KB.")
    except InvalidValue as error:
        return Refused(reason=f"{error} The request is still open.")
    return Answered()


def objection_to(terms: Terms, task: jobs.ApplyDecision) -> str | None:
    """Checks a yes by today's rule, which a deploy may have changed since its request opened."""
    if task.final and max(1, len(task.decision.approvers)) < terms.quorum:
        return f"it takes {terms.quorum} people"
    if terms.quorum > 1 and task.decision.by is None:
        return "each approver must give a name"
    if task.waited_ms is None:  # A job of format 1 says neither when the yes came nor to what.
        return terms.objection(task.decision, terms.escalates_after_ms or 0, terms.answer_schema)
    return terms.objection(task.decision, task.waited_ms, task.answer_schema)


def _answer(work: Work[nodes.Approval], decision: Decision) -> RootModel[Any] | None:
    model = work.program.answers.get(work.place.node)
    if model is None or decision.answer is None:
        return None
    try:
        answer: RootModel[Any] = (model.recheck if decision.validated else model.validate)(
            decision.answer
        )
    except InvalidValue as error:
        raise InvalidValue(f"its answer does not fit: {error}") from None
    return answer


def _settled(work: Work[nodes.Approval], answer: RootModel[Any]) -> Json:
    """The answer as JSON that needs no validator, without the defaults that need no saving."""
    model = work.program.answers[work.place.node]
    with suppress(InvalidValue, ValueError):
        given = answer.model_dump(mode="json", exclude_unset=True, warnings=False)
        if equal(model.load(given), answer):
            return given
    return model.exactly(answer)


def edited(
    work: Work[nodes.Approval], task: jobs.ApplyDecision
) -> tuple[RootModel[Any] | None, Json]:
    """The decision's answer, and the state with that and its edit. Raises InvalidValue."""
    node, model, value, decision = work.node, work.model, work.before, task.decision
    answer = _answer(work, decision)
    if node.into and answer is not None:
        given = work.program.answers[work.place.node].store(answer)
        # A model has been through its own validators. A plain value has yet to meet its field's.
        built = [type(each).__name__ for each in objects(answer.root)]
        value = model.amend(value, overlay(value, {node.into: given}), built)
    if decision.edit:
        prefix = f"{node.subject}." if node.subject else ""
        changes = {prefix + name: new for name, new in decision.edit.items()}
        value = model.amend(value, overlay(value, changes), task.built)
        if node.on_edit is not None:
            node.on_edit(model.load(work.before), changed := model.load(value))
            value = model.store(changed)
    return answer, value


async def stale_approval(work: Work[Node], grants: list[Grant], state: Any) -> ApprovalStale | None:
    """Lets each approval's `recheck` refresh `state`, then compares it with what was approved."""
    for grant in grants:
        approval = work.program.nodes[grant.node]
        assert isinstance(approval, nodes.Approval)
        holds = approval.recheck is None or await call(approval.recheck, state, ctx=work.ctx)
        value, _ = work.saved(state)
        terms = work.program.terms(grant.node, value)
        # A recheck that returns None has only refreshed the state, so the comparison decides.
        vetoed = holds is not None and not holds
        if vetoed or not grant.holds(terms):
            return ApprovalStale(approval=grant.node, state=work.changed(value))
    return None
