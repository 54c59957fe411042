"""The commands `check`, `manifest`, `diff`, `migrate` and `versions`, for changing a graph.

They load the user's files and call their migrations. What those print goes to standard error.
"""

import sys
from collections import Counter
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated

import typer

from perdure.cli import inputs, output, versions_output
from perdure.cli.base import By, JsonFlag, Target, Targets, command, fail, who
from perdure.cli.connect import open_client
from perdure.cli.status_output import count
from perdure.cli.targets import compiled, load_one, load_targets, names_python_file
from perdure.client import MIGRATE_BATCH, MIGRATE_WAIT_SECONDS
from perdure_protocol import limits
from perdure_protocol.errors import InvalidValue

if TYPE_CHECKING:
    from perdure_protocol.manifest import Manifest

commands = typer.Typer()

Against = Annotated[
    list[str] | None,
    typer.Option(
        "--against",
        metavar="FILE",
        help="What `perdure manifest` printed, or a file.py with the old graph. Needs no server.",
    ),
]


@command(commands)
async def check(
    targets: Targets,
    against: Against = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    migration_timeout: Annotated[
        float,
        typer.Option(
            "--migration-timeout",
            metavar="S",
            envvar="PERDURE_MIGRATION_TIMEOUT",
            help="Time for one run's migration.",
        ),
    ] = limits.MIGRATION_SECONDS,
    json: JsonFlag = False,
) -> None:
    """Say what deploying TARGET would do to each open run. Exit 1 if any would be blocked.

    It runs the migrations on the runs' real states. It runs no node, and writes nothing.
    """
    from perdure_workflows.versions import offline_check

    with redirect_stdout(sys.stderr):
        programs = compiled(strategies := load_targets(targets))
        if against:
            report = offline_check.check(programs, _manifests(against))
        else:
            report = await (await open_client()).check(
                *strategies, migration_timeout=migration_timeout
            )
    if json:
        output.print_json(report)
    else:
        versions_output.check(report, live=not against)
    if blocked := sum(run.verdict == "blocked" for run in report.runs):
        fail(f"{count(blocked, 'run')} would be blocked.")
    if not report.ok:
        fail("Runs of an old version could be blocked.")
    if strict and any(finding.level == "warning" for finding in report.findings):
        fail("There are warnings, and --strict is set.")


@command(commands)
def manifest(targets: Targets, json: JsonFlag = False) -> None:
    """Print the graphs as a JSON document, to keep for `check --against` and `diff --against`."""
    from perdure_protocol import manifest_file
    from perdure_protocol.formats import configured_format

    with redirect_stdout(sys.stderr):
        programs = compiled(load_targets(targets))
    format = configured_format()
    output.print_json(manifest_file.write((each.manifest_in(format) for each in programs), format))


@command(commands)
async def diff(target: Target, against: Against = None, json: JsonFlag = False) -> None:
    """Show what changed since the versions that open runs are on, and a migration to start from."""
    from perdure_strategies.migration import draft, graph_diff
    from perdure_strategies.migration.chain import Backward, Chain
    from perdure_workflows.versions import counting

    with redirect_stdout(sys.stderr):
        [program], given = compiled([load_one(target)]), _manifests(against or [])
    name = program.manifest.name
    if against:
        olds = [old for old in given if old.name == name]
        if not olds:
            raise InvalidValue(f"There is no strategy '{name}' in {', '.join(against)}.")
    else:
        olds = await counting.manifests((await open_client())._connection, name)
    found = []
    for old in (old for old in olds if not program.has_outline_of(old)):
        chain = Chain(old.versions, program)
        try:
            changed = graph_diff.compare(old, chain)
        except Backward as error:
            raise InvalidValue(f"TARGET is older than what it is compared with: {error}.") from None
        found.append((changed, draft.draft(old, chain, changed)))
    if json:
        output.print_json({"diffs": [{**dict(each), "migration": text} for each, text in found]})
    elif not olds:
        output.say(f"No run of '{name}' is open. To compare with a file, give --against.")
    elif not found:
        output.say("The nodes, the edges and the shape of the state are the same.")
    for changed, text in [] if json else found:
        versions_output.diff(changed, text)


@command(commands)
async def migrate(
    target: Target,
    ids: Annotated[
        list[str] | None,
        typer.Option("--id", metavar="PATTERN", help="Only these runs, as in 'refund-eu-*'."),
    ] = None,
    from_version: Annotated[
        int | None, typer.Option("--from", metavar="N", help="Only runs on this version.")
    ] = None,
    at: Annotated[
        str | None, typer.Option("--at", metavar="NODE", help="Only runs at this old node.")
    ] = None,
    unpin: Annotated[bool, typer.Option("--unpin", help="Move pinned runs too.")] = False,
    batch: Annotated[
        int, typer.Option("--batch", metavar="N", help="Runs at a time.")
    ] = MIGRATE_BATCH,
    wait: Annotated[
        float, typer.Option("--wait", metavar="S", help="How long a batch may take to move.")
    ] = MIGRATE_WAIT_SECONDS,
    by: By = None,
    json: JsonFlag = False,
) -> None:
    """Move open runs to TARGET now. Deploy it first. It is safe to interrupt, and to repeat.

    A run that would be blocked is left as it is, and the exit code is then 1.
    """
    with redirect_stdout(sys.stderr):
        compiled([strategy := load_one(target)])
        report = await (await open_client()).migrate(
            strategy,
            ids=ids or (),
            from_version=from_version,
            at=at,
            unpin=unpin,
            batch=batch,
            wait=wait,
            by=who(by),
            progress=lambda done, total: output.note(f"{done} of {count(total, 'run')}"),
        )
    if json:
        output.print_json(report)
    else:
        versions_output.migrate(report)
    counts = Counter(run.outcome for run in report.runs)
    if pending := next((run for run in report.runs if run.outcome == "pending"), None):
        output.note(f"{count(counts['pending'], 'run')} yet to move. {pending.reason}")
    if not report.ok:
        fail(f"{count(counts['blocked'] + counts['left'], 'run')} did not move.")


@command(commands)
async def versions(targets: Targets, json: JsonFlag = False) -> None:
    """Count open runs by version, and say which migrations can be deleted."""
    with redirect_stdout(sys.stderr):
        strategies = sorted(load_targets(targets), key=lambda strategy: strategy.version)
        compiled(strategies)
    client = await open_client()
    reports = [await client.versions(each) for each in {s.name: s for s in strategies}.values()]
    if json:
        output.print_json({"strategies": reports})
    for report in [] if json else reports:
        versions_output.versions(report)


def _manifests(files: list[str]) -> "list[Manifest]":
    from perdure_protocol import manifest_file

    found: list[Manifest] = []
    for file in files:
        if names_python_file(file):
            found += (each.manifest for each in compiled(load_targets([file], quiet=True)))
        else:
            found += manifest_file.read(
                inputs.read_json_file(file, most=manifest_file.MOST_BYTES), file
            )
    return found
