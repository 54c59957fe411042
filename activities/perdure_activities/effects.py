"""Runs effects and undos. Each attempt fences first, and reports whether the call happened."""

from typing import Any

from perdure_activities import calls, children, fan_outs
from perdure_activities.approvals import stale_approval
from perdure_activities.attempt import Attempt
from perdure_activities.error_text import described, printable
from perdure_activities.migrating import in_time
from perdure_activities.user_code import call
from perdure_activities.work import Work
from perdure_protocol import errors, jobs, patches
from perdure_protocol.format1_rules import Rule
from perdure_protocol.ledger import LedgerEntry
from perdure_protocol.manifest import parent
from perdure_protocol.position import Doubt, NodeError
from perdure_protocol.records import Json
from perdure_protocol.results import BEGAN, BEGAN_IDEMPOTENT, Done, Fate, Faulted, Refused, Result
from perdure_strategies.agents.calls import Call
from perdure_strategies.graph import nodes, questions
from perdure_strategies.migration.chain import Chain, Unmovable
from perdure_strategies.migration.held import effect_state


class UndoRaised(errors.PermanentError):
    """Wraps what an undo's function raised, to tell it from a failure in Perdure's own code."""


async def run_effect(work: Work[nodes.Effect], task: jobs.RunEffect) -> Result:
    node, doubt = work.node, task.doubt
    if isinstance(node, nodes.Child) and (waiting := children.known_start(node, task)):
        return waiting
    if task.late is not None:
        done = LedgerEntry(
            key=work.place.key, node=work.place.node, status="done", **dict(task.late)
        )
        return await _reuse(work, done, "done")
    if task.resolved is not None:
        return await _resolve(work, task.resolved, task.built)
    if task.call_end is not None:
        return calls.effect_ended(work, task.call_end)
    if doubt is not None and not _repeatable(node, doubt):
        if settled := await _reconcile(work, doubt):
            return settled
        doubt = None
    state = work.state()
    # An effect that may have happened was approved when it began, so it must now be finished.
    if doubt is None and (stale := await stale_approval(work, task.grants, state)):
        return stale.model_copy(update={"fate": work.fate})
    if doubt is not None and isinstance(state, Call) and node.arguments is not None:
        for name in state.lacking(node.arguments):
            raise errors.PermanentError(f"its tool has gained '{name}', so a retry is another call")
    if task.kept is not None:
        return await _reuse(work, task.kept, "reused")
    if isinstance(node, nodes.EffectActivity):
        prepared = await calls.prepared(work, node.input, state)
        approvals = (work.program.nodes.get(grant.node) for grant in task.grants)
        prepared.rechecked = any(getattr(approval, "recheck", None) for approval in approvals)
        return prepared
    if isinstance(node, nodes.Child):
        return await children.start(work, node, task, state, lambda: _begin(work))
    await _begin(work)
    try:
        await work.change(node.function, state)
    except questions.Asking as asking:
        # An earlier attempt may have got past this question, if it has ever had an answer.
        if doubt is not None and work.place.answers:
            raise errors.PermanentError("its retry asked a person again") from asking
        work.fate = "not_done"
        raise
    except (errors.NotDone, errors.RetryAfter, errors.Fail) as error:
        # The error covers only this attempt. An earlier one may already have done the effect.
        work.fate = "not_done" if doubt is None else None
        if isinstance(error, errors.Abstained | errors.Fail) and doubt is not None:
            raise errors.PermanentError(f"its retry said: {printable(error)}") from error
        if isinstance(error, errors.Abstained):
            return await work.concluded(state, fate=work.fate)
        raise
    warning = (request := questions.unheeded(work.ctx)) and (
        f"Effect '{work.ctx.node}' was done without asking again, so the answer to {request} had "
        "no say in it."
    )
    return await work.concluded(state, fate="done", warning=warning)


async def undo(work: Work[nodes.Effect], task: jobs.Undo) -> Result:
    node = work.node
    if task.child is not None:
        await work.attempt.fence(BEGAN_IDEMPOTENT)
        return await children.undo(work, task.child)
    if task.call_end is not None:
        failure = calls.failure_of_effect(work, task.call_end)
        if work.fate == "unknown" and not node.idempotent and calls.was_raised(failure):
            raise UndoRaised(printable(failure)) from failure
        raise failure
    if not work.program.manifest.nodes[work.place.node].undo:
        run_id = work.attempt.run_id
        raise errors.PermanentError(
            f"it has no undo= now. Undo it by hand and say so with `perdure resolve {run_id} "
            f"--done`, or let it stand with `perdure cancel {run_id}`"
        )
    if task.doubt is not None and not _repeatable(node, task.doubt):
        return _unknown(work)
    state = work.model.load(await _converted(work, await work.attempt.undoing(), work.before))
    if node.undo is None:
        assert isinstance(node, nodes.EffectActivity)
        return await calls.prepared(work, node.undo_input, state)
    leaves_doubt = Rule.DOUBT_IF_UNDO_RAISED.applies(work.job)
    await _begin(work)
    try:
        await call(node.undo, state, ctx=work.ctx)
    except (errors.NotDone, errors.RetryAfter):
        work.fate = "not_done" if task.doubt is None else None  # Any earlier doubt remains.
        raise
    except (Exception, errors.Fail) as error:
        kind = UndoRaised if leaves_doubt else errors.PermanentError
        wrapped = kind(f"{type(error).__name__}: {printable(error)}")
        # This comes last, since only the wrapper tells `format1_rules.undo_raised` of the doubt.
        if not leaves_doubt:
            work.fate = "not_done" if task.doubt is None else None
        if node.idempotent and not isinstance(error, errors.Fail):
            raise
        raise wrapped from error
    return Done()


