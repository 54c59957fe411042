"""The commands `server start`, `server status` and `server stop`, for the embedded server."""

from typing import TYPE_CHECKING

import typer

from perdure.cli import output, status_output
from perdure.cli.base import JsonFlag, command

if TYPE_CHECKING:
    from perdure_workflows.temporal.embedded import EmbeddedServer

commands = typer.Typer()
group = typer.Typer(help="Start, show or stop the embedded Temporal server.", no_args_is_help=True)
commands.add_typer(group, name="server")


@command(group)
async def start(json: JsonFlag = False) -> None:
    """Start it in the background, unless it is running."""
    await (server := _server()).ensure()
    _show(server, json=json)


@command(group)
def status(json: JsonFlag = False) -> None:
    """Show whether it is running, and where."""
    _show(_server(), json=json)


@command(group)
def stop(json: JsonFlag = False) -> None:
    """Stop it. Its runs are kept, and go on when it next starts."""
    stopped = (server := _server()).stop()
    if json:
        output.print_json({"stopped": stopped, "folder": str(server.folder)})
    elif stopped:
        output.say(f"Stopped the embedded server. Its data stays in {server.folder}.")
    else:
        output.say(f"No embedded server is running for {server.folder}.")


def _server() -> "EmbeddedServer":
    from perdure_workflows.temporal.embedded import EmbeddedServer

    return EmbeddedServer()


def _show(server: "EmbeddedServer", *, json: bool) -> None:
    info = server.info()
    if json:
        found = {name: getattr(info, name, None) for name in ("address", "ui_url", "pid")}
        output.print_json({"running": info is not None, **found, "folder": str(server.folder)})
    elif info is None:
        output.say(f"No embedded server is running for {server.folder}.")
    else:
        status_output.fields(
            [
                ("Address", info.address),
                ("UI", info.ui_url),
                ("Data", str(server.folder)),
                ("Process", info.pid),
                ("To stop", "perdure server stop"),
            ]
        )
