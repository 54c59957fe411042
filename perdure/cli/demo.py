"""The `demo` command."""

import os
from typing import TYPE_CHECKING, Annotated

import typer

from perdure.cli import log_output, output, status_output
from perdure.cli.base import JsonFlag, command, fail
from perdure.cli.ctrl_c import cancel_on_signals

if TYPE_CHECKING:
    from perdure import LogEntry
    from perdure.demo.story import Figures

commands = typer.Typer()

_STAND_IN = "a stand-in (a script behind real HTTP; --model NAME uses a real one)"


@command(commands)
async def demo(
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="A real model, at OPENAI_BASE_URL or OpenAI.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Watch a refund agent outlive a crash and a redeploy.

    It runs in a scratch folder with a server of its own, and leaves nothing behind.
    """
    import asyncio
    from dataclasses import asdict

    from perdure.demo.stage import staged
    from perdure.demo.story import Story

    if model and not (os.environ.get("OPENAI_API_KEY") or os.environ.get("OPENAI_BASE_URL")):
        fail("--model needs OPENAI_API_KEY, or OPENAI_BASE_URL for another server.")
    cancel_on_signals()
    narrator = _Narrator(stderr=json)
    try:
        async with staged(model) as stage:
            server = f"A real Temporal server (process {stage.server.pid})"
            narrator.line(f"{server} runs in {stage.folder}.", "dim")
            narrator.line(f"The model is {model or _STAND_IN}.", "dim")
            figures = await Story(stage, narrator).tell()
    except asyncio.CancelledError:
        output.note("\nStopped the demo, and removed all that it had set up.")
        raise typer.Exit(130) from None
    if json:
        output.print_json({"model": model or "stand-in", **asdict(figures)})
    else:
        narrator.line("\nWhat happened, as the shop and the run's history counted it:", "bold")
        status_output.fields(_rows(figures, model))
        narrator.line("\nNext: the README's first strategy, and docs/tutorial.md.", "dim")


def _rows(figures: "Figures", model: str | None) -> list[tuple[str, output.Cell]]:
    seconds = figures.seconds_to_resume
    resumed = "" if seconds is None else f"; the next step was recorded {seconds} s later"
    paid = f"{figures.refunds}, of {figures.refunded_cents:,} cents"
    again = " (one was cut off by the kill, and made again)" if figures.delivery_checks > 1 else ""
    rows: list[tuple[str, output.Cell]] = [
        ("Run", f"{figures.status} on version {figures.version}"),
        ("Workers", f"{figures.workers_started} started, {figures.workers_killed} killed{resumed}"),
        ("Migrations", figures.migrations),
        ("Model requests", f"{figures.model_requests}, to {model or 'the stand-in'}"),
        ("Order lookups", figures.order_lookups),
        ("Delivery checks", f"{figures.delivery_checks}{again}"),
        (
            "Refunds",
            output.text(
                f"{paid}, from {status_output.count(figures.refund_calls, 'call')}", "bold green"
            ),
        ),
    ]
    return [(f"   {label}", value) for label, value in rows]


class _Narrator:
    def __init__(self, *, stderr: bool) -> None:
        self._stderr, self._chapters = stderr, 0

    def line(self, words: str, style: str = "") -> None:
        output.console(stderr=self._stderr).print(output.text(words, style), soft_wrap=True)

    def chapter(self, title: str) -> None:
        self._chapters += 1
        self.line(f"\n{self._chapters}. {title}", "bold")

    def remark(self, words: str) -> None:
        self.line(f"   {output.one_line(words)}", "cyan")

    def entry(self, entry: "LogEntry") -> None:
        log_output.show_progress(entry, stderr=self._stderr)
