"""The commands `run` and `start`, which start a run."""

import shlex
import sys
from contextlib import ExitStack, redirect_stdout
from typing import TYPE_CHECKING, Annotated, Any

import typer

from perdure.cli import budgets, output, status_output
from perdure.cli.base import By, JsonFlag, Target, command, fail, who
from perdure.cli.command_ids import CommandId
from perdure.cli.connect import open_client
from perdure.cli.ctrl_c import stop_signal
from perdure.cli.inputs import JSON_METAVAR, read_json, read_object
from perdure.cli.labels import NewLabels, labels_in
from perdure.cli.targets import compiled, load_family, names_python_file

if TYPE_CHECKING:
    from perdure import Client, Run, Status
    from perdure_workflows.runs.holdups import Holdup

commands = typer.Typer()

Input = Annotated[
    str | None,
    typer.Option("--input", metavar=JSON_METAVAR, help="The first state. By default {}."),
]
NewId = Annotated[
    str | None, typer.Option("--id", metavar="ID", help="The same id and input twice is one run.")
]
Subject = Annotated[
    str | None,
    typer.Option(metavar="WHO", help="The person it is about, for memory and `erase --subject`."),
]
Pinned = Annotated[bool, typer.Option("--pinned", help="Finish on the version that it starts on.")]
Priority = Annotated[
    int | None,
    typer.Option(metavar="N", help="When workers are busy, 1 goes first and 5 last. By default 3."),
]
FairnessKey = Annotated[
    str | None,
    typer.Option(metavar="KEY", help="Such as a tenant. When workers are busy, keys take turns."),
]


@command(commands)
async def run(
    target: Target,
    input: Input = None,
    id: NewId = None,
    pinned: Pinned = False,
    subject: Subject = None,
    labels: NewLabels = None,
    tokens: budgets.Tokens = None,
    cost: budgets.Cost = None,
    requests: budgets.Requests = None,
    seconds: budgets.Seconds = None,
    by: By = None,
    json: JsonFlag = False,
) -> None:
    """Run a strategy here, and answer it at the terminal.

    Progress goes to standard error, and the final state to standard output. With no terminal, a
    run that waits for a person is left waiting. With --id and no --input, it takes up that run.
    It also serves and answers the run's children.
    """
    from perdure.cli.interactive import Attendant
    from perdure.worker import Worker
    from perdure_worker.telemetry.environment import telemetry_from_environment
    from perdure_workflows.runs.holdups import Holdups
    from perdure_workflows.runs.inputs import validated

    value = {} if input is None else read_object(input, "--input")
    budget, given = budgets.budget_of(tokens, cost, requests, seconds), labels_in(labels)
    # Keep what the user's code prints out of standard output.
    with redirect_stdout(sys.stderr), ExitStack() as stack:
        strategy, *children = load_family(target)
        stack.enter_context(telemetry_from_environment("perdure-run"))
        [program], _ = compiled([strategy]), compiled(children)
        if input is not None or id is None:  # Reject bad input before starting a server.
            validated(program, value)
        client = await open_client()
        handle = await _existing(client, id, strategy.name) if id and input is None else None
        if handle is None:
            started = await client.start(
                strategy, value, id=id, pinned=pinned, budget=budget, subject=subject, labels=given
            )
            handle = client.run(started.id)
        output.note(f"Run {handle.id}")
        served = {each.name for each in (strategy, *children)}
        attendant = Attendant(client, handle.id, served, who(by))
        async with Worker(client, [strategy, *children]):
            stopping = stop_signal()
            await attendant.attend(until=stopping)
    status, state = await handle.status(), await handle.state()
    last = attendant.last
    if last and last.children and (status.status, status.step) == ("working", last.step):
        status = last  # Its next look at a child has come due since the worker stopped.
    if json:
        output.print_json({**status.model_dump(), "state": state})
    elif status.status == "completed":
        output.print_json(state)
    _conclude(status, await Holdups(client._connection, served).of(status), target)
    if stopping.is_set():
        raise typer.Exit(130)


async def _existing(client: "Client", run_id: str, strategy: str) -> "Run[dict[str, Any]] | None":
    from perdure_workflows.temporal.requests import RunNotFound

    try:
        status = await client.run(run_id).status()
    except RunNotFound:
        return None
    if status.strategy != strategy:
        fail(f"Run {run_id} is of strategy '{status.strategy}', not of '{strategy}'.")
    return client.run(run_id)


def _conclude(status: "Status", holdups: "list[Holdup]", target: str) -> None:
    again = f"`perdure run {shlex.quote(target)} --id {shlex.quote(status.id)}`"
    first = f"`{advice}`, then " if (advice := status_output.advice_for(status, holdups)) else ""
    if status.closed and holdups:
        left = status_output.some([*dict.fromkeys(e.status.id for e in holdups if e.own)])
        output.note(f"Its children are not all done: {left}. Go on with {first}{again}.")
    if status.status == "completed":
        return
    if status.closed:
        fail(f"Run {status.id} closed as {status.status}. {status.reason or ''}".rstrip())
    if status.status == "blocked":
        fail(f"Run {status.id} is blocked: {status.reason}\nAfter that, {again} takes it up.")
    where = f" at {status_output.some(status.at)}" if status.at else ""
    why = f" {status.reason}" if status.status == "waiting" and status.reason else ""
    output.note(f"Run {status.id} is saved{where}.{why} Go on with {first}{again}.")


@command(commands)
async def start(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The strategy's name.")],
    input: Input = None,
    id: NewId = None,
    pinned: Pinned = False,
    subject: Subject = None,
    labels: NewLabels = None,
    tokens: budgets.Tokens = None,
    cost: budgets.Cost = None,
    requests: budgets.Requests = None,
    seconds: budgets.Seconds = None,
    priority: Priority = None,
    fairness_key: FairnessKey = None,
    send: Annotated[
        str | None,
        typer.Option(metavar=JSON_METAVAR, help="A message for the run, be it new or not."),
    ] = None,
    by: By = None,
    command_id: CommandId = None,
    json: JsonFlag = False,
) -> None:
    """Start a run for a worker to take, and print its id.

    With --send, a run of that id that is already open gets the message, and --input is not used.
    """
    from perdure_workflows.runs.unattended import no_worker
    from perdure_workflows.temporal.visibility import workers

    if names_python_file(name):
        fail(f"`start` takes a strategy's name, not a file. For a file, use `perdure run {name}`.")
    if send is None and (by, command_id) != (None, None):
        raise typer.BadParameter("--by and --command-id go with --send.")
    if input == send == "-":
        raise typer.BadParameter("only one of --input and --send can read standard input.")
    value = {} if input is None else read_object(input, "--input")
    message = None if send is None else read_json(send, "--send")
    if send is not None and message is None:
        fail("--send is null, which is no message. Leave it out, or give a JSON object.")
    budget, given = budgets.budget_of(tokens, cost, requests, seconds), labels_in(labels)
    client = await open_client()
    handle = await client.start(
        name,
        value,
        id=id,
        pinned=pinned,
        budget=budget,
        subject=subject,
        labels=given,
        priority=priority,
        fairness_key=fairness_key,
        send=message,
        by=None if send is None else who(by),
        command_id=command_id,
    )
    if json:
        output.print_json(await handle.status())
    else:
        output.say(handle.id)
    if not await workers(client.temporal, name):
        output.note(f"{no_worker(name)} The run waits until then.")
