"""The commands `run` and `start`, which start a run."""

import shlex
import sys
from contextlib import ExitStack, redirect_stdout
from typing import TYPE_CHECKING, Annotated, Any

import typer

from perdure.cli import budgets, output, status_output
from perdure.cli.base import By, JsonFlag, Target, command, fail, who
from perdure.cli.connect import open_client
from perdure.cli.ctrl_c import stop_signal
from perdure.cli.inputs import JSON_METAVAR, read_object
from perdure.cli.targets import load_one, names_python_file

if TYPE_CHECKING:
    from perdure import Client, Run, Status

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
    """
    from perdure.cli.interactive import Attendant
    from perdure.worker import Worker
    from perdure_strategies.graph.compiler import compile_strategy
    from perdure_worker.telemetry.environment import telemetry_from_environment
    from perdure_workflows.runs.inputs import validated

    value = {} if input is None else read_object(input, "--input")
    budget = budgets.budget_of(tokens, cost, requests, seconds)
    # Keep what the user's code prints out of standard output.
    with redirect_stdout(sys.stderr), ExitStack() as stack:
        strategy = load_one(target)
        stack.enter_context(telemetry_from_environment("perdure-run"))
        program = compile_strategy(strategy)
        if input is not None or id is None:  # Reject bad input before starting a server.
            validated(program, value)
        client = await open_client()
        handle = await _existing(client, id, strategy.name) if id and input is None else None
        if handle is None:
            started = await client.start(
                strategy, value, id=id, pinned=pinned, budget=budget, subject=subject
            )
            handle = client.run(started.id)
        output.note(f"Run {handle.id}")
        async with Worker(client, [strategy]):
            stopping = stop_signal()
            await Attendant(handle, program.manifest, who(by)).attend(until=stopping)
    status, state = await handle.status(), await handle.state()
    if json:
        output.print_json({**status.model_dump(), "state": state})
    elif status.status == "completed":
        output.print_json(state)
    _conclude(status, target)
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


def _conclude(status: "Status", target: str) -> None:
    again = f"`perdure run {shlex.quote(target)} --id {shlex.quote(status.id)}`"
    if status.status == "completed":
        return
    if status.closed:
        fail(f"Run {status.id} closed as {status.status}. {status.reason or ''}".rstrip())
    if status.status == "blocked":
        fail(f"Run {status.id} is blocked: {status.reason}\nAfter that, {again} takes it up.")
    first = f"`{advice}`, then " if (advice := status_output.next_command(status)) else ""
    where = f" at {status_output.some(status.at)}" if status.at else ""
    output.note(f"Run {status.id} is saved{where}. Go on with {first}{again}.")


@command(commands)
async def start(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The strategy's name.")],
    input: Input = None,
    id: NewId = None,
    pinned: Pinned = False,
    subject: Subject = None,
    tokens: budgets.Tokens = None,
    cost: budgets.Cost = None,
    requests: budgets.Requests = None,
    seconds: budgets.Seconds = None,
    priority: Priority = None,
    fairness_key: FairnessKey = None,
    json: JsonFlag = False,
) -> None:
    """Start a run for a worker to take, and print its id."""
    from perdure_workflows.runs.reading import no_worker
    from perdure_workflows.temporal.visibility import workers

    if names_python_file(name):
        fail(f"`start` takes a strategy's name, not a file. For a file, use `perdure run {name}`.")
    value = {} if input is None else read_object(input, "--input")
    budget = budgets.budget_of(tokens, cost, requests, seconds)
    client = await open_client()
    handle = await client.start(
        name,
        value,
        id=id,
        pinned=pinned,
        budget=budget,
        subject=subject,
        priority=priority,
        fairness_key=fairness_key,
    )
    if json:
        output.print_json(await handle.status())
    else:
        output.say(handle.id)
    if not await workers(client.temporal, name):
        output.note(f"{no_worker(name)} The run waits until then.")
