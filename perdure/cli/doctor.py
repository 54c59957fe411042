"""The `doctor` command, which checks a set-up."""

import typer

from perdure.cli import output
from perdure.cli.base import JsonFlag, command, fail

commands = typer.Typer()

_STYLES = {"ok": "green", "warning": "yellow", "failed": "bold red", "skipped": "dim"}


@command(commands)
async def doctor(json: JsonFlag = False) -> None:
    """Check the set-up, and say what to mend."""
    from perdure.cli.doctor_checks import examine

    findings = [finding async for finding in examine()]
    failed = [finding.check for finding in findings if finding.result == "failed"]
    if json:
        output.print_json({"ok": not failed, "checks": findings})
    else:
        output.table(
            ["check", "result", "detail"],
            (
                [each.check, output.text(each.result, _STYLES[each.result]), each.detail]
                for each in findings
            ),
        )
    if failed:
        fail(f"To mend: {', '.join(failed)}.")
