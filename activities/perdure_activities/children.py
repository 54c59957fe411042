"""Starts a child run, takes its outcome, and undoes it."""

from collections.abc import Awaitable, Callable, Mapping
from functools import lru_cache
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json, to_jsonable_python

from perdure_activities.error_text import Foreign, printable
from perdure_activities.migrating import in_time
from perdure_activities.peers import ChildView, PeerTrouble
from perdure_activities.work import Work
from perdure_protocol import jobs, limits
from perdure_protocol.errors import InvalidValue, PermanentError, RetryAfter
from perdure_protocol.events import Opening
from perdure_protocol.outbox import ChildOutcome
from perdure_protocol.position import Child, NodeError
from perdure_protocol.records import Json, deeper_than
from perdure_protocol.results import Done, Faulted, NotYet, PartlyUndone, Refused, Result, Spawned
from perdure_protocol.run import Parent
from perdure_protocol.statuses import OPEN
from perdure_protocol.usage import beyond
from perdure_store.stored_values import NeedsStore
from perdure_strategies.graph import nodes
from perdure_strategies.graph.builder import Graph
from perdure_strategies.graph.compiler import compile_strategy
from perdure_strategies.graph.program import Program
from perdure_strategies.migration.chain import Backward, Chain, Unmovable

_OUTAGE_SECONDS = 5.0
_DEPLOY_SECONDS = 30.0
_NAMED = 10
_compiled = lru_cache(maxsize=256)(compile_strategy)


class _Stopped(Foreign, PermanentError):
    """The child closed with no final state."""


def known_start(node: nodes.Child, task: jobs.RunEffect) -> Spawned | Refused | None:
    """Goes on to wait, if a late result, a person or a rollback says that the child is there."""
    if node.waits and task.resolved and task.late is None:
        return Refused(reason="Leave out --set: the run goes on to wait for this child's outcome.")
    if node.waits and (task.late is not None or task.resolved is not None):
        return Spawned(fate="done" if task.late else "resolved")
    if node.waits and task.kept is not None and task.kept.awaiting:
        return Spawned(fate="reused")
    return None


async def start(
    work: Work[Any],
    node: nodes.Child,
    task: jobs.RunEffect,
    state: Any,
    begin: Callable[[], Awaitable[None]],
) -> Result:
    assert task.child is not None
    if task.depth >= limits.CHILD_DEPTH:
        raise InvalidValue(f"children nest at most {limits.CHILD_DEPTH} deep")
    parent = Parent(
        id=work.attempt.run_id, key=work.place.key, depth=task.depth + 1, waits=node.waits
    )
    opening = Opening(format=work.job.format, subject=work.job.subject, parent=parent)
    opening.labels = task.labels
    program, value = program_of(node), first_state(node, state)
    if deeper_than(value, limits.JSON_DEPTH):
        raise InvalidValue(f"its input is nested over {limits.JSON_DEPTH} deep")
    if len(to_json(value)) > limits.PAYLOAD_BYTES - limits.KB and work.services.blobs is None:
        raise NeedsStore(f"The input of the child of run {parent.id} is large")
    strategy = program or node.strategy_name
    await begin()
    try:
        await work.attempt.peers.start_child(strategy, task.child, value, opening)
    except PeerTrouble as error:
        raise RetryAfter(_OUTAGE_SECONDS, str(error)) from error
    return Spawned(fate="done") if node.waits else work.finished(work.state(), fate="done")


def program_of(node: nodes.Child) -> Program | None:
    return _compiled(node.strategy) if isinstance(node.strategy, Graph) else None


def first_state(node: nodes.Child, state: Any) -> Json:
    program, given = program_of(node), node.input(state)
    if not isinstance(given, BaseModel | Mapping):
        raise InvalidValue(
            f"its input= returned a {type(given).__name__}. Return the child's state"
        )
    if program is None:
        return to_jsonable_python(dict(given) if isinstance(given, Mapping) else given)
    model = program.models[""]
    try:
        if isinstance(given, model.cls) or model.takes_objects:
            return model.enter(given)
        return model.accept(to_jsonable_python(given))
    except InvalidValue as error:
        raise InvalidValue(f"its input is not a valid {model.cls.__name__}: {error}") from None


async def look(work: Work[nodes.Child], task: jobs.LookAtChild) -> Result:
    child, node = task.child, work.node
    back = f"perdure rollback {work.attempt.run_id} --to {work.ctx.node}"
    if (found := await work.attempt.peers.child(child.id) or _as_told(task.outcome, node)) is None:
        message = (
            f"run {child.id} was erased, or is past Temporal's retention, so its outcome is not "
            f"known. To start another, run `{back} --repeat {work.place.node}`"
        )
        return Faulted(error=NodeError(node="", type="ChildNotFound", message=message))
    work.ctx.spend(beyond(found.usage, child.counted))
    if found.status in OPEN:
        return NotYet(closing=found.closing)
    if found.status != "completed":
        said = f": {found.reason.rstrip('.')}" if found.reason else ""
        message = f"run {child.id} ended as {found.status}{said}. `{back}` would start another"
        kind = f"Child{found.status.title()}"
        raise _Stopped(NodeError(node="", type=kind, message=printable(message)))
    state = work.state()
    if node.output is not None:
        try:
            final = await final_state(work, found)
        except Unmovable as error:
            return _of_another_version(child, found, error)
        node.output(state, final)
    return work.finished(state)


def _as_told(outcome: ChildOutcome | None, node: nodes.Child) -> ChildView | None:
    """What a child that is gone had said, if that is all that its parent needs."""
    if outcome is None or (outcome.status == "completed" and node.output and not outcome.final):
        return None
    final = outcome.final and outcome.final.value
    status, reason = outcome.status, outcome.reason
    return ChildView(status, reason, outcome.usage, False, outcome.versions, final=final)


def _of_another_version(child: Child, found: ChildView, error: Unmovable) -> Faulted:
    """The child did complete, so this takes no error edge. A deploy mends it."""
    message = f"this worker cannot read the final state of run {child.id}: {error}"
    if newer := isinstance(error, Backward):
        version = found.versions[""]
        message = f"run {child.id} ended on version {version}, which the parent's workers lack"
    fault = NodeError(node="", type="OtherVersion", message=printable(message))
    return Faulted(error=fault, retry_seconds=_DEPLOY_SECONDS if newer else None, counted=False)


async def final_state(work: Work[nodes.Child], found: ChildView) -> Any:
    """The child may have ended on an older version than the one that `output` was written for."""
    program, then, value = program_of(work.node), found.manifest, found.final
    if program is None:
        return value
    if then is None or not program.matches(then) or program.retypes(then):
        chain, schema = Chain(found.versions, program), then and then.graphs[""].state
        convert = lambda: chain.convert("", found.final, {}, schema=schema).new  # noqa: E731
        value = await in_time(convert, work.services.migration_timeout)
    return program.models[""].load(value)


async def undo(work: Work[Any], child: Child) -> Result:
    try:
        standing = await work.attempt.peers.undo_child(child.id, work.place.key)
    except PeerTrouble as error:
        raise RetryAfter(_OUTAGE_SECONDS, str(error)) from error
    if isinstance(standing, NotYet):
        return standing
    if standing:
        more = [f"and {len(standing) - _NAMED} more"] if len(standing) > _NAMED else []
        named = "; ".join([*standing[:_NAMED], *more])
        return PartlyUndone(reason=printable(f"In run {child.id}: {named}."))
    return Done()
