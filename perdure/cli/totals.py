"""The commands `causes` and `usage`, which add up the summaries of many runs."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

import typer

from perdure.cli import durations, output
from perdure.cli.base import JsonFlag, OfStrategy, command
from perdure.cli.connect import open_client
from perdure.cli.labels import WithLabels, labels_in
from perdure.cli.output import Cell
from perdure.cli.status_output import count

if TYPE_CHECKING:
    from perdure import Usage

commands = typer.Typer()


@command(commands)
async def causes(
    strategy: OfStrategy = None, labels: WithLabels = None, json: JsonFlag = False
) -> None:
    """Group the blocked runs by strategy, node and kind of error."""
    wanted = labels_in(labels)
    found = await (await open_client()).causes(strategy=strategy, labels=wanted)
    if json:
        output.print_json({"causes": found})
        return
    if not found:
        output.say("No blocked run fits." if strategy or wanted else "No run is blocked.")
        return
    output.table(
        ["cause", "runs", "strategy", "node", "what", "oldest"],
        ([e.id, f"{e.runs:,}", e.strategy, e.node, e.summary, e.example] for e in found),
    )
    output.say()
    for each in (each for each in found if each.retrying):
        output.say(f"{each.id}: {count(each.retrying, 'run')} will go on once the model is back.")
    output.say(
        "`perdure status` shows a run's reason and its mend. After that, "
        "`perdure resume --all --cause CAUSE` resumes a group."
    )


@command(commands)
async def usage(
    by: Annotated[
        str,
        typer.Option(metavar="GROUPS", help="strategy, version, day, day,strategy or label:NAME."),
    ] = "strategy",
    since: Annotated[
        str | None,
        typer.Option(metavar="WHEN", help="Runs that started since, as in 7d, 12h or 2026-01-31."),
    ] = None,
    strategy: OfStrategy = None,
    labels: WithLabels = None,
    json: JsonFlag = False,
) -> None:
    """Add up the tokens and the cost of runs."""
    start, wanted = None if since is None else _since(since), labels_in(labels)
    client = await open_client()
    report = await client.usage(by=by, since=start, strategy=strategy, labels=wanted)
    if json:
        output.print_json(report)
    elif report.groups:
        rows = [_row(each.name or "(none)", each.runs, each.usage) for each in report.groups]
        total = _row("total", sum(each.runs for each in report.groups), report.total)
        headers = ["runs", "requests", "input tokens", "output tokens", "cost"]
        output.table([by.removeprefix("label:"), *headers], [*rows, total])
    elif not report.uncounted:
        output.say("No runs.")
    if report.uncounted:
        output.note(
            f"Not counted: {count(report.uncounted, 'run')} that this client cannot read, or that "
            "an older Perdure last worked on. `perdure status` gives the usage of each."
        )


def _since(given: str) -> datetime | float:
    """A date or a time with no zone is in UTC, as the days of `--by day` are."""
    try:
        moment = datetime.fromisoformat(given)
    except ValueError:
        try:
            return durations.seconds(given, "--since")
        except typer.BadParameter:
            raise typer.BadParameter(
                "--since takes how long ago, such as 12h or 7d, or a date, such as 2026-01-31."
            ) from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _row(name: str, runs: int, spent: "Usage") -> list[Cell]:
    counts = runs, spent.requests, spent.input_tokens, spent.output_tokens
    return [name, *(f"{each:,}" for each in counts), f"{spent.cost:,.4f}"]
