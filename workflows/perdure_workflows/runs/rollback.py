"""Goes on from a point in a run's past: rolling back, reopening, forking and importing."""

from collections.abc import Sequence
from dataclasses import dataclass

from temporalio.client import Client

from perdure_protocol import wire
from perdure_protocol.errors import InvalidValue
from perdure_protocol.events import Opening
from perdure_protocol.jobs import RollbackOrder
from perdure_protocol.results import Link
from perdure_protocol.run import Rollback, Segment, Verdict
from perdure_workflows.history.rollback_plan import Rewind, find_step, rewind
from perdure_workflows.machine.turn import PENDING, refused
from perdure_workflows.runs import listing, sending
from perdure_workflows.runs.connection import Connection
from perdure_workflows.runs.early_checks import check_changes
from perdure_workflows.runs.inputs import Changes, as_json
from perdure_workflows.runs.reading import Look, Reader
from perdure_workflows.runs.views import Effect, RollbackPlan
from perdure_workflows.temporal.requests import describe
from perdure_workflows.temporal.visibility import workers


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
