"""Goes on from a point in a run's past: rolling back, reopening, forking and importing."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from temporalio.client import Client

from perdure.client import listing, sending, subjects
from perdure.client.checkpoints import Checkpoint
from perdure.client.connection import Connection
from perdure.client.errors import RunExists
from perdure.client.inputs import Changes, as_json
from perdure.client.reading import Look, Reader
from perdure.client.schemas import check_changes
from perdure.client.views import Effect, RollbackPlan
from perdure_activities.parcels import pack
from perdure_activities.states import StateCache, States
from perdure_strategies.answers import Link
from perdure_strategies.errors import InvalidValue
from perdure_strategies.jobs import RollbackOrder
from perdure_strategies.ledger import LedgerEntry
from perdure_strategies.position import sites
from perdure_strategies.records import Json, digest
from perdure_strategies.values import Change, Handle, refs_in
from perdure_worker.journal import RunNotFound, describe, now_ms
from perdure_worker.search_attributes import has_search_attributes
from perdure_worker.visibility import workers
from perdure_workflows import wire
from perdure_workflows.machine.events import Opening
from perdure_workflows.machine.run import Entry, Rollback, Run, Segment, Verdict
from perdure_workflows.machine.turn import PENDING, refused
from perdure_workflows.rewind import Rewind, find_step, rewind


@dataclass(frozen=True)
class Point:
    """Where to go on from, and how, as a caller says it."""

    to: int | str
    set: Changes | None
    keep: Sequence[str]
    repeat: Sequence[str]

    async def order(self, look: Look) -> RollbackOrder:
        return RollbackOrder(
            to=await find_step(look.chronicle, self.to),
            set=as_json(self.set) or {},
            keep=[self.keep] if isinstance(self.keep, str) else list(self.keep),
            repeat=[self.repeat] if isinstance(self.repeat, str) else list(self.repeat),
        )


async def preview(look: Look, point: Point) -> RollbackPlan:
    order = await point.order(look)
    plan = await rewind(look.chronicle, order)
    await _check_set(look, plan, order)
    groups = {
        "undo": plan.undo,
        "keep": plan.keep[::-1],
        "repeat": plan.leave,
        "undecided": plan.undecided,
    }
    return RollbackPlan(to=order.to, **{k: [Effect.of(e) for e in v] for k, v in groups.items()})


async def roll_back(connection: Connection, run_id: str, point: Point, by: str | None) -> Verdict:
    temporal, look = connection.temporal, await (reader := connection.reader(run_id)).look()
    try:
        order = await point.order(look)
        plan = await rewind(look.chronicle, order)
        plan.require_decided("there is no undo for that", landing=True)
        # A worker checks --set by its own version. With none, the run's is the only one known.
        if order.set and _unmoved(look, plan) and not await workers(temporal, plan.manifest.name):
            await _check_set(look, plan, order)
    except InvalidValue as error:
        return refused(str(error))
    body = sending.body_of(by=by, intents=look.run.intents, **order.to_json())
    if not look.journal.history.closed:
        return await sending.deliver(temporal, reader, look, "rollback", body)
    rollback = Rollback(command=body["id"], order=order, by=by, reopens=True)
    return await reopen(temporal, reader, look, rollback)


def _unmoved(look: Look, plan: Rewind) -> bool:
    return plan.manifest.fingerprint == look.run.graph.fingerprint


async def _check_set(look: Look, plan: Rewind, order: RollbackOrder) -> None:
    """Only a worker can migrate a state of an older version, so today's stands in for that."""
    root = plan.root if _unmoved(look, plan) else look.run.root
    if order.set and root and root.state:
        schema = look.run.graph.graphs[""].state
        check_changes(await look.chronicle.value(root.state), order.set, schema, "--set")


async def reopen(temporal: Client, reader: Reader, look: Look, rollback: Rollback) -> Verdict:
    """Rolls a closed run back, in a new execution under the same id."""
    journal = look.journal
    if not look.run.closed:
        return refused(
            f"Run {journal.run_id} was closed from outside, so it cannot be reopened. "
            f"Go on from one of its steps with `perdure fork {journal.run_id}`."
        )
    await start_reopened(temporal, look, rollback)
    look = await reader.look()
    if rollback.command not in look.run.verdicts:
        return refused(f"Another rollback of run {journal.run_id} came first. Look at its log.")
    return await sending.verdict_of(temporal, reader, look, rollback.command)


