"""The `watch` command, which shows a run as it happens."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from perdure.cli import log_output, output, status_output
from perdure.cli.base import JsonFlag, RunId, command
from perdure.cli.connect import open_client

if TYPE_CHECKING:
    from perdure import Status, StreamEvent

commands = typer.Typer()


@command(commands)
async def watch(
    id: RunId,
    after: Annotated[
        int | None, typer.Option(min=0, metavar="STEP", help="Leave out all up to this step.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Follow a run's live output and its log, until it closes.

    With --json it prints one event a line.
    """
    client, screen = await open_client(), Screen()
    if client._connection.blobs is None:
        output.note("Live output needs a store, so only the log follows. Set PERDURE_STORE.")
    async for event in client.run(id).stream(after=after):
        if json:
            output.print_json(event, compact=True)
        else:
            screen.show(event)


class Screen:
    """Prints events. A node's output is prefixed with a bar, so it cannot pass for the log."""

    _BAR = "      | "

    def __init__(self) -> None:
        self._speaking: str | None = None
        self._standing: tuple[str, str | None] = "working", None
        self._step = 0

    def show(self, event: "StreamEvent") -> None:
        if event.type == "text":
            if event.id != self._speaking:
                self._say(f"      {output.one_line(event.node)}")
                sys.stdout.write(self._BAR)
            self._speaking = event.id
            print(output.safe(event.text).replace("\n", f"\n{self._BAR}"), end="", flush=True)
        elif event.type == "data":
            self._say(f"      {output.one_line(event.node)}  {output.to_json(event.data)}")
        elif event.type == "reset":
            self._say(f"      {output.one_line(event.node)}  that try failed: ignore its output")
        elif event.type == "log":
            self._end_line()
            log_output.show_progress(event.entry, stderr=False)
        else:
            self._show_status(event.status)

    def _show_status(self, status: "Status") -> None:
        quiet = (status.status, status.reason) == ("working", None)
        if quiet and status.children and status.step == self._step:
            return  # It only looks at its child, as it does every so often.
        before, self._standing = self._standing, (status.status, status.reason)
        self._step = status.step
        if self._standing not in (before, ("working", None)):
            advice = status_output.next_command(status)
            parts = [
                f"Run {status.id} is {status.status}.",
                status.reason,
                advice and f"`{advice}`",
            ]
            self._say(output.one_line(" ".join(filter(None, parts))))

    def _say(self, line: str) -> None:
        self._end_line()
        output.say(line)

    def _end_line(self) -> None:
        if self._speaking is not None:
            self._speaking = None
            output.say()
