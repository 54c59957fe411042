"""Builds the commands to a run, and refuses at once any that a worker would refuse later."""

import asyncio
from contextlib import suppress

from pydantic import BaseModel
from pydantic_core import to_json

from perdure_protocol import limits, schema_checks
from perdure_protocol.decisions import Decision
from perdure_protocol.errors import InvalidValue, PerdureError
from perdure_protocol.manifest import parent
from perdure_protocol.position import Location
from perdure_protocol.records import Json
from perdure_protocol.run import Verdict
from perdure_store.stored_values import check_size, pack
from perdure_workflows.machine.approvals import open_requests
from perdure_workflows.machine.turn import PENDING, refused
from perdure_workflows.runs import sending
from perdure_workflows.runs.as_seen import against_cancel
from perdure_workflows.runs.connection import Connection
from perdure_workflows.runs.outgoing import outgoing
from perdure_workflows.runs.reading import Reader, RunView
from perdure_workflows.temporal.visibility import workers

_BIND_SECONDS = 5
_UPGRADE_SECONDS = 30
_DECISIONS_NAMED = 3
_VALUE_CHARS = 200


async def first_verdict(
    connection: Connection, reader: Reader, view: RunView, id: str | None
) -> Verdict | None:
    """The verdict of a command that was sent before. Whatever it was about may be gone by now."""
    if id is None or id not in view.run.verdicts:
        return None
    return await sending.verdict_of(connection.temporal, reader, view, id)


async def command(
    connection: Connection, run_id: str, name: str, id: str | None = None, **fields: Json
) -> Verdict:
    """Sends a command that the machine can validate by itself."""
    view = await (reader := connection.reader(run_id)).view()
    if verdict := await first_verdict(connection, reader, view, id):
        return verdict
    body = sending.body_of(id, **fields)
    return await sending.deliver(connection.temporal, reader, view, name, body)


async def cancel(
    connection: Connection, run_id: str, id: str | None, preview: str | None, **fields: Json
) -> Verdict:
    view = await (reader := connection.reader(run_id)).view()
    first = await first_verdict(connection, reader, view, id)
    if verdict := first or await against_cancel(view, preview, undo=fields["undo"]):
        return verdict
    body = sending.body_of(id, **fields)
    return await sending.deliver(connection.temporal, reader, view, "cancel", body)


async def decide(
    connection: Connection, run_id: str, name: str, request: str | None, **fields: Json
) -> Verdict:
    view = await (reader := connection.reader(run_id)).view()
    body = sending.body_of(request=request, at_ms=view.at_ms, **fields)
    if (verdict := await first_verdict(connection, reader, view, body["id"])) is None:
        found = [(s, r) for s, r in open_requests(view.run) if request in (None, r.id)]
        if found and sending.foresee(view, name, body).outcome != "refused":
            loc, asked = found[0]
            body["request"] = asked.id  # So that the decision cannot apply to a later request.
            try:
                await _check_decision(view, loc, asked.terms.answer_schema, body)
            except InvalidValue as error:
                return refused(str(error))
        verdict = await sending.deliver(connection.temporal, reader, view, name, body)
    return _in_line(await reader.view(), body["id"]) if verdict.outcome == "pending" else verdict


async def _check_decision(
    view: RunView, loc: Location, answer_schema: Json, body: dict[str, Json]
) -> None:
    if "answer" in body:
        schema_checks.check_answer(body["answer"], answer_schema)
    subject = view.run.graph.nodes[loc.visit.node].subject
    prefix = f"{subject}." if subject else ""
    edit = {prefix + field: value for field, value in body.get("edit", {}).items()}
    await check_changes_at(view, loc, edit, "The edit")


def _in_line(view: RunView, id: str) -> Verdict:
    """The verdict of a decision that was pending, which names the decisions ahead of it."""
    for _, request in open_requests(view.run):
        ids = [ballot.command for ballot in request.ballots]
        if id in ids[1:]:
            ahead = [in_words(ballot.decision) for ballot in request.ballots[: ids.index(id)]]
            more = len(ahead) - _DECISIONS_NAMED
            names = "; ".join(ahead[:_DECISIONS_NAMED] + ([f"and {more} more"] if more > 0 else []))
            reason = (
                f"Ahead of this decision: {names}. It counts only if request {request.id} is "
                "still open once a worker has checked what came first."
            )
            return Verdict(outcome="pending", reason=reason)
    return view.verdict(id) or PENDING


