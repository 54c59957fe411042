"""What `resume`, `pause` and `cancel` do with `--all`."""

import asyncio
import sys
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from perdure.cli import output
from perdure.cli.base import fail
from perdure.cli.connect import open_client
from perdure.cli.labels import labels_in
from perdure.cli.progress import progress_bar
from perdure.cli.status_output import count, some

if TYPE_CHECKING:
    from perdure import BulkReport, Client

OneId = Annotated[str | None, typer.Argument(metavar="[ID]", help="The run's id, or else --all.")]
All = Annotated[bool, typer.Option("--all", help="Every open run that fits the flags below.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only say what each run would answer.")]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask first.")]
PerSecond = Annotated[
    float | None,
    typer.Option(metavar="N", help="Runs a second. By default 10 to resume or to undo."),
]
Limit = Annotated[int | None, typer.Option(min=1, metavar="N", help="Only so many, the oldest.")]

_DONE = {"resume": "resumed", "pause": "paused", "cancel": "canceled"}
_STYLES = {"accepted": "green", "refused": "red", "needs_person": "yellow"}


@dataclass(frozen=True)
class Many:
    """The flags that the three commands share."""

    all: bool
    cause: str | None
    strategy: str | None
    labels: list[str] | None
    dry_run: bool
    yes: bool
    per_second: float | None
    limit: int | None

    def one(self, id: str | None, command_id: str | None) -> str | None:
        """The id of the one run that the command is for. None if it is for many."""
        flags = (self.cause, self.strategy, self.labels or None, self.per_second, self.limit)
        narrowed = self.dry_run or any(flag is not None for flag in flags)
        if (id is None) != self.all or (narrowed and not self.all):
            raise typer.BadParameter(
                "give either a run's id, or --all. --cause, --strategy, --label, --dry-run, "
                "--per-second and --limit go with --all."
            )
        if self.all and command_id is not None:
            raise typer.BadParameter("--command-id is for one run. --all is safe to repeat.")
        return id

    async def send(self, command: str, *, json: bool, **fields: Any) -> None:
        labels = labels_in(self.labels)
        if not (self.yes or self.dry_run or sys.stdin.isatty()):
            fail("With no terminal to ask at, give --yes. --dry-run shows what it would do.")
        client = await open_client()
        selected = {"cause": self.cause, "strategy": self.strategy, "labels": labels}
        paced = {"per_second": self.per_second, "limit": self.limit}
        call = partial(getattr(client, f"{command}_all"), **selected, **paced, **fields)
        if self.yes or self.dry_run:
            report = await _followed(partial(call, dry_run=self.dry_run), dry_run=self.dry_run)
        else:
            report = await _asked_first(call, command)
        if json:
            output.print_json(report)
        else:
            _show(report)
        if not (report.runs or self.cause is None):
            output.note("No blocked run has that cause. `perdure causes` lists those there are.")
        if not report.dry_run:
            await _warn_if_unserved(client, report)
        if not (report.ok or report.dry_run):
            raise typer.Exit(1)


async def _asked_first(call: Callable[..., Awaitable["BulkReport"]], command: str) -> "BulkReport":
    """Only the runs that the person was told of get the command."""
    preview = await _followed(partial(call, dry_run=True), dry_run=True)
    if not (ids := [run.id for run in preview.runs if run.outcome == "accepted"]):
        return preview.model_copy(update={"dry_run": False})
    question = f"{command.title()} {count(len(ids), 'run')} ({output.one_line(some(ids))})?"
    typer.confirm(question, abort=True, err=True)
    report = await _followed(partial(call, ids=ids), dry_run=False)
    report.runs += (run for run in preview.runs if run.outcome != "accepted")
    report.remaining = preview.remaining
    return report


async def _followed(call: Callable[..., Awaitable["BulkReport"]], *, dry_run: bool) -> "BulkReport":
    seen = 0
    try:
        with progress_bar("Looking" if dry_run else "Sending") as advance:

            def progress(done: int, total: int) -> None:
                nonlocal seen
                advance(seen := done, total)

            return await call(progress=progress)
    except asyncio.CancelledError:
        if not dry_run:
            output.note(f"Stopped after about {seen:,} runs. To go on, run the command again.")
        raise


def _show(report: "BulkReport") -> None:
    done = f"{'would be ' * report.dry_run}{_DONE[report.command]}"
    words = {"accepted": done, "needs_person": "left for a person"}
    if report.runs:
        output.table(
            ["run", "verdict", "reason"],
            (
                [
                    run.id,
                    output.text(words.get(run.outcome, run.outcome), _STYLES.get(run.outcome, "")),
                    run.reason,
                ]
                for run in report.runs
            ),
        )
    counts = Counter(words.get(run.outcome, run.outcome) for run in report.runs)
    counts += Counter({"not looked at": len(report.remaining)})
    output.say(f"{', '.join(f'{n:,} {word}' for word, n in counts.items()) or 'No run fits'}.")


async def _warn_if_unserved(client: "Client", report: "BulkReport") -> None:
    from perdure_workflows.runs.unattended import no_worker
    from perdure_workflows.temporal.visibility import workers

    for name in sorted({run.strategy or "" for run in report.runs if run.outcome == "accepted"}):
        if not await workers(client.temporal, name):
            output.note(f"{no_worker(name)} Its runs will all take the command at once then.")
