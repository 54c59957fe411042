"""The `--command-id` flag, which makes a command safe to send again."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from perdure import Run

CommandId = Annotated[
    str | None,
    typer.Option(metavar="TEXT", help="Sent again with the same id, it changes nothing."),
]


async def sent_before(run: "Run[Any]", command_id: str | None) -> bool:
    """If so, the run as it is now says nothing about what the command did."""
    return command_id is not None and command_id in (await run._reader().view()).run.verdicts


def taken_before(run_id: str) -> str:
    return f"Run {run_id} took this command earlier. Nothing more was done."
