"""Says what a deploy changes about keys: who takes turns, and which events can be taken.

None of this changes a graph's outline, so a run that is `current` may be affected too.
"""

import asyncio
from collections.abc import Iterator, Sequence
from functools import partial

from perdure_activities.error_text import printable
from perdure_activities.user_code import in_thread
from perdure_protocol.errors import Fail, InvalidValue, PerdureError
from perdure_protocol.manifest import Manifest
from perdure_protocol.normal_form import normalized
from perdure_protocol.records import Json
from perdure_strategies.graph.program import Program
from perdure_strategies.migration import field_diff
from perdure_strategies.migration.schemas import Part
from perdure_workflows.runs import publishing
from perdure_workflows.runs.connection import Connection
from perdure_workflows.versions.views import Finding, FindingKind, FindingLevel
from perdure_workflows.waitlists import registration

MOST_EVENTS = 1_000
_KEEP = "Keep a receive node with key= that takes the old class, as in receive(Old | New)"


def turns(old: Manifest, new: Manifest) -> Iterator[Finding]:
    if new.exclusive and not old.exclusive:
        reason = (
            "exclusive= is new. An open run takes turns only once a new worker has it, and then "
            "waits for its turn where it stands. Until then it may overlap with a run of its key."
        )
        yield _finding(old, "position", "note", reason)
    elif old.exclusive and new.exclusive and old.key_code != new.key_code:
        reason = (
            "exclusive= has changed. An open run keeps its old key until a new worker has it, so "
            "run `perdure migrate` after the deploy."
        )
        yield _finding(old, "position", "note", reason)
    elif old.exclusive and not new.exclusive:
        reason = "exclusive= is gone, so the runs that wait for their turn will all go on at once."
        yield _finding(old, "position", "note", reason)


def event_types(old: Manifest, new: Manifest) -> Iterator[Finding]:
    """Assumes the worst case: an event of each old class is still kept."""
    takers = [schema for _, schema in _classes(new)]
    for name, schema in dict(_classes(old)).items():
        if not any(all(c.fits for c in field_diff.compare(schema, each)) for each in takers):
            fate = "may fit no" if takers else "is left with no"
            reason = f"A published {name} that no run has taken {fate} receive node with a key."
            yield _finding(old, "state", "warning", printable(f"{reason} {_KEEP}."))


def _classes(manifest: Manifest) -> Iterator[tuple[str, Json]]:
    for top in (Part(spec.accepts) for spec in manifest.nodes.values() if spec.keyed):
        for choice, name in zip(top.choices, top.names, strict=True):
            yield name or "event", normalized(choice | {"$defs": top.definitions})


async def kept_events(
    connection: Connection, versions: Sequence[Program], timeout: float
) -> list[Finding]:
    """Tries the events that wait on the newest version, to which all but pinned runs move."""
    program = max(versions, key=lambda each: each.manifest.version)
    new, found, unfit, tried = program.manifest, [], list[tuple[str, str]](), 0
    try:
        if await registration.find(connection.temporal, new.name) is None:
            return []
        async for event in publishing.untaken(connection, new.name, None):
            if event.status == "expired":
                continue
            if (tried := tried + 1) > MOST_EVENTS:
                reason = f"Only {MOST_EVENTS:,} of the events that wait were checked."
                found.append(_finding(new, "not_checked", "note", reason))
                break
            async with asyncio.timeout(timeout):
                if problem := await in_thread(
                    partial(_problem, program, event.message, event.type)
                ):
                    unfit.append((event.id, problem))
    except (PerdureError, TimeoutError) as error:
        cause = str(error) or f"A validator took over {timeout:g} s."
        reason = printable(f"The events that wait, if any do, were not all checked. {cause}")
        found.append(_finding(new, "not_checked", "warning", reason))
    if unfit:
        (id, problem), more = unfit[0], len(unfit) - 1
        reason = (
            f"No run could take event {id!r}{f' and {more:,} more' if more else ''}: {problem}. "
            f"{_KEEP}. `perdure events --strategy {new.name}` lists the events that wait."
        )
        found.append(_finding(new, "state", "warning", printable(reason)))
    return found


def _problem(program: Program, message: Json, sent_as: str | None) -> str | None:
    problems: dict[str, None] = {}
    for name in program.keyed:
        try:
            program.receivers[name].take(message, sent_as)
        except InvalidValue as error:
            problems[f"it is {error}"] = None
        except (Exception, Fail) as error:
            problems[f"a validator raises {type(error).__name__}"] = None
        else:
            return None
    return "; ".join(problems) or "no receive node has a key="


def _finding(of: Manifest, kind: FindingKind, level: FindingLevel, reason: str) -> Finding:
    return Finding(strategy=of.name, version=of.version, kind=kind, level=level, reason=reason)