def began(job: jobs.Job, attempt: Attempt) -> bool:
    """Whether the job is an effect or an undo, and this attempt has passed its fence."""
    return job.task.tag in jobs.ACTING and attempt.mark is not None


def with_fate(
    fault: Faulted, job: jobs.Job, attempt: Attempt, learned: Fate | None = None
) -> Faulted:
    """Gives a failed attempt its fate. Past the fence that is unknown, unless it learned more."""
    fault.fate = learned or ("unknown" if began(job, attempt) else None)
    fault.idempotent |= attempt.mark == BEGAN_IDEMPOTENT
    return fault


def fault_of(work: Work[nodes.Effect], error: BaseException) -> Faulted:
    """Like `Work.fault`, but only an idempotent effect is simply retried after a doubt."""
    node, fault = work.node, work.fault(error)
    if isinstance(error, UndoRaised) and error.__cause__:
        # An idempotent undo needs nobody's word to be tried again, so it keeps its doubt then.
        fault.error, fault.raised = described(error.__cause__, work.ctx.node), not node.idempotent
    fault.idempotent = node.idempotent
    if (
        with_fate(fault, work.job, work.attempt, work.fate).fate == "unknown"
        and not node.idempotent
    ):
        looks_up = node.reconcile and isinstance(work.job.task, jobs.RunEffect)
        fault.retry_seconds = 0.0 if looks_up else None
    return fault


def in_doubt(work: Work[nodes.Effect], task: jobs.RunEffect) -> bool:
    """Whether the effect may have happened, in which case the run must not leave its node."""
    return task.doubt is not None if work.fate is None else work.fate == "unknown"


def _repeatable(node: nodes.Effect, doubt: Doubt) -> bool:
    return node.idempotent and doubt.idempotent


async def _begin(work: Work[nodes.Effect]) -> None:
    await work.attempt.fence(BEGAN_IDEMPOTENT if work.node.idempotent else BEGAN)
    work.fate = "unknown"


def _unknown(work: Work[nodes.Effect]) -> Faulted:
    error = NodeError(node=work.ctx.node, type="OutcomeUnknown", message="its end was not seen")
    return Faulted(error=error, counted=False)


async def _reconcile(work: Work[nodes.Effect], doubt: Doubt) -> Result | None:
    """Looks up an effect in doubt. Returns None once another attempt is safe."""
    node, state = work.node, work.state()
    if node.reconcile is None:
        return _unknown(work)
    happened = await call(node.reconcile, state, ctx=work.ctx)
    if happened is None:
        raise errors.InvalidValue("its reconcile returned None. Return True or False")
    if happened:
        return await work.concluded(state, fate="reconciled")
    remaining = node.settle - (work.job.now_ms - doubt.since_ms) / 1000
    if remaining > 0:
        raise errors.RetryAfter(remaining, "reconcile found nothing, but the call may yet arrive")
    work.fate = "not_done"
    if work.place.failures > node.retries:
        raise errors.PermanentError("reconcile found that none of its tries went through")
    return None


async def _resolve(work: Work[nodes.Effect], changes: dict[str, Json], built: list[str]) -> Result:
    try:
        if fan_outs.in_supersteps(work):
            state = fan_outs.as_resolved(work, changes)
        else:
            edited = patches.overlay(work.before, changes)
            state = work.state(work.model.amend(work.before, edited, built))
    except errors.InvalidValue as error:
        return Refused(reason=f"--set is not valid: {error}.")
    if isinstance(state, Call):
        state.mark_resolved()
    return await work.concluded(state, fate="resolved")


async def _reuse(work: Work[nodes.Effect], kept: LedgerEntry, fate: Fate) -> Result:
    assert kept.before is not None and kept.after is not None
    after = await _converted(work, kept, work.whole(kept.after, kept.base))
    if fan_outs.in_supersteps(work):
        fan_outs.require_same_input(work, after)
        return await work.concluded(fan_outs.as_recorded(work, after), fate=fate)
    before = await _converted(work, kept, work.states.loaded(kept.before))
    load = work.model.load
    if issubclass(work.model.cls, Call) and load(work.before).is_edited_unlike(load(before)):
        raise errors.InvalidValue(
            "it was kept, but other arguments were approved then. Roll back again, and approve "
            "the same or give --repeat"
        )
    if _has_old_writes(work, kept, after):
        raise errors.InvalidValue(
            "what it wrote to the state is of an older version, and cannot be converted. Roll "
            "back to before it was called"
        )
    try:
        value = patches.apply(work.before, patches.diff(before, after))
    except (LookupError, TypeError, AttributeError):
        raise errors.InvalidValue(
            "its kept outcome does not fit the state as it is now. Roll back again with --repeat"
        ) from None
    if isinstance(state := work.model.recheck(value, work.before), Call):
        state.take_over(load(after))
    value = work.model.store(state)
    return work.finished(work.state(value), fate=fate)


def _has_old_writes(work: Work[nodes.Effect], kept: LedgerEntry, after: Json) -> bool:
    """A tool's writes are a patch to the state around it, of which the ledger has no copy."""
    calls = parent(work.place.node)
    wrote = work.program.graphs[calls]._generated and after.get("wrote")
    return bool(wrote and Chain(kept.versions, work.program).converters(parent(calls)))


async def _converted(work: Work[nodes.Effect], effect: LedgerEntry, value: Json) -> Any:
    """Migrates a state from the ledger, which an earlier version may have written."""
    chain = Chain(effect.versions, work.program)
    then = await work.attempt.manifest_at(effect.written_at)
    try:
        timeout = work.services.migration_timeout
        return await in_time(lambda: effect_state(chain, then, effect, value), timeout)
    except Unmovable as error:
        raise errors.PermanentError(
            f"the state that it left cannot be converted: {error}"
        ) from error
