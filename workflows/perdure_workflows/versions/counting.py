"""Counts a strategy's open runs by version, and finds the migrations that are still needed."""

import logging
from collections.abc import Mapping

from perdure_protocol.errors import PerdureError
from perdure_protocol.manifest import Manifest
from perdure_strategies.graph.nodes import Migration
from perdure_strategies.graph.program import Program
from perdure_strategies.migration.chain import Backward, Chain
from perdure_workflows.machine.status import status_of
from perdure_workflows.runs import schedules
from perdure_workflows.runs.concurrently import for_each
from perdure_workflows.runs.connection import Connection
from perdure_workflows.versions.scanning import open_ids, undoable_effects, view_if_open
from perdure_workflows.versions.views import MigrationUse, VersionCount, VersionsReport

logger = logging.getLogger("perdure.client")


async def count(connection: Connection, program: Program) -> VersionsReport:
    mine = program.manifest
    counts = {
        mine.identity: VersionCount(
            version=mine.version, fingerprint=mine.fingerprint, current=True
        )
    }
    uses = {
        step: MigrationUse(
            strategy=graph.name, from_version=step.from_version, to_version=step.to_version
        )
        for graph in program.graphs.values()
        for step in sorted(graph._migrations, key=lambda each: each.from_version)
    }

    async def tally(run_id: str) -> None:
        if (view := await view_if_open(connection, run_id)) is None:
            return
        run = view.run
        written_for = run.bind.versions if run.bind else None
        version, fingerprint = run.graph.identity if run.manifest else (0, "")
        if run.manifest and program.matches(run.graph):
            fingerprint = mine.fingerprint
        row = counts.setdefault(
            (version, fingerprint),
            VersionCount(version=version or None, fingerprint=fingerprint or None, current=False),
        )
        row.runs += 1
        row.pinned += run.pinned
        row.blocked += status_of(run)[0] == "blocked"
        ahead = _needed(run.graph.versions if run.manifest else written_for or {}, program)
        behind: set[Migration] = set()
        for effect in await undoable_effects(view) if uses else ():
            behind |= {step for step in _needed(effect.versions, program) if step.convert}
        for step in ahead | behind:
            uses[step].runs += step in ahead
            uses[step].undos += step not in ahead
            uses[step].deletable = False

    await for_each(await open_ids(connection, mine.name), tally)
    for schedule in await _schedules(connection, mine.name) if uses else ():
        opening = (await schedule.started(connection.temporal)).opening
        for step in _needed(opening.versions or {}, program):
            uses[step].schedules.append(schedule.id)
            uses[step].deletable = False
    return VersionsReport(
        strategy=mine.name,
        version=mine.version,
        versions=[counts[key] for key in sorted(counts)],
        migrations=list(uses.values()),
    )


async def manifests(connection: Connection, strategy: str) -> list[Manifest]:
    """The distinct manifests of the open runs, oldest first."""
    found: dict[tuple[int, str], Manifest] = {}

    async def note(run_id: str) -> None:
        if (view := await view_if_open(connection, run_id)) and view.run.manifest:
            found.setdefault(view.run.graph.identity, view.run.graph)

    await for_each(await open_ids(connection, strategy), note)
    return [found[key] for key in sorted(found)]


async def _schedules(connection: Connection, strategy: str) -> list[schedules.Found]:
    try:
        return await schedules.listed(connection.temporal, strategy)
    except PerdureError as error:  # A client may have no permission to read schedules.
        logger.warning("Schedules are left out, though one may need a migration. %s", error)
        return []


def _needed(versions: Mapping[str, int], program: Program) -> set[Migration]:
    try:
        return {step for steps in Chain(versions, program).steps.values() for step in steps}
    except Backward:
        return set()
