"""Tries each schedule's input on the graphs to be deployed, as its next run would."""

from collections.abc import Mapping, Sequence

from perdure_activities.error_text import printable
from perdure_activities.migrating import first_state
from perdure_protocol.errors import InvalidValue, PerdureError, Unavailable
from perdure_strategies.graph.program import Program
from perdure_strategies.migration.chain import Unmovable
from perdure_workflows.runs import schedules
from perdure_workflows.runs.connection import Connection
from perdure_workflows.runs.schedule_adding import bind_of
from perdure_workflows.versions.views import Finding


async def findings(
    connection: Connection, programs: Mapping[str, Sequence[Program]], timeout: float
) -> list[Finding]:
    found: list[Finding] = []
    for name, versions in programs.items():
        newest = max(versions, key=lambda program: program.manifest.version)
        try:
            listed = await schedules.listed(connection.temporal, name)
        except PerdureError as error:  # A client may have no permission to read schedules.
            found.append(
                Finding(
                    strategy=name,
                    version=newest.manifest.version,
                    kind="not_checked",
                    level="warning",
                    reason=f"Its schedules, if it has any, were not checked. {error}",
                )
            )
            continue
        for schedule in listed:
            if finding := await _finding(connection, schedule, newest, timeout):
                found.append(finding)
    return found


async def _finding(
    connection: Connection, schedule: schedules.Found, program: Program, timeout: float
) -> Finding | None:
    version, again = program.manifest.version, "`perdure schedule add --replace`"
    try:
        started = await schedule.started(connection.temporal)
        version = (started.opening.versions or {}).get("", version)
        await first_state(program, bind_of(started), started.input, timeout)
    except Unavailable as error:
        reason = f"Schedule {schedule.id} cannot be read, so it was not checked. {error}"
    except Unmovable as error:
        reason = (
            f"Each run of schedule {schedule.id} would be blocked at its start: {error}. Or give "
            f"it an input for version {program.manifest.version}, with {again}."
        )
    except InvalidValue as error:
        reason = (
            f"Each run of schedule {schedule.id} would fail, as its input is not a valid "
            f"{program.models[''].cls.__name__}: {error}. Give it another with {again}."
        )
    else:
        return None
    return Finding(
        strategy=schedule.strategy,
        version=version,
        kind="state",
        level="blocks",
        reason=printable(reason),
    )