def in_words(decision: Decision) -> str:
    """Such as `ada approved, with the edit {"cents":9000}`. Long values are cut."""
    words = f"{decision.by or 'someone who gave no name'} {decision.outcome}"
    for name, value in {"edit": decision.edit, "answer": decision.answer}.items():
        if value is not None:
            written = to_json(value).decode()
            cut = "..." if len(written) > _VALUE_CHARS else ""
            words += f", with the {name} {written[:_VALUE_CHARS]}{cut}"
    return words


async def send(
    connection: Connection,
    run_id: str,
    message: object,
    *,
    interrupt: bool,
    by: str | None,
    id: str | None,
) -> Verdict:
    value, reader = outgoing(message), connection.reader(run_id)
    view = await reader.view()
    if id not in view.run.verdicts:
        view = await _once_bound(connection, reader, view)
    if verdict := await first_verdict(connection, reader, view, id):
        return verdict
    if misfit := _misfit(view, value):
        return misfit
    check_size(value, "A message")
    if interrupt and view.run.format == 1 and not view.journal.history.closed:
        view = await _once_upgraded(connection, reader, view)
        if view.run.format == 1:
            return refused(
                f"Run {run_id} is in format 1, which cannot be interrupted, and no worker has "
                "upgraded it. See `perdure doctor`, or send the message without interrupting."
            )
    stored = await pack(value, run_id, connection.blobs, most=limits.COMMAND_BYTES - limits.KB)
    body = sending.body_of(id, by=by, message=stored.value, address=stored.address)
    if interrupt:
        body["interrupt"] = True
    if isinstance(message, BaseModel):
        body["type"] = type(message).__name__
    return await sending.deliver(connection.temporal, reader, view, "send", body)


def _misfit(view: RunView, message: Json) -> Verdict | None:
    specs = view.run.manifest.nodes.values() if view.run.manifest else ()
    schemas = [spec.accepts for spec in specs if spec.kind == "receive"]
    try:
        schema_checks.check_any(message, schemas, "The message")
    except InvalidValue as error:
        return refused(f"{error} If another type was just deployed, run `perdure migrate`.")
    return None


async def misfit_once_bound(connection: Connection, run_id: str, message: Json) -> Verdict | None:
    """The refusal that awaits a message which was sent before the run's graph was known."""
    reader = connection.reader(run_id)
    view = await _once_bound(connection, reader, await reader.view())
    if view.run.manifest and all(spec.kind != "receive" for spec in view.run.graph.nodes.values()):
        return refused(f"Run {run_id} takes no messages: its graph has no receive node.")
    return _misfit(view, message)


async def _once_bound(connection: Connection, reader: Reader, view: RunView) -> RunView:
    """Gives a worker a moment to take a new run. Until then, its receive nodes are unknown."""
    if not _binding(view):
        return view
    # A client may lack the permission to list workers, and a listed one may be dead.
    with suppress(PerdureError, TimeoutError):
        if not await workers(connection.temporal, view.journal.history.strategy):
            return view
        async with asyncio.timeout(_BIND_SECONDS):
            while _binding(await reader.next()):
                pass
    return await reader.view()


async def _once_upgraded(connection: Connection, reader: Reader, view: RunView) -> RunView:
    """A run that waits keeps its format until a worker looks at it, so this makes one look."""
    if (manifest := view.run.manifest) is None:
        return view
    body = sending.body_of(version=manifest.version, fingerprint=manifest.fingerprint)
    with suppress(PerdureError, TimeoutError):
        if await workers(connection.temporal, view.journal.history.strategy):
            await sending.signal(connection.temporal, view.journal.run_id, "migrate", body)
            async with asyncio.timeout(_UPGRADE_SECONDS):
                while (run := view.journal.history.fold.run).format == 1 and not (
                    view.journal.history.closed
                    or (body["id"] in run.verdicts and not run.upgrade_due)
                ):
                    view = await reader.next()
    return await reader.view()


def _binding(view: RunView) -> bool:
    run = view.run
    stuck = run.stall or run.run_task.trouble
    return not (run.manifest or run.ending or stuck or view.journal.history.closed)


async def check_changes_at(
    view: RunView, loc: Location, changes: dict[str, Json], what: str
) -> None:
    if changes:
        manifest = view.run.graph
        schema = manifest.graphs[manifest.owner(parent(loc.visit.node))].state
        state = await view.timeline.value(loc.base or loc.state)
        schema_checks.check_changes(state, changes, schema, what)
