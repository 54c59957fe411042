"""Starts a run as a copy of another: a fork, or an import of a checkpoint file."""

from collections.abc import Iterable

from temporalio.api.common.v1 import Priority

from perdure_protocol import stored_names
from perdure_protocol.checkpoint_file import claim_name, read
from perdure_protocol.errors import InvalidValue
from perdure_protocol.events import Opening
from perdure_protocol.jobs import Validate
from perdure_protocol.ledger import LedgerEntry
from perdure_protocol.position import all_visits
from perdure_protocol.records import Json, digest
from perdure_protocol.run import Entry, Run
from perdure_protocol.schema_checks import check_changes
from perdure_protocol.usage import Usage
from perdure_protocol.values import Change, Handle, refs_in
from perdure_store.keys import require_keys
from perdure_store.states import StateCache, States
from perdure_store.stored_values import pack
from perdure_workflows.history.rollback_plan import plan_rollback
from perdure_workflows.machine.doubts import hold_unapproved
from perdure_workflows.runs import erasing, sending, subjects
from perdure_workflows.runs.connection import Connection
from perdure_workflows.runs.errors import RunExists
from perdure_workflows.runs.export import hold_raised_undo
from perdure_workflows.runs.inputs import checked_id
from perdure_workflows.runs.outgoing import classes_in
from perdure_workflows.runs.reading import RunView
from perdure_workflows.runs.rollback import Point
from perdure_workflows.temporal.priority import priority_of
from perdure_workflows.temporal.requests import RunNotFound, describe, now_ms
from perdure_workflows.temporal.search_attributes import has_search_attributes
from perdure_workflows.temporal.visibility import memo_value


async def fork(connection: Connection, view: RunView, point: Point, run_id: str) -> None:
    timeline, parent, order = view.timeline, view.run, await point.order(view)
    plan = await plan_rollback(timeline, order, undoing=False)
    plan.require_decided("a fork undoes nothing")
    assert plan.root is not None and plan.root.state is not None
    then = await timeline.at(order.to)
    counted = {each.key: each.child.counted for each in then.all_progress() if each.child}
    inherited = {"status": "kept", "inherited": True, "step": order.to, "began_after": None}
    kept = [
        effect.model_copy(update=inherited | {"counted": counted.get(effect.key, Usage())})
        for effect in plan.keep
    ]
    # The fork uses the graph that the run had at that step, so reverse later renames of effects.
    for entry in reversed(await timeline.log()):
        if entry.renames and entry.step > order.to:
            back = {new: old for old, new in entry.renames.items() if new}
            kept = [effect.renamed(dict(back)) for effect in kept]
    connection.require_format(parent.format, f"A fork of run {view.journal.run_id}")
    run = parent.copy_for("fork", uid=sending.new_id(), origin=digest(parent.uid, order.to_json()))
    run.manifest, run.root, run.kept = plan.manifest, plan.root, kept
    run.step, run.usage = order.to, then.usage
    states = States(run_id, timeline.value, StateCache(), None)
    run.unvalidated = plan.unvalidated
    if order.set:
        schema = plan.manifest.graphs[""].state
        changed = check_changes(await states.load(plan.root.state), order.set, schema, "--set")
        before, plan.root.state = plan.root.state, states.save(changed, None)
        # A worker of format 1 validates the whole state at each step, and needs no such task.
        run.format = max(run.format, await connection.format_for(plan.manifest.name))
        if run.format > 1:
            first = plan.unvalidated or Validate(before=before, state=before)
            built = [*first.built, *classes_in(point.set)]
            run.unvalidated = Validate(before=first.before, state=plan.root.state, built=built)
    values = {ref: await states.load(Handle(ref=ref)) for ref in set(refs_in(run))}
    summary = f"forked from step {order.to} of another run"
    temporal, blobs, source = connection.temporal, connection.blobs, view.journal
    found = await erasing.described(temporal, source.run_id, source.execution)
    priority = priority_of(found.workflow_execution_info) if found else None
    note = await _start_paused(
        connection, run_id, run, values, kept, summary, source.run_id, priority
    )
    if run.subject is not None:
        await erasing.confirm_source(temporal, blobs, run_id, source.run_id, source.execution)
    if note is not None:
        await erasing.confirm_noted(temporal, blobs, note)


async def import_checkpoint(connection: Connection, document: Json, run_id: str) -> None:
    checkpoint = read(document, lambda data: require_keys(connection.keys).decrypt(data))
    checked_id(run_id)
    temporal, run = connection.temporal, checkpoint.run
    connection.require_format(run.format, "This checkpoint")
    try:
        await describe(temporal, run_id)
    except RunNotFound:
        pass
    else:
        raise _taken(run_id)
    name = claim_name(run)
    if not await sending.claim(temporal, name, run_id):
        claim = (await describe(temporal, name)).workflow_execution_info
        holder = await memo_value(temporal, claim, stored_names.CLAIM_HOLDER)
        if holder != run_id:  # If equal, an earlier import stopped halfway, and this finishes it.
            raise InvalidValue(
                f"This checkpoint was already imported here, as run {holder}. For a second copy, "
                f"use `perdure fork {holder}`."
            )
    # A request's id is a digest of the run's id, its uid and this count. The source may share the
    # first two and may have opened more requests since the export, so start far past its count.
    run.requests = connection.clock()
    hold_raised_undo(run, connection.clock())  # The first release exported it as it was.
    hold_unapproved(run)
    values, ledger = checkpoint.all_values(), checkpoint.ledger
    summary = "imported from a checkpoint"
    if note := await _start_paused(connection, run_id, run, values, ledger, summary, checkpoint.id):
        await erasing.confirm_noted(temporal, connection.blobs, note)


async def _start_paused(
    connection: Connection,
    run_id: str,
    run: Run,
    values: dict[str, Json],
    ledger: Iterable[LedgerEntry],
    summary: str,
    source: str,
    priority: Priority | None = None,
) -> subjects.Note | None:
    """Starts the copy paused: its source may still be running, so a person must resume it."""
    temporal, blobs = connection.temporal, connection.blobs
    note = await subjects.note(blobs, run.subject, run_id)
    run.paused, run.searchable = True, await has_search_attributes(temporal)
    run.others_usage = run.usage
    for loc in all_visits(run.root):
        loc.visit.since = run.step
    changes = [dict(Change(ref=ref, patch=[["set", [], value]])) for ref, value in values.items()]
    first = Entry(kind="start", at_ms=now_ms(), step=run.step, summary=summary, detail=source)
    opening = Opening(
        format=run.format,
        run=run,
        changes=await pack(changes, run_id, blobs),
        ledger=list(ledger),
        log=[first],
    )
    if not await sending.start(temporal, run.graph.name, run_id, None, opening, priority):
        raise _taken(run_id)
    return note


def _taken(run_id: str) -> InvalidValue:
    return RunExists(f"There already is a run {run_id}. Choose another id.")
