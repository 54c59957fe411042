"""Handles run tasks, which act on a whole run: bind, migrate, plan a rollback and so on."""

import uuid
from collections.abc import Iterable
from dataclasses import dataclass

from perdure_activities.attempt import Attempt, Services
from perdure_activities.error_text import printable
from perdure_activities.migrating import cannot_move, first_state, move
from perdure_protocol import jobs, patches, results
from perdure_protocol.errors import InvalidValue
from perdure_protocol.format1_rules import Rule
from perdure_protocol.ledger import LedgerEntry
from perdure_protocol.manifest import END, START, Manifest
from perdure_protocol.position import Frame
from perdure_protocol.records import Json
from perdure_protocol.results import Link, Moved, Result
from perdure_protocol.values import Handle, refs_in
from perdure_store.states import States
from perdure_store.stored_values import NeedsStore, unpack
from perdure_strategies.graph.program import Program
from perdure_strategies.migration.chain import Backward, Unmovable


@dataclass
class RunWork:
    program: Program
    manifest: Manifest
    """The program's manifest, in this run's format."""
    attempt: Attempt
    services: Services
    states: States


async def bind(work: RunWork, task: jobs.Bind) -> Result:
    program, services, model = work.program, work.services, work.program.models[""]
    given = await unpack(task.input, work.attempt.run_id, services.blobs)
    try:
        value = await first_state(program, task, given, services.migration_timeout)
        state = work.states.save(value, None)
    except Backward as error:
        return results.HandedBack(reason=f"Run {work.attempt.run_id} cannot start: {error}.")
    except Unmovable as error:
        reason = f"Run {work.attempt.run_id} cannot start: {error}."
        return results.Stalled(reason=printable(reason))
    except InvalidValue as error:
        reason = f"The input is not a valid {model.cls.__name__}: {error}."
        return results.Ended(status="failed", reason=printable(reason))
    return results.Bound(
        manifest=work.manifest,
        uid=uuid.uuid4().hex[:16],
        state=state,
        next=program.choose(START, model.load(value)) or END,
        searchable=services.searchable,
        segment_events=services.segment_events,
    )


async def migrate_run(work: RunWork, task: jobs.Migrate) -> Result:
    try:
        moved = await _move(
            work, task.manifest, task.root, task.owed, task.kept, goes_on=bool(task.root)
        )
        return results.Done() if work.program.matches(task.manifest) else moved
    except Unmovable as error:
        work.states.discard()
        reason = cannot_move(work.attempt.run_id, task.manifest, work.program, error)
        # If the run has a newer version of a nested strategy, a newer worker may take the job.
        kind = results.HandedBack if isinstance(error, Backward) else results.Stalled
        return kind(reason=reason)


async def _move(
    work: RunWork,
    old: Manifest,
    root: Frame | None,
    owed: Iterable[str],
    kept: Iterable[str] = (),
    *,
    goes_on: bool = False,
) -> Moved:
    """With `goes_on`, the run is on `old` now and will read its inbox, so that is checked too."""
    if work.program.matches(old) and not work.program.retypes(old):
        return Moved(manifest=work.manifest, root=root)
    receives = goes_on and any(spec.kind == "receive" for spec in old.nodes.values())
    moved = await move(
        old,
        work.program,
        root,
        owed=owed,
        kept=kept,
        inbox=await work.attempt.inbox() if receives else [],
        states=work.states,
        timeout=work.services.migration_timeout,
    )
    return moved.model_copy(update={"manifest": work.manifest})


async def plan(work: RunWork, task: jobs.Plan) -> Result:
    """Plans a rollback. Every reason to refuse it is checked here, before any undo runs."""
    try:
        found = await work.attempt.plan_rollback(task)
        if isinstance(found, results.Overtaken):
            return found.model_copy(update={"previous": await _archived(work, found.previous)})
        if task.canceled:
            raise InvalidValue(f"Run {work.attempt.run_id} was canceled first.")
        planned, then = found.plan, found.plan.moved
        if work.program.matches(found.manifest):
            _go_by_own_undos(work.manifest, planned, unwinding=task.order is None)
        owed = {effect.node for effect in planned.undo}
        renamed = await _move(work, found.manifest, None, owed, goes_on=bool(task.order))
        kept = [renamed.renames.get(effect.node) or effect.node for effect in planned.keep]
        moved = await _move(work, then.manifest, then.root, (), kept)
        moved.renames = renamed.renames
        # A migration validates the whole state, and with it what a fork had set.
        forked = planned.unvalidated if work.program.matches(then.manifest) else None
        if task.order and (task.order.set or forked) and moved.root and moved.root.state:
            moved.root.state = await _set(work, moved.root.state, task.order, forked)
        planned.unvalidated = None
    except (InvalidValue, Unmovable) as error:
        work.states.discard()
        cause = (
            f"That step cannot be brought to this version: {error}."
            if isinstance(error, Unmovable)
            else error
        )
        return results.Refused(reason=printable(cause))
    planned.moved = moved
    if found.crosses:
        for ref in set(refs_in([moved, *planned.keep])):
            await work.states.restate(ref)
    planned.previous = planned.previous and await _archived(work, planned.previous)
    return planned


