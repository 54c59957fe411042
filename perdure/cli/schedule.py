"""The commands `schedule add`, `list`, `pause`, `resume` and `remove`."""

import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from perdure.cli import budgets, durations, output, status_output
from perdure.cli.base import JsonFlag, command
from perdure.cli.connect import open_client
from perdure.cli.inputs import read_object
from perdure.cli.start import FairnessKey, Input, Priority
from perdure.cli.targets import is_target, load_one

if TYPE_CHECKING:
    from perdure import Schedule

commands = typer.Typer()
group = typer.Typer(help="Start runs at set times.", no_args_is_help=True)
commands.add_typer(group, name="schedule")

ScheduleId = Annotated[str, typer.Argument(metavar="ID", help="The schedule's id.")]


@command(group)
async def add(
    target: Annotated[
        str,
        typer.Argument(
            metavar="NAME",
            help="The strategy's name. Or file.py, file.py:name or module:name, so that the input "
            "is validated now, and migrated for later versions.",
        ),
    ],
    id: Annotated[
        str, typer.Option("--id", metavar="ID", help="Each run's id is this and its time.")
    ],
    cron: Annotated[
        str | None, typer.Option(metavar="LINE", help="Five fields, such as '0 9 * * mon-fri'.")
    ] = None,
    every: Annotated[
        str | None, typer.Option(metavar="S", help="Seconds, or a length such as 15m, 6h or 1d.")
    ] = None,
    timezone: Annotated[
        str | None, typer.Option(metavar="ZONE", help="Of --cron. By default UTC.")
    ] = None,
    overlap: Annotated[
        Literal["skip", "wait", "queue", "cancel", "allow"],
        typer.Option(
            help="If the last run is still open: skip the new one, let one wait, queue them all, "
            "cancel the open one first, or allow both."
        ),
    ] = "skip",
    input: Input = None,
    tokens: budgets.Tokens = None,
    cost: budgets.Cost = None,
    requests: budgets.Requests = None,
    seconds: budgets.Seconds = None,
    priority: Priority = None,
    fairness_key: FairnessKey = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace a schedule of this id that differs.")
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Add a schedule. Adding the same one again is no error."""
    from perdure_workflows.runs.unattended import no_worker
    from perdure_workflows.temporal.schedule_specs import spec_for
    from perdure_workflows.temporal.visibility import workers

    if (cron is None) == (every is None):
        raise typer.BadParameter("give either --cron or --every.")
    interval = None if every is None else durations.seconds(every, "--every")
    spec_for(cron, interval, timezone)  # Reject bad times before starting a server.
    value = {} if input is None else read_object(input, "--input")
    budget = budgets.budget_of(tokens, cost, requests, seconds)
    with redirect_stdout(sys.stderr):  # Keep what the user's code prints out of standard output.
        strategy = load_one(target) if is_target(target) else target
        client = await open_client()
        added = await client.schedules.add(
            strategy,
            value,
            id=id,
            cron=cron,
            every=interval,
            timezone=timezone,
            overlap=overlap,
            budget=budget,
            priority=priority,
            fairness_key=fairness_key,
            replace=replace,
        )
    _show(added, json=json)
    if not await workers(client.temporal, added.strategy):
        output.note(f"{no_worker(added.strategy)} Its runs wait until then.")


@command(group, "list")
async def list_schedules(
    strategy: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only those of this strategy.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """List Perdure's schedules."""
    found = await (await open_client()).schedules.list(strategy=strategy)
    if json:
        output.print_json(found)
    elif not found:
        output.say("No schedules.")
    else:
        output.table(
            ["id", "strategy", "when", "overlap", "next", "started", "skipped", "last run"],
            map(_row, found),
        )


@command(group)
async def pause(id: ScheduleId, json: JsonFlag = False) -> None:
    """Start no more runs for now. Those that have started go on."""
    _show(await (await open_client()).schedules.pause(id), json=json)


@command(group)
async def resume(id: ScheduleId, json: JsonFlag = False) -> None:
    """Start runs again, from the next time on."""
    _show(await (await open_client()).schedules.resume(id), json=json)


@command(group)
async def remove(id: ScheduleId, json: JsonFlag = False) -> None:
    """Remove a schedule. The runs that it has started go on."""
    await (await open_client()).schedules.remove(id)
    if json:
        output.print_json({"id": id, "removed": True})
    else:
        output.say(f"Removed schedule {id}. The runs that it started go on.")


def _when(schedule: "Schedule") -> str:
    if (every := schedule.every) is not None:
        unit = next(unit for unit, length in durations.UNITS.items() if every % length == 0)
        return f"every {every // durations.UNITS[unit]}{unit}"
    if schedule.cron is None:
        return "as set in Temporal"
    return f"{schedule.cron} in {schedule.timezone or 'UTC'}"


def _row(schedule: "Schedule") -> list[output.Cell]:
    coming = status_output.relative(schedule.next_at) if schedule.next_at else None
    return [
        schedule.id,
        schedule.strategy,
        _when(schedule),
        schedule.overlap,
        status_output.colored("paused") if schedule.paused else coming,
        schedule.started,
        schedule.skipped,
        schedule.last_run,
    ]


def _show(schedule: "Schedule", *, json: bool) -> None:
    if json:
        output.print_json(schedule)
    elif schedule.next_at is None:
        output.say(f"Schedule {schedule.id} is {'paused' if schedule.paused else 'not due again'}.")
    else:
        output.say(
            f"Schedule {schedule.id} ({_when(schedule)}) next starts {schedule.strategy} at "
            f"{schedule.next_at:%Y-%m-%d %H:%M:%S} UTC, {status_output.relative(schedule.next_at)}."
        )
