"""The `doctor` command, which checks a set-up."""

from typing import Annotated, Literal

import typer

from perdure.cli import output
from perdure.cli.base import JsonFlag, command, fail

commands = typer.Typer()

_STYLES = {"ok": "green", "warning": "yellow", "failed": "bold red", "skipped": "dim"}


@command(commands)
async def doctor(
    targets: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[TARGET]...", help="Also check these strategies' models and queues."
        ),
    ] = None,
    model: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Also check this model. Repeatable.")
    ] = None,
    api: Annotated[
        Literal["chat", "responses", "anthropic", "google"] | None,
        typer.Option(help="The API of each --model."),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Check the set-up, and say what to mend."""
    from perdure.cli.doctor_checks import examine
    from perdure.cli.targets import compiled, load_models, load_targets
    from perdure_strategies.agents.models import Model

    if api and not model:
        fail("--api needs --model.")
    models = [*load_models(targets or []), *(Model(name, api=api) for name in model or [])]
    manifests = [program.manifest for program in compiled(load_targets(targets or []))]
    findings = [finding async for finding in examine(models, manifests)]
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