def _go_by_own_undos(mine: Manifest, planned: results.Planned, *, unwinding: bool) -> None:
    """The plan went by the run's manifest, but `undo=` may come and go under one version."""

    def undoable(effect: LedgerEntry) -> bool:
        spec = mine.nodes.get(effect.node)
        stands = effect.status in ("done", "kept") and effect.after is not None
        return bool(spec and spec.undo and stands and not effect.inherited)

    if unwinding:
        effects = sorted([*planned.undo, *planned.leave], key=lambda effect: -effect.step)
        planned.undo = [effect for effect in effects if undoable(effect)]
        planned.leave = [effect for effect in effects if not undoable(effect)]
    elif node := next((e.node for e in planned.undo if not mine.nodes[e.node].undo), None):
        raise InvalidValue(
            f"That is back past {node}, which has no undo now. Say --keep {node} to reuse the "
            f"recorded outcome, or --repeat {node} to do it again."
        )


async def validate(work: RunWork, task: jobs.Validate) -> Result:
    before, value = await work.states.load(task.before), await work.states.load(task.state)
    try:
        state = work.states.save(_amended(work, before, value, task.built), task.state)
    except InvalidValue as error:
        return results.Refused(reason=printable(f"{error} Fork again, with other values."))
    return results.Validated(state=None if state is task.state else state)


async def _set(
    work: RunWork, state: Handle, order: jobs.RollbackOrder, forked: jobs.Validate | None
) -> Handle:
    before = await work.states.load(forked.before if forked else state)
    try:
        value = patches.overlay(await work.states.load(state), order.set)
    except InvalidValue as error:
        raise InvalidValue(f"--set is not valid: {error}") from None
    built = [*order.built, *(forked.built if forked else [])]
    return work.states.save(_amended(work, before, value, built), state)


def _amended(work: RunWork, before: Json, value: Json, built: list[str]) -> Json:
    try:
        return work.program.models[""].amend(before, value, built)
    except InvalidValue as error:
        raise InvalidValue(f"--set is not valid: {error}.") from None


async def take_over(work: RunWork, task: jobs.TakeOver) -> Result:
    found = await work.attempt.predecessor()
    return found.model_copy(update={"previous": await _archived(work, found.previous)})


async def continue_as_new(work: RunWork, task: jobs.ContinueAsNew) -> Result:
    for ref in task.refs:
        await work.states.restate(ref)
    link = Link(execution=work.attempt.execution, events=task.events)
    if Rule.LOG_LENGTHS.applies(work.manifest):
        link.entries = await work.attempt.log_length(task.events)
    return results.ReadyToContinue(previous=await _archived(work, link))


async def _archived(work: RunWork, link: Link) -> Link:
    """Archives a segment in the store, if there is one, to outlive Temporal's retention."""
    if (blobs := work.services.blobs) is None:
        return link
    events = await work.attempt.archive(link)
    return link.model_copy(update={"archive": await blobs.pack(work.attempt.run_id, events)})


async def probe(work: RunWork, task: jobs.Probe) -> Result:
    for handle in task.needs:
        await work.states.load(handle)
    if task.message is not None:
        await unpack(task.message, work.attempt.run_id, work.services.blobs)
    if task.store:
        if work.services.blobs is None:
            raise NeedsStore(f"Run {work.attempt.run_id} has large values")
        await work.services.blobs.pack(work.attempt.run_id, None)
    return results.Done()


async def upgrade(work: RunWork, task: jobs.Upgrade) -> Result:
    """Converts nothing. The report's newer format is what makes older clients refuse the run."""
    return results.Done()


async def run_errands(work: RunWork, task: jobs.RunErrands) -> Result:
    return await work.attempt.peers.run_errands(task.errands)
