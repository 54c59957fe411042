"""Builds the commands to a run, and refuses at once any that a worker would refuse later."""

from typing import NamedTuple

from perdure_protocol import limits
from perdure_protocol.errors import InvalidValue
from perdure_protocol.manifest import parent
from perdure_protocol.position import Location, Progress, all_visits
from perdure_protocol.records import Json
from perdure_protocol.run import Run, Verdict
from perdure_store.stored_values import check_size, pack
from perdure_workflows.machine.approvals import open_requests
from perdure_workflows.machine.turn import refused
from perdure_workflows.runs import early_checks, sending
from perdure_workflows.runs.connection import Connection
from perdure_workflows.runs.inputs import Changes, as_json
from perdure_workflows.runs.reading import RunView


async def command(connection: Connection, run_id: str, name: str, **fields: Json) -> Verdict:
    """Sends a command that the machine can validate by itself."""
    view = await (reader := connection.reader(run_id)).view()
    return await sending.deliver(connection.temporal, reader, view, name, sending.body_of(**fields))


async def decide(
    connection: Connection, run_id: str, name: str, request: str | None, **fields: Json
) -> Verdict:
    view = await (reader := connection.reader(run_id)).view()
    body = sending.body_of(request=request, at_ms=view.at_ms, **fields)
    found = [(s, r) for s, r in open_requests(view.run) if request in (None, r.id)]
    new = body["id"] not in view.run.verdicts  # A resent command's request may have closed.
    if new and found and sending.foresee(view, name, body).outcome != "refused":
        loc, asked = found[0]
        body["request"] = asked.id  # So that the decision cannot apply to a later request.
        try:
            if "answer" in body:
                early_checks.check_value(body["answer"], asked.terms.answer_schema, "The answer")
            subject = view.run.graph.nodes[loc.visit.node].subject
            prefix = f"{subject}." if subject else ""
            edit = {prefix + field: value for field, value in body.get("edit", {}).items()}
            await _check_changes(view, loc, edit, "The edit")
        except InvalidValue as error:
            return refused(str(error))
    return await sending.deliver(connection.temporal, reader, view, name, body)


async def send(
    connection: Connection, run_id: str, message: Json, *, by: str | None, id: str | None
) -> Verdict:
    view = await (reader := connection.reader(run_id)).view()
    specs = view.run.manifest.nodes.values() if view.run.manifest else ()
    problems = [_problem(message, spec.accepts) for spec in specs if spec.kind == "receive"]
    if problems and all(problems) and id not in view.run.verdicts:
        return refused(problems[0] or "")
    check_size(message, "A message")
    stored = await pack(message, run_id, connection.blobs, most=limits.COMMAND_BYTES - limits.KB)
    body = sending.body_of(id, by=by, message=stored.value, address=stored.address)
    return await sending.deliver(connection.temporal, reader, view, "send", body)


class Unresolved(NamedTuple):
    path: str
    progress: Progress
    loc: Location | None
    """None for an undo."""


def unresolved(run: Run) -> list[Unresolved]:
    """The effects and undos that wait for a person to say whether they happened."""
    effects = [Unresolved(s.path, s.visit, s) for s in all_visits(run.root) if s.visit.unsettled]
    undos = [Unresolved(undo.effect.path, undo, None) for undo in run.undos[:1]]
    return [each for each in [*effects, *undos] if each.progress.blocked]


async def resolve(
    connection: Connection,
    run_id: str,
    *,
    done: bool,
    set: Changes | None,
    effect: str | None,
    by: str | None,
    id: str | None,
) -> Verdict:
    view = await (reader := connection.reader(run_id)).view()
    if id and id in view.run.verdicts:
        return await sending.verdict_of(connection.temporal, reader, view, id)
    found = [
        each for each in unresolved(view.run) if effect in (None, each.path, each.progress.key)
    ]
    if not found:
        return refused(f"Run {run_id} has no such effect to resolve.")
    if len(found) > 1:
        paths = ", ".join(each.path for each in found[:10])
        return refused(f"Several effects are in doubt. Name one with --effect: {paths}.")
    [(_, progress, loc)] = found
    changes = as_json(set) or {}
    try:
        if loc is not None:
            await _check_changes(view, loc, changes, "--set")
    except InvalidValue as error:
        return refused(str(error))
    outcome = "done" if done else "retry"
    body = sending.body_of(
        id, by=by, outcome=outcome, key=progress.key, attempt=progress.attempts, set=changes
    )
    return await sending.deliver(connection.temporal, reader, view, "resolve", body)


async def _check_changes(view: RunView, loc: Location, changes: dict[str, Json], what: str) -> None:
    if changes:
        manifest = view.run.graph
        schema = manifest.graphs[manifest.owner(parent(loc.visit.node))].state
        early_checks.check_changes(await view.timeline.value(loc.state), changes, schema, what)


def _problem(message: Json, schema: Json) -> str | None:
    try:
        early_checks.check_value(message, schema, "The message")
    except InvalidValue as error:
        return str(error)
    return None
