"""The commands `approve`, `reject`, `send`, `pause`, `resume`, `cancel`, `resolve` and `budget`."""

import shlex
from typing import Annotated

import typer

from perdure.cli import budgets, output
from perdure.cli.base import By, JsonFlag, RunId, command, who
from perdure.cli.connect import open_client
from perdure.cli.inputs import JSON_METAVAR, read_json, read_object
from perdure.cli.status_output import report

commands = typer.Typer()

Request = Annotated[
    str | None,
    typer.Option(metavar="R", help="Needed where several are open, or one was superseded."),
]
Comment = Annotated[str | None, typer.Option(metavar="TEXT", help="For the log and the nodes.")]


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
    json: JsonFlag = False,
) -> None:
    """Say yes to a run's request."""
    changes = None if edit is None else read_object(edit, "--edit")
    value = None if answer is None else read_json(answer, "--answer")
    run = (await open_client()).run(id)
    verdict = await run.approve(request, by=who(by), edit=changes, answer=value, comment=comment)
    report(id, verdict, f"Your approval of run {id} is recorded.", json=json)


@command(commands)
async def reject(
    id: RunId,
    request: Request = None,
    by: By = None,
    comment: Comment = None,
    json: JsonFlag = False,
) -> None:
    """Say no to a run's request."""
    verdict = await (await open_client()).run(id).reject(request, by=who(by), comment=comment)
    report(id, verdict, f"Your rejection of run {id} is recorded.", json=json)


@command(commands)
async def send(
    id: RunId,
    message: Annotated[str, typer.Argument(metavar=JSON_METAVAR, help="The message.")],
    by: By = None,
    json: JsonFlag = False,
) -> None:
    """Queue a message for a run's next receive node."""
    value = read_json(message, "The message")
    verdict = await (await open_client()).run(id).send(value, by=who(by))
    report(id, verdict, f"Sent to run {id}.", json=json)


@command(commands)
async def pause(id: RunId, by: By = None, json: JsonFlag = False) -> None:
    """Let a run's steps in flight finish, and start no new one."""
    verdict = await (await open_client()).run(id).pause(by=who(by))
    report(id, verdict, f"Paused run {id}.", json=json)


@command(commands)
async def resume(id: RunId, by: By = None, json: JsonFlag = False) -> None:
    """Go on from a pause, or give a blocked run fresh tries."""
    verdict = await (await open_client()).run(id).resume(by=who(by))
    report(id, verdict, f"Resumed run {id}.", json=json)


@command(commands)
async def cancel(
    id: RunId,
    undo: Annotated[
        bool, typer.Option("--undo", help="First take back each effect that has an undo.")
    ] = False,
    reason: Annotated[str | None, typer.Option(metavar="TEXT", help="For the log.")] = None,
    by: By = None,
    json: JsonFlag = False,
) -> None:
    """Close a run as canceled."""
    from perdure_workflows.temporal.visibility import workers

    run = (client := await open_client()).run(id)
    verdict = await run.cancel(undo=undo, reason=reason, by=who(by))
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
    by: By = None,
    json: JsonFlag = False,
) -> None:
    """Say whether an effect or an undo that is in doubt happened."""
    if done == retry:
        raise typer.BadParameter("give either --done or --retry.")
    if retry and changes is not None:
        raise typer.BadParameter("--set goes with --done.")
    values = None if changes is None else read_object(changes, "--set")
    run = (await open_client()).run(id)
    verdict = await run.resolve(done=done, set=values, effect=effect, by=who(by))
    outcome = "takes the effect as done" if done else "tries the effect once more"
    report(id, verdict, f"Run {id} {outcome}.", json=json)


@command(commands)
async def budget(
    id: RunId,
    tokens: budgets.Tokens = None,
    cost: budgets.Cost = None,
    requests: budgets.Requests = None,
    seconds: budgets.Seconds = None,
    by: By = None,
    json: JsonFlag = False,
) -> None:
    """Set new limits on what a run may spend in all."""
    limits = budgets.budget_of(tokens, cost, requests, seconds)
    if limits is None:
        raise typer.BadParameter("give --tokens, --cost, --requests or --seconds.")
    verdict = await (await open_client()).run(id).set_budget(limits, by=who(by))
    report(id, verdict, f"Set the budget of run {id}.", json=json)
