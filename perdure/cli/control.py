"""The commands `approve`, `reject`, `send`, `pause`, `resume`, `cancel`, `resolve` and `budget`."""

import shlex
from typing import Annotated

import typer

from perdure.cli import budgets, bulk, output
from perdure.cli.base import By, JsonFlag, OfCause, OfStrategy, RunId, command, who
from perdure.cli.command_ids import CommandId, sent_before, taken_before
from perdure.cli.connect import open_client
from perdure.cli.inputs import JSON_METAVAR, read_json, read_object
from perdure.cli.labels import WithLabels
from perdure.cli.status_output import report

commands = typer.Typer()

Request = Annotated[
    str | None,
    typer.Option(metavar="R", help="Needed where several are open, or one was superseded."),
]
Comment = Annotated[str | None, typer.Option(metavar="TEXT", help="For the log and the nodes.")]

# By kind: what --retry does, and what --done does.
_RESOLVED = {
    "effect": ("tries the effect once more", "takes the effect as done"),
    "kept": ("does the effect, and does not reuse the kept outcome", "reuses the kept outcome"),
    "undo": ("tries the undo once more", "takes the undo as done, so the effect is undone"),
}


@command(commands)
async def approve(
    id: RunId,
    request: Request = None,
    by: By = None,
    edit: Annotated[
        str | None, typer.Option(metavar=JSON_METAVAR, help="New values for editable fields.")
    ] = None,
    answer: Annotated[
        str | None, typer.Option(metavar=JSON_METAVAR, help="For a request that asks for a value.")
    ] = None,
    comment: Comment = None,
    command_id: CommandId = None,
    json: JsonFlag = False,
) -> None:
    """Say yes to a run's request."""
    changes = None if edit is None else read_object(edit, "--edit")
    value = None if answer is None else read_json(answer, "--answer")
    run = (await open_client()).run(id)
    verdict = await run.approve(
        request, by=who(by), command_id=command_id, edit=changes, answer=value, comment=comment
    )
    report(id, verdict, f"Your approval of run {id} is recorded.", json=json)


@command(commands)
async def reject(
    id: RunId,
    request: Request = None,
    by: By = None,
    comment: Comment = None,
    command_id: CommandId = None,
    json: JsonFlag = False,
) -> None:
    """Say no to a run's request."""
    run = (await open_client()).run(id)
    verdict = await run.reject(request, by=who(by), command_id=command_id, comment=comment)
    report(id, verdict, f"Your rejection of run {id} is recorded.", json=json)


@command(commands)
async def send(
    id: RunId,
    message: Annotated[str, typer.Argument(metavar=JSON_METAVAR, help="The message.")],
    interrupt: Annotated[
        bool, typer.Option("--interrupt", help="Stop the run's agents, so that it is read first.")
    ] = False,
    by: By = None,
    command_id: CommandId = None,
    json: JsonFlag = False,
) -> None:
    """Queue a message, until one of a run's receive nodes takes it."""
    value = read_json(message, "The message")
    run = (await open_client()).run(id)
    verdict = await run.send(value, interrupt=interrupt, by=who(by), command_id=command_id)
    report(id, verdict, f"Sent to run {id}.", json=json)


@command(commands)
async def pause(
    id: bulk.OneId = None,
    by: By = None,
    command_id: CommandId = None,
    all: bulk.All = False,
    cause: OfCause = None,
    strategy: OfStrategy = None,
    labels: WithLabels = None,
    dry_run: bulk.DryRun = False,
    yes: bulk.Yes = False,
    per_second: bulk.PerSecond = None,
    limit: bulk.Limit = None,
    json: JsonFlag = False,
) -> None:
    """Let a run's steps in flight finish, and start no new one."""
    many = bulk.Many(all, cause, strategy, labels, dry_run, yes, per_second, limit)
    if (id := many.one(id, command_id)) is None:
        await many.send("pause", by=who(by), json=json)
        return
    run = (await open_client()).run(id)
    verdict = await run.pause(by=who(by), command_id=command_id)
    report(id, verdict, f"Paused run {id}.", json=json)


