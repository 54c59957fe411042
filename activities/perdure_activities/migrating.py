"""Runs a migration under a timeout, both for a worker and for `perdure check`."""

import asyncio
from collections.abc import Callable, Iterable
from typing import TypeVar

from pydantic_core import to_json

from perdure_activities.error_text import printable
from perdure_activities.user_code import in_thread
from perdure_protocol import limits
from perdure_protocol.errors import Fail
from perdure_protocol.jobs import Bind
from perdure_protocol.manifest import Manifest
from perdure_protocol.position import Frame, all_visits
from perdure_protocol.records import Json
from perdure_protocol.results import Moved
from perdure_protocol.values import Handle, refs_in
from perdure_store.states import States
from perdure_strategies.graph.program import Program
from perdure_strategies.migration.chain import Chain, Unmovable
from perdure_strategies.migration.forecast import still_to_come
from perdure_strategies.migration.held import Held, Queued
from perdure_strategies.migration.move import migrate

T = TypeVar("T")

_WARNINGS = 20


class Hung(Unmovable):
    """A migration ran past its timeout."""


async def first_state(program: Program, task: Bind, given: Json, timeout: float) -> Json:
    """Migrates and validates a run's input. Raises Unmovable or InvalidValue."""
    model = program.models[""]
    if task.versions and task.versions != program.manifest.versions:
        chain = Chain(task.versions, program)
        return await in_time(lambda: chain.convert("", given, {}).new, timeout)
    if task.final:
        return model.amend(given, given)
    # A client that has the class has validated it, though perhaps with an older validator.
    return model.accept(given, validated=bool(task.versions))


async def in_time(migration: Callable[[], T], timeout: float) -> T:
    """Runs a migration in a thread, so that a converter that hangs blocks no other run."""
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
    kept: Iterable[str],
    inbox: Iterable[Queued],
    states: States,
    timeout: float,
) -> Moved:
    """Migrates a run's frames to `program`, if that is another graph, and checks that all else
    that it holds still fits. Raises Unmovable."""
    for ref in set(refs_in(root)):
        await states.load(Handle(ref=ref))

    def save(value: Json, base: Handle | None) -> Handle:
        return states.save(value, base, lean=bool(base and base.ref))

    def run() -> Moved:
        chain, moved = Chain(old.versions, program), Moved(manifest=program.manifest, root=root)
        if not program.matches(old):
            moved = migrate(old, chain, root, owed=owed, kept=kept, load=states.loaded, save=save)
        held = Held(old, chain, states.loaded)
        if root and program.matches(old):
            held.check_states(root)
        if root and moved.root:
            held.check(root, moved.root)
        ahead = {*old.nodes} if root is None else _ahead(old, root)
        for message, sent_as in inbox:
            held.check_message(message, sent_as, ahead)
        moved.warnings = [*map(printable, chain.warnings)][:_WARNINGS]
        return moved

    moved = await in_time(run, timeout)
    if len(to_json(moved.to_json())) > limits.PAYLOAD_BYTES:
        raise Unmovable(
            "too many finished items of a map would have to catch up at once. List the new node "
            "under skip, or let the map finish on its own version"
        )
    return moved


def _ahead(manifest: Manifest, root: Frame) -> set[str]:
    return still_to_come(manifest, root) | {loc.visit.node for loc in all_visits(root)}


def cannot_move(run_id: str, old: Manifest, program: Program, error: Unmovable) -> str:
    new = program.manifest.version
    to = f"to {new}" if new != old.version else "to another graph under the same number"
    if program.matches(old):
        to = "to other types under the same number"
    return printable(
        f"Run {run_id} cannot move from version {old.version} {to}: {error}, then run "
        "`perdure check` again."
    )