async def start_reopened(temporal: Client, look: Look, rollback: Rollback) -> None:
    journal, run = look.journal, look.run.model_copy(deep=True)
    run.closed, run.rollback, run.segment = False, rollback, Segment()
    run.previous, run.verdicts[rollback.command] = Link(execution=journal.execution), PENDING
    opening = Opening(format=run.format, run=run)
    strategy, after = journal.history.strategy, journal.execution
    closed = (await describe(temporal, journal.run_id, after)).workflow_execution_info
    memo = {wire.STARTED: await listing.started_ms(temporal, closed)}
    await sending.start(temporal, strategy, journal.run_id, None, opening, after=after, memo=memo)


async def fork(connection: Connection, look: Look, point: Point, run_id: str) -> None:
    chronicle, parent, order = look.chronicle, look.run, await point.order(look)
    plan = await rewind(chronicle, order, undoing=False)
    plan.require_decided("a fork undoes nothing")
    assert plan.root is not None and plan.root.state is not None
    kept = [
        effect.model_copy(update={"status": "kept", "inherited": True, "step": order.to})
        for effect in plan.keep
    ]
    # The fork stands in the graph that the run had then, so its effects go by their names then.
    for entry in reversed(await chronicle.log()):
        if entry.renames and entry.step > order.to:
            back = {new: old for old, new in entry.renames.items() if new}
            kept = [effect.renamed(dict(back)) for effect in kept]
    connection.require_format(parent.format, f"A fork of run {look.journal.run_id}")
    run = Run(
        format=parent.format,
        uid=sending.new_id(),
        origin=digest(parent.uid, order.to_json()),
        manifest=plan.manifest,
        pinned=parent.pinned,
        subject=parent.subject,
        root=plan.root,
        step=order.to,
        usage=(await chronicle.at(order.to)).usage,
        budget=parent.budget,
        kept=kept,
        segment_events=parent.segment_events,
    )
    states = States(run_id, chronicle.value, StateCache(), None)
    if order.set:
        schema = plan.manifest.graphs[""].state
        changed = check_changes(await states.load(plan.root.state), order.set, schema, "--set")
        plan.root.state = states.save(changed, None)
    values = {ref: await states.load(Handle(ref=ref)) for ref in set(refs_in(run))}
    summary = f"forked from step {order.to} of another run"
    await _start_paused(connection, run_id, run, values, kept, summary, look.journal.run_id)


async def import_checkpoint(connection: Connection, checkpoint: Checkpoint, run_id: str) -> None:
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
        memo = (await describe(temporal, name)).workflow_execution_info.memo
        [holder] = await temporal.data_converter.decode([memo.fields["holder"]])
        if holder != run_id:  # Or else an earlier import stopped halfway, and this finishes it.
            raise InvalidValue(
                f"This checkpoint was already imported here, as run {holder}. For a second copy, "
                f"use `perdure fork {holder}`."
            )
    # A request's id is made of the run's id, its uid and this count. The source may share the first
    # two, and may have asked on since its export, so the count starts where no run gets by asking.
    run.requests = connection.clock()
    values, ledger = checkpoint.all_values(), checkpoint.ledger
    summary = "imported from a checkpoint"
    await _start_paused(connection, run_id, run, values, ledger, summary, checkpoint.id)


def claim_name(run: Run) -> str:
    """Names the workflow that says who imported the run as it stands here."""
    return f"perdure.import.{digest(run.uid, run.epoch, run.step)}"


async def _start_paused(
    connection: Connection,
    run_id: str,
    run: Run,
    values: dict[str, Json],
    ledger: Iterable[LedgerEntry],
    summary: str,
    source: str,
) -> None:
    """Its source may still be running, so a person says when it goes on."""
    temporal, vault = connection.temporal, connection.vault
    await subjects.note(vault, run.subject, run_id)
    run.paused, run.searchable = True, await has_search_attributes(temporal)
    for site in sites(run.root, held=True):
        site.visit.since = run.step
    changes = [dict(Change(ref=ref, patch=[["set", [], value]])) for ref, value in values.items()]
    first = Entry(kind="start", at_ms=now_ms(), step=run.step, summary=summary, detail=source)
    opening = Opening(
        format=run.format,
        run=run,
        changes=await pack(changes, run_id, vault),
        ledger=list(ledger),
        log=[first],
    )
    if not await sending.start(temporal, run.graph.name, run_id, None, opening):
        raise _taken(run_id)


def _taken(run_id: str) -> InvalidValue:
    return RunExists(f"There already is a run {run_id}. Choose another id.")
