"""The commands `publish` and `events`. Neither needs a worker."""

import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from perdure.cli import durations, output
from perdure.cli.base import By, JsonFlag, OfStrategy, command, who
from perdure.cli.connect import open_client
from perdure.cli.inputs import JSON_METAVAR, read_json
from perdure.cli.inspect import Limit, first
from perdure.cli.status_output import relative
from perdure.cli.targets import is_target, load_listener
from perdure_protocol import limits

commands = typer.Typer()

_EVENT_CHARS = 120


@command(commands)
async def publish(
    target: Annotated[
        str,
        typer.Argument(
            metavar="NAME",
            help="The strategy's name. Or file.py, file.py:name or module:name, so that your own "
            "validators check the event now.",
        ),
    ],
    key: Annotated[str, typer.Argument(metavar="KEY", help="What a receive node's key= gives.")],
    message: Annotated[str, typer.Argument(metavar=JSON_METAVAR, help="The event.")],
    id: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="The same id twice is one event.")
    ] = None,
    keep: Annotated[
        str | None,
        typer.Option(metavar="S", help="How long it waits for a run, such as 12h. By default 7d."),
    ] = None,
    subject: Annotated[
        str | None,
        typer.Option(metavar="WHO", help="The person it is about, for `erase --subject`."),
    ] = None,
    by: By = None,
    json: JsonFlag = False,
) -> None:
    """Give an event to the run that waits for a key, now or later."""
    from perdure_protocol.waitlists import key_text

    key_text(key)  # Reject bad input before starting a server.
    kept = limits.KEEP_SECONDS if keep is None else durations.seconds(keep, "--keep")
    event = read_json(message, "The event")
    with redirect_stdout(sys.stderr):  # Keep what the user's code prints out of standard output.
        strategy = load_listener(target) if is_target(target) else target
        receipt = await (await open_client()).publish(
            strategy, event, key=key, id=id, keep=kept, by=who(by), subject=subject
        )
    until = f"{receipt.expires_at:%Y-%m-%d %H:%M:%S} UTC, {relative(receipt.expires_at)}"
    if json:
        output.print_json(receipt)
    elif receipt.duplicate:
        output.say(
            f"Event {receipt.id!r} is a duplicate for the key {key!r}, so nothing has changed. "
            f"Its id is remembered until {until}."
        )
    else:
        output.say(
            f"Published event {receipt.id!r} for the key {key!r}. "
            f"Unless a run takes it, it is kept until {until}."
        )


@command(commands)
async def events(
    strategy: OfStrategy = None,
    key: Annotated[
        str | None, typer.Option("--key", metavar="KEY", help="With --strategy: only of this key.")
    ] = None,
    limit: Limit = 100,
    json: JsonFlag = False,
) -> None:
    """List the published events that no run has taken."""
    if key is not None and strategy is None:
        raise typer.BadParameter("--key goes with --strategy, since a key belongs to one.")
    found = await first(limit, (await open_client()).events(strategy=strategy, key=key), "events")
    if json:
        output.print_json(found)
    elif not found:
        output.say("No event waits for a run.")
    else:
        output.table(
            ["strategy", "key", "id", "status", "published", "by", "expires", "event"],
            (
                [
                    event.strategy,
                    event.key,
                    event.id,
                    f"offered to {event.run}" if event.run else event.status,
                    relative(event.at),
                    event.by,
                    relative(event.expires_at),
                    output.one_line(output.to_json(event.message), _EVENT_CHARS),
                ]
                for event in found
            ),
        )
