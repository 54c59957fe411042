"""The tasks on a run as a whole: binding, migrating, planning a rollback, sealing and probing."""

import asyncio
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from pydantic_core import to_json

from perdure_activities.attempt import Attempt, Services
from perdure_activities.calling import in_thread
from perdure_activities.states import NeedsStore, States, unpack
from perdure_activities.work import printable
from perdure_strategies import answers, jobs, limits, patches
from perdure_strategies.answers import Answer, Link, Moved
from perdure_strategies.errors import Fail, InvalidValue
from perdure_strategies.manifest import END, START, Manifest
from perdure_strategies.migration.chain import Backward, Chain, Unmovable
from perdure_strategies.migration.move import migrate
from perdure_strategies.position import Frame
from perdure_strategies.program import Program
from perdure_strategies.records import Json
from perdure_strategies.values import Handle, refs_in

T = TypeVar("T")


class Hung(Unmovable):
    """A migration ran past its time."""


@dataclass
class Chore:
    program: Program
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
        return answers.HandedBack(reason=f"Run {chore.attempt.run_id} cannot start: {error}.")
    except Unmovable as error:
        reason = f"Run {chore.attempt.run_id} cannot start: {error}."
        return answers.Stalled(reason=printable(reason))
    except InvalidValue as error:
        reason = f"The input is not a valid {model.cls.__name__}: {error}."
        return answers.Ended(status="failed", reason=printable(reason))
    return answers.Bound(
        manifest=program.manifest,
        uid=uuid.uuid4().hex[:16],
        state=state,
        next=program.choose(START, model.load(value)) or END,
        searchable=services.searchable,
        segment_events=services.segment_events,
    )


async def first_state(
    program: Program, given: Json, versions: dict[str, int] | None, timeout: float
) -> Json:
    """An input that was written for those versions. Raises Unmovable, or InvalidValue."""
    if versions and versions != program.manifest.versions:
        chain, old = Chain(versions, program), given
        given = await in_time(lambda: chain.convert("", old, {}).new, timeout)
    return program.models[""].accept(given)


async def in_time(migration: Callable[[], T], timeout: float) -> T:
    """Runs users' converters off the event loop, so that one which hangs holds up no other run."""
    try:
        async with asyncio.timeout(timeout) as deadline:
            return await in_thread(migration)
    except Unmovable:
        raise
    except (Exception, Fail) as error:  # From a question, a condition or an input=.
        if deadline.expired():
            raise Hung(
                f"its migration did not finish in {timeout:g} s. Mend it and deploy again"
            ) from None
        raise Unmovable(
            f"the new graph raised {type(error).__name__}: {error}. Mend it and deploy again"
        ) from error


async def move(
    old: Manifest,
    program: Program,
    root: Frame | None,
    *,
    owed: Iterable[str],
    states: States,
    timeout: float,
) -> Moved:
    """The migration as a worker runs it, and as `perdure check` does. Raises Unmovable."""
    for ref in set(refs_in(root)):
        await states.load(Handle(ref=ref))

    def save(value: Json, base: Handle | None) -> Handle:
        return states.save(value, base, lean=bool(base and base.ref))

    def run() -> Moved:
        return migrate(
            old, Chain(old.versions, program), root, owed=owed, load=states.loaded, save=save
        )

    moved = await in_time(run, timeout)
    if len(to_json(moved.to_json())) > limits.PAYLOAD_BYTES:
        raise Unmovable(
            "too many finished items of a map would have to catch up at once. List the new node "
            "under skip, or let the map finish on its own version"
        )
    return moved


def cannot_move(run_id: str, old: Manifest, program: Program, error: Unmovable) -> str:
    new = program.manifest.version
    to = f"to {new}" if new != old.version else "to another graph under the same number"
    return printable(
        f"Run {run_id} cannot move from version {old.version} {to}: {error}, then run "
        "`perdure check` again."
    )


async def migrate_run(chore: Chore, task: jobs.Migrate) -> Answer:
    if task.manifest.identity == chore.program.manifest.identity:
        return answers.Done()
    try:
        return await _move(chore, task.manifest, task.root, task.owed)
    except Unmovable as error:
        chore.states.discard()
        reason = cannot_move(chore.attempt.run_id, task.manifest, chore.program, error)
        # A run that is ahead in a nested strategy is not blocked: a newer worker may be up.
        kind = answers.HandedBack if isinstance(error, Backward) else answers.Stalled
        return kind(reason=reason)


async def _move(chore: Chore, old: Manifest, root: Frame | None, owed: Iterable[str]) -> Moved:
    if old.identity == chore.program.manifest.identity:
        return Moved(manifest=chore.program.manifest, root=root)
    timeout = chore.services.migration_timeout
    return await move(old, chore.program, root, owed=owed, states=chore.states, timeout=timeout)


async def plan(chore: Chore, task: jobs.Plan) -> Answer:
    """All that could refuse a rollback is checked here, before any undo."""
    try:
        rewound = await chore.attempt.rewind(task)
        if isinstance(rewound, answers.Overtaken):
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
        return answers.Refused(reason=printable(cause))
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
    return answers.Sealed(previous=await _archived(chore, link))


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
    return answers.Done()
