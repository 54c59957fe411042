"""The tasks on a run as a whole: binding, migrating, planning a rollback and the like."""

import uuid
from collections.abc import Iterable
from dataclasses import dataclass

from perdure_activities.attempt import Attempt, Services
from perdure_activities.error_text import printable
from perdure_activities.migrating import cannot_move, first_state, move
from perdure_protocol import jobs, patches, results
from perdure_protocol.errors import InvalidValue
from perdure_protocol.manifest import END, START, Manifest
from perdure_protocol.position import Frame
from perdure_protocol.records import Json
from perdure_protocol.results import Answer, Link, Moved
from perdure_protocol.values import Handle, refs_in
from perdure_store.states import States
from perdure_store.stored_values import NeedsStore, unpack
from perdure_strategies.graph.program import Program
from perdure_strategies.migration.chain import Backward, Unmovable


@dataclass
class Chore:
    program: Program
    manifest: Manifest
    """The program's, as this run is to have it."""
    attempt: Attempt
    services: Services
    states: States


async def bind(chore: Chore, task: jobs.Bind) -> Answer:
    program, services, model = chore.program, chore.services, chore.program.models[""]
    given = await unpack(task.input, chore.attempt.run_id, services.vault)
    try:
        value = await first_state(program, given, task.versions, services.migration_timeout)
        state = chore.states.save(value, None)
    except Backward as error:
        return results.HandedBack(reason=f"Run {chore.attempt.run_id} cannot start: {error}.")
    except Unmovable as error:
        reason = f"Run {chore.attempt.run_id} cannot start: {error}."
        return results.Stalled(reason=printable(reason))
    except InvalidValue as error:
        reason = f"The input is not a valid {model.cls.__name__}: {error}."
        return results.Ended(status="failed", reason=printable(reason))
    return results.Bound(
        manifest=chore.manifest,
        uid=uuid.uuid4().hex[:16],
        state=state,
        next=program.choose(START, model.load(value)) or END,
        searchable=services.searchable,
        segment_events=services.segment_events,
    )


async def migrate_run(chore: Chore, task: jobs.Migrate) -> Answer:
    if chore.program.matches(task.manifest):
        return results.Done()
    try:
        return await _move(chore, task.manifest, task.root, task.owed)
    except Unmovable as error:
        chore.states.discard()
        reason = cannot_move(chore.attempt.run_id, task.manifest, chore.program, error)
        # A run that is ahead in a nested strategy is not blocked: a newer worker may be up.
        kind = results.HandedBack if isinstance(error, Backward) else results.Stalled
        return kind(reason=reason)


async def _move(chore: Chore, old: Manifest, root: Frame | None, owed: Iterable[str]) -> Moved:
    if chore.program.matches(old):
        return Moved(manifest=chore.manifest, root=root)
    timeout = chore.services.migration_timeout
    moved = await move(old, chore.program, root, owed=owed, states=chore.states, timeout=timeout)
    return moved.model_copy(update={"manifest": chore.manifest})


async def plan(chore: Chore, task: jobs.Plan) -> Answer:
    """All that could refuse a rollback is checked here, before any undo."""
    try:
        rewound = await chore.attempt.rewind(task)
        if isinstance(rewound, results.Overtaken):
            return rewound.model_copy(update={"previous": await _archived(chore, rewound.previous)})
        if task.canceled:
            raise InvalidValue(f"Run {chore.attempt.run_id} was canceled first.")
        planned, then = rewound.plan, rewound.plan.moved
        renamed = await _move(chore, rewound.manifest, None, {e.node for e in planned.undo})
        moved = await _move(chore, then.manifest, then.root, ())
        moved.renames = renamed.renames
        if task.order and task.order.set and moved.root and moved.root.state:
            moved.root.state = await _set(chore, moved.root.state, task.order.set)
    except (InvalidValue, Unmovable) as error:
        chore.states.discard()
        cause = (
            f"That step cannot be brought to this version: {error}."
            if isinstance(error, Unmovable)
            else error
        )
        return results.Refused(reason=printable(cause))
    planned.moved = moved
    if rewound.crosses:
        for ref in set(refs_in([moved, *planned.keep])):
            await chore.states.restate(ref)
    planned.previous = planned.previous and await _archived(chore, planned.previous)
    return planned


async def _set(chore: Chore, state: Handle, changes: dict[str, Json]) -> Handle:
    try:
        value = chore.program.models[""].accept(
            patches.overlay(await chore.states.load(state), changes)
        )
    except InvalidValue as error:
        raise InvalidValue(f"--set is not valid: {error}.") from None
    return chore.states.save(value, state)


async def seal(chore: Chore, task: jobs.Seal) -> Answer:
    for ref in task.refs:
        await chore.states.restate(ref)
    link = Link(execution=chore.attempt.execution, events=task.events)
    return results.Sealed(previous=await _archived(chore, link))


async def _archived(chore: Chore, link: Link) -> Link:
    """With a store, a segment outlives Temporal's retention."""
    if (vault := chore.services.vault) is None:
        return link
    events = await chore.attempt.archive(link.execution, link.events)
    return link.model_copy(update={"archive": await vault.pack(chore.attempt.run_id, events)})


async def probe(chore: Chore, task: jobs.Probe) -> Answer:
    for handle in task.needs:
        await chore.states.load(handle)
    if task.store:
        if chore.services.vault is None:
            raise NeedsStore(f"Run {chore.attempt.run_id} has large values")
        await chore.services.vault.pack(chore.attempt.run_id, None)
    return results.Done()


async def upgrade(chore: Chore, task: jobs.Upgrade) -> Answer:
    """Nothing is converted. What counts is the report's format, which older clients refuse."""
    return results.Done()