@command(commands)
async def resume(
    id: bulk.OneId = None,
    by: By = None,
    command_id: CommandId = None,
    all: bulk.All = False,
    cause: OfCause = None,
    strategy: OfStrategy = None,
    labels: WithLabels = None,
    dry_run: bulk.DryRun = False,
    yes: bulk.Yes = False,
    per_second: bulk.PerSecond = None,
    limit: bulk.Limit = None,
    json: JsonFlag = False,
) -> None:
    """Go on from a pause, or give a blocked run fresh tries."""
    many = bulk.Many(all, cause, strategy, labels, dry_run, yes, per_second, limit)
    if (id := many.one(id, command_id)) is None:
        await many.send("resume", by=who(by), json=json)
        return
    run = (await open_client()).run(id)
    verdict = await run.resume(by=who(by), command_id=command_id)
    report(id, verdict, f"Resumed run {id}.", json=json)


@command(commands)
async def cancel(
    id: bulk.OneId = None,
    undo: Annotated[
        bool, typer.Option("--undo", help="First take back each effect that has an undo.")
    ] = False,
    reason: Annotated[str | None, typer.Option(metavar="TEXT", help="For the log.")] = None,
    by: By = None,
    command_id: CommandId = None,
    all: bulk.All = False,
    cause: OfCause = None,
    strategy: OfStrategy = None,
    labels: WithLabels = None,
    dry_run: bulk.DryRun = False,
    yes: bulk.Yes = False,
    per_second: bulk.PerSecond = None,
    limit: bulk.Limit = None,
    json: JsonFlag = False,
) -> None:
    """Close a run as canceled."""
    from perdure_workflows.temporal.visibility import workers

    many = bulk.Many(all, cause, strategy, labels, dry_run, yes, per_second, limit)
    if (id := many.one(id, command_id)) is None:
        await many.send("cancel", by=who(by), json=json, undo=undo, reason=reason)
        return
    run = (client := await open_client()).run(id)
    verdict = await run.cancel(undo=undo, reason=reason, by=who(by), command_id=command_id)
    closes = "once its effects are undone" if undo else "once no step is in flight"
    report(id, verdict, f"Run {id} will close as canceled {closes}.", json=json)
    status = await run.status()
    if not status.closed and not await workers(client.temporal, status.strategy):
        output.note(
            f"That takes a worker, and none serves '{status.strategy}'. If none ever will, "
            f"`perdure erase {shlex.quote(id)} --yes` removes the run."
        )


@command(commands)
async def resolve(
    id: RunId,
    done: Annotated[bool, typer.Option("--done", help="It happened: go on after it.")] = False,
    retry: Annotated[bool, typer.Option("--retry", help="It did not: try once more.")] = False,
    changes: Annotated[
        str | None,
        typer.Option("--set", metavar=JSON_METAVAR, help="With --done: what it would have set."),
    ] = None,
    effect: Annotated[
        str | None, typer.Option(metavar="PATH|KEY", help="Needed where several are in doubt.")
    ] = None,
    attempt: Annotated[
        str | None,
        typer.Option(metavar="TOKEN", help="From `status`. Refused if that attempt is over."),
    ] = None,
    by: By = None,
    command_id: CommandId = None,
    json: JsonFlag = False,
) -> None:
    """Say whether an effect or an undo that is in doubt happened."""
    if done == retry:
        raise typer.BadParameter("give either --done or --retry.")
    if retry and changes is not None:
        raise typer.BadParameter("--set goes with --done.")
    values = None if changes is None else read_object(changes, "--set")
    run = (await open_client()).run(id)
    again = await sent_before(run, command_id)
    meant = [each for each in (await run.status()).unresolved if each._is(effect, attempt)]
    verdict = await run.resolve(
        done=done, set=values, effect=effect, attempt=attempt, by=who(by), command_id=command_id
    )
    does = _RESOLVED[meant[0].kind][done] if len(meant) == 1 else "takes your word"
    report(id, verdict, taken_before(id) if again else f"Run {id} {does}.", json=json)


@command(commands)
async def budget(
    id: RunId,
    tokens: budgets.Tokens = None,
    cost: budgets.Cost = None,
    requests: budgets.Requests = None,
    seconds: budgets.Seconds = None,
    by: By = None,
    command_id: CommandId = None,
    json: JsonFlag = False,
) -> None:
    """Set new limits on what a run may spend in all."""
    limits = budgets.budget_of(tokens, cost, requests, seconds)
    if limits is None:
        raise typer.BadParameter("give --tokens, --cost, --requests or --seconds.")
    run = (await open_client()).run(id)
    verdict = await run.set_budget(limits, by=who(by), command_id=command_id)
    report(id, verdict, f"Set the budget of run {id}.", json=json)
