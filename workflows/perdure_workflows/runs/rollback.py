"""Previews and sends a rollback. For a closed run, that reopens it in a new execution."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import ValidationError
from temporalio.client import Client

from perdure_protocol.commands import Command
from perdure_protocol.errors import InvalidValue
from perdure_protocol.jobs import RollbackOrder
from perdure_protocol.results import Link
from perdure_protocol.run import Rollback, Verdict
from perdure_protocol.schema_checks import check_changes
from perdure_workflows.history.rollback_plan import RollbackSteps, find_step, plan_rollback
from perdure_workflows.machine.turn import PENDING, refused
from perdure_workflows.runs import previews, reopening, sending
from perdure_workflows.runs.commanding import first_verdict
from perdure_workflows.runs.connection import Connection
from perdure_workflows.runs.inputs import Changes
from perdure_workflows.runs.outgoing import classes_in, outgoing
from perdure_workflows.runs.reading import Reader, RunView
from perdure_workflows.runs.views import RollbackPlan
from perdure_workflows.temporal.visibility import workers


@dataclass(frozen=True)
class Point:
    """A caller's arguments for a rollback or fork: the step to go back to, and what to change."""

    to: int | str
    set: Changes | None
    keep: Sequence[str]
    repeat: Sequence[str]

    async def order(self, view: RunView) -> RollbackOrder:
        return RollbackOrder(
            to=await find_step(view.timeline, self.to),
            set=outgoing(self.set) or {},
            built=classes_in(self.set) if view.run.format > 1 else [],
            keep=[self.keep] if isinstance(self.keep, str) else list(self.keep),
            repeat=[self.repeat] if isinstance(self.repeat, str) else list(self.repeat),
        )


async def preview(view: RunView, point: Point) -> RollbackPlan:
    order = await point.order(view)
    plan = await plan_rollback(view.timeline, order)
    await _check_set(view, plan, order)
    return await previews.describe(view, order, plan)


async def roll_back(
    connection: Connection,
    run_id: str,
    point: Point,
    *,
    preview: str | None,
    by: str | None,
    id: str | None,
) -> Verdict:
    temporal, view = connection.temporal, await (reader := connection.reader(run_id)).view()
    if verdict := await first_verdict(connection, reader, view, id):
        return verdict
    try:
        Command(id=id or None)  # The machine checks a signal's id, but not that of a reopening.
    except ValidationError:
        return refused("A command's id has 1 to 256 characters.")
    try:
        order = await _checked(temporal, view, point, preview)
    except InvalidValue as error:
        return refused(str(error))
    # Of two that race, the machine refuses the second by `intents`, and Temporal reopens only once.
    body = sending.body_of(id, by=by, intents=view.run.intents, **order.to_json())
    if view.journal.history.closed:
        rollback = Rollback(command=body["id"], order=order, by=by, reopens=True)
        return await reopen(temporal, reader, view, rollback)
    verdict = await sending.deliver(temporal, reader, view, "rollback", body)
    if id and verdict.outcome == "refused":  # The run may have closed after a twin of this command.
        return await first_verdict(connection, reader, await reader.view(), id) or verdict
    return verdict


async def _checked(
    temporal: Client, view: RunView, point: Point, preview: str | None
) -> RollbackOrder:
    """The order to send. Raises InvalidValue if its preview is stale, or a worker would refuse."""
    seen = None if preview is None else previews.Seen.read(preview)
    if seen:
        await seen.require_unmoved(view)
    order = await point.order(view)
    plan = await plan_rollback(view.timeline, order)
    if seen:
        await seen.require_same(view, order, plan)
    plan.require_decided("there is no undo for that", landing=True)
    # A worker validates --set against its own version. With no worker, use the run's version.
    if order.set and _unmoved(view, plan) and not await workers(temporal, plan.manifest.name):
        await _check_set(view, plan, order)
    return order


def _unmoved(view: RunView, plan: RollbackSteps) -> bool:
    return plan.manifest.fingerprint == view.run.graph.fingerprint


async def _check_set(view: RunView, plan: RollbackSteps, order: RollbackOrder) -> None:
    """Validates --set. Only a worker can migrate an older state, so the current one stands in."""
    root = plan.root if _unmoved(view, plan) else view.run.root
    if order.set and root and root.state:
        schema = view.run.graph.graphs[""].state
        check_changes(await view.timeline.value(root.state), order.set, schema, "--set")


async def reopen(temporal: Client, reader: Reader, view: RunView, rollback: Rollback) -> Verdict:
    """Rolls a closed run back, in a new execution under the same id."""
    journal = view.journal
    if not view.run.closed:
        return refused(
            f"Run {journal.run_id} was closed from outside, so it cannot be reopened. "
            f"Go on from one of its steps with `perdure fork {journal.run_id}`."
        )
    await start_reopened(temporal, view, rollback)
    view = await reader.view()
    if rollback.command not in view.run.verdicts:
        return refused(f"Another rollback of run {journal.run_id} came first. Look at its log.")
    return await sending.verdict_of(temporal, reader, view, rollback.command)


async def start_reopened(temporal: Client, view: RunView, rollback: Rollback) -> None:
    run = view.run.copy_for("execution", closed=False, rollback=rollback)
    run.previous = Link(execution=view.journal.execution)
    run.verdicts = run.verdicts | {rollback.command: PENDING}
    await reopening.start(temporal, view, run)
