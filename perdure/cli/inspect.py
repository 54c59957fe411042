"""The commands `status`, `wait`, `list`, `approvals`, `log` and `state`. None needs a worker."""

import gc
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from itertools import compress
from typing import TYPE_CHECKING, Annotated, Literal, TypeVar

import typer

from perdure.cli import log_output, output, status_output
from perdure.cli.base import JsonFlag, OfCause, OfStrategy, RunId, command, fail
from perdure.cli.connect import open_client
from perdure.cli.labels import WithLabels, in_words, labels_in
from perdure_protocol.statuses import State

if TYPE_CHECKING:
    from perdure import Client, Status

T = TypeVar("T")

commands = typer.Typer()

Limit = Annotated[int, typer.Option(min=0, metavar="N", help="At most so many. 0 is all.")]


@command(commands)
async def status(id: RunId, json: JsonFlag = False) -> None:
    """Show where a run stands, and what it waits for."""
    client = await open_client()
    await _show(client, await client.run(id).status(), json=json)


async def _show(client: "Client", found: "Status", *, json: bool) -> None:
    from perdure_workflows.runs.holdups import Holdups

    if json:
        return output.print_json(found)
    elsewhere = found.status == "waiting" and found.reason
    holdups = await Holdups(client._connection).of(found) if elsewhere else []
    return status_output.show_status(found, holdups)


@command(commands)
async def wait(
    id: RunId,
    timeout: Annotated[
        float | None, typer.Option(min=0, metavar="S", help="Exit with 1 after so many seconds.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Wait until a run is no longer working, and show its status."""
    run = (client := await open_client()).run(id)
    found = await run.status()
    if found.status == "working":
        if found.reason:
            output.note(found.reason)
        try:
            found = await run.wait(timeout)
        except TimeoutError:
            found = await run.status()
    await _show(client, found, json=json)
    if found.status == "working":
        fail(f"Run {id} is still working after {timeout:g} s. {found.reason or ''}".rstrip())


@command(commands, "list")
async def list_runs(
    strategy: OfStrategy = None,
    status: Annotated[State | None, typer.Option(help="Only with this status.")] = None,
    only_open: Annotated[bool, typer.Option("--open", help="Only runs that are open.")] = False,
    labels: WithLabels = None,
    cause: OfCause = None,
    limit: Limit = 100,
    json: JsonFlag = False,
) -> None:
    """List runs, the open and the newest first."""
    wanted = labels_in(labels)
    found = (await open_client()).runs(
        strategy=strategy, status=status, only_open=only_open, labels=wanted, cause=cause
    )
    runs = await first(limit, found, "runs")
    if json:
        output.print_json(runs)
    elif not runs:
        output.say("No runs.")
    else:
        shown = {"cause": any(run.cause for run in runs), "labels": any(run.labels for run in runs)}
        output.table(
            [
                "id",
                "strategy",
                "version",
                "status",
                "at",
                "started",
                *compress(shown, shown.values()),
            ],
            (
                [
                    run.id,
                    run.strategy,
                    run.version,
                    status_output.colored(run.status),
                    status_output.some(run.at),
                    status_output.relative(run.started_at),
                    *compress([run.cause, in_words(run.labels)], shown.values()),
                ]
                for run in runs
            ),
        )


@command(commands)
async def approvals(
    strategy: OfStrategy = None, limit: Limit = 100, json: JsonFlag = False
) -> None:
    """List the requests that wait for a decision."""
    requests = await first(limit, (await open_client()).approvals(strategy=strategy), "requests")
    if json:
        output.print_json(requests)
    elif not requests:
        output.say("No request waits for a decision.")
    else:
        output.table(
            ["run", "request", "node", "question", "shown", "opened", "pending"],
            (
                [
                    request.run,
                    request.id,
                    request.node,
                    output.one_line(request.question, 120),
                    output.one_line(output.to_json(request.shown), 120),
                    status_output.relative(request.opened_at),
                    output.one_line("; ".join(map(status_output.decided, request.pending)), 120),
                ]
                for request in requests
            ),
        )


@command(commands)
async def log(
    id: RunId,
    changes: Annotated[
        bool, typer.Option("--changes", help="Show what each step changed in the state.")
    ] = False,
    redact: Annotated[
        bool, typer.Option("--redact", help="Leave out values, comments and the text of errors.")
    ] = False,
    last: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Show only the newest N entries.")
    ] = None,
    format: Annotated[Literal["table", "markdown", "json"], typer.Option()] = "table",
    json: JsonFlag = False,
) -> None:
    """Show each step, try, decision and effect of a run."""
    from perdure_workflows.runs.log_and_state import log_of

    reader = (await open_client()).run(id)._reader()
    with _without_collector():
        view = await reader.view()
        entries = await log_of(view.timeline, changes=changes and not redact, last=last)
        if redact:
            entries = [entry.redacted() for entry in entries]
        if json or format == "json":
            return output.print_json(entries)
        status = await reader.status_at(view)
        if format == "markdown":
            return output.say("\n".join(log_output.markdown(status, entries, redacted=redact)))
        log_output.show_table(entries)
        return log_output.show_links(status, redacted=redact)


@contextmanager
def _without_collector() -> Iterator[None]:
    """A long log is millions of objects and no garbage, which it would visit again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@command(commands)
async def state(
    id: RunId,
    at: Annotated[
        str | None,
        typer.Option(
            metavar="STEP", help="After a step, at a checkpoint, or before a node's last visit."
        ),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Print a run's state as JSON."""
    output.print_json(await (await open_client()).run(id).state(at))


async def first(limit: int, items: AsyncIterator[T], noun: str) -> list[T]:
    taken: list[T] = []
    async for item in items:
        if limit and len(taken) == limit:
            output.note(f"There are more than {limit} {noun}. --limit 0 lists them all.")
            break
        taken.append(item)
    return taken
