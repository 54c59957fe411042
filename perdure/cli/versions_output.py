"""Prints the reports of `check`, `migrate`, `versions` and `diff` for a terminal."""

from collections import defaultdict
from typing import TYPE_CHECKING

from perdure.cli import output
from perdure.cli.output import one_line, say
from perdure.cli.status_output import count, some

if TYPE_CHECKING:
    from perdure_strategies.migration.field_diff import FieldChange
    from perdure_strategies.migration.graph_diff import Changes, Edge
    from perdure_workflows.versions.views import CheckReport, MigrateReport, VersionsReport

_GROUPS = 20  # The most shown per verdict. A converter's error may differ from run to run.


def _entry(label: str, heading: str, detail: str | None) -> None:
    say(f"{label:<9} {one_line(heading)}")
    if detail:
        say(f"{'':<9} {one_line(detail[0].upper() + detail[1:]).rstrip('.')}.")


def check(report: "CheckReport", *, live: bool) -> None:
    for verdict in ("blocked", "migrates", "current"):
        groups = [group for group in report.groups if group.verdict == verdict]
        for group in groups[:_GROUPS]:
            on = f" on version {group.version}" if group.version else ""
            runs = count(len(group.runs), "run")
            _entry(verdict, f"{runs} of {group.strategy}{on}: {some(group.runs)}", group.cause)
        if rest := sum(len(group.runs) for group in groups[_GROUPS:]):
            _entry(verdict, f"{count(rest, 'run')} for other causes. --json lists them all.", None)
    for finding in report.findings:
        heading = f"{finding.strategy}, version {finding.version}"
        if finding.at:
            heading += f", at {some(finding.at)}"
        if finding.at and finding.runs:
            heading += f", where old workers may yet take {count(finding.runs, 'run')}"
        _entry(finding.level, heading, finding.reason)
    if live and not report.runs:
        say("No run is open.")
    elif not live and report.ok:
        say("A run can move from every position, as far as the graphs alone can tell.")


def migrate(report: "MigrateReport") -> None:
    groups = defaultdict(list)
    for run in report.runs:
        groups[run.outcome, run.reason and run.reason.replace(f" {run.id} ", " ID ")].append(run)
    for (outcome, _), found in list(groups.items())[:_GROUPS]:
        ids = [run.id for run in found]
        _entry(outcome, f"{count(len(ids), 'run')}: {some(ids)}", found[0].reason)
    if rest := sum(map(len, list(groups.values())[_GROUPS:])):
        say(f"And {count(rest, 'run')} more. --json lists them all.")
    if not report.runs:
        say(f"No open run of '{report.strategy}' matches.")


def versions(report: "VersionsReport") -> None:
    rows = [
        (
            report.strategy,
            "not started" if row.version is None else f"{row.version}{' (TARGET)' * row.current}",
            row.fingerprint,
            row.runs,
            row.pinned,
            row.blocked,
        )
        for row in report.versions
    ]
    output.table(["strategy", "version", "fingerprint", "open", "pinned", "blocked"], rows)
    for use in report.migrations:
        needs = [f"{count(use.runs, 'run')} yet to move"] * bool(use.runs)
        needs += [f"the undos of {count(use.undos, 'run')}"] * bool(use.undos)
        needs += [f"the input of schedule {some(use.schedules)}"] * bool(use.schedules)
        fate = "can be deleted" if use.deletable else f"is needed for {' and '.join(needs)}"
        say(f"The migration of {use.strategy} from version {use.from_version} {fate}.")
    if any(use.schedules for use in report.migrations):
        say("Add a schedule again with this TARGET, and its input needs no migration.")
    if any(use.deletable for use in report.migrations):
        say("Keep a migration while you may roll back, fork or import to a step before it.")


def diff(changes: "Changes", migration: str) -> None:
    say(f"{changes.strategy}, version {changes.from_version} to {changes.to_version}")
    lines = [
        *(f"~ node {old} -> {new}" for old, new in changes.renamed.items()),
        *(f"~ node {node}: kind {old} -> {new}" for node, (old, new) in changes.kinds.items()),
        *(f"- node {node}" for node in changes.removed),
        *(f"+ node {node}" for node in changes.added),
        *(f"- edge {_edge(edge)}" for edge in changes.edges_removed),
        *(f"+ edge {_edge(edge)}" for edge in changes.edges_added),
        *map(_field, changes.fields),
    ]
    for line in lines or ["~ the version of a nested strategy, or a detail of the state's schema"]:
        say(f"  {one_line(line)}")
    if migration:
        say(
            f"\nA migration to start from. Read each line, then run `perdure check`:\n\n{migration}"
        )
    say()


def _edge(edge: "Edge") -> str:
    on = f" on {edge.on}" if edge.on else ""
    how = " by a handoff" if edge.handoff else " with when=" * edge.conditional
    return f"{edge.source} -> {edge.target}{on}{how}"


def _field(field: "FieldChange") -> str:
    name = f"field {field.name}" + (f" of {field.graph}" if field.graph else "")
    return {
        "added": f"+ {name}: {field.new_type}{', with no default' * (not field.fits)}",
        "removed": f"- {name}: {field.old_type}",
        "renamed": f"~ {name}: {field.old_type} -> {field.to}: {field.new_type}",
        "retyped": f"~ {name}: {field.old_type} -> {field.new_type}",
    }[field.change]
