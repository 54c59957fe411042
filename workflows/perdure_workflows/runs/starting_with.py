"""Starts a run if need be, and sends it a message either way."""

from contextlib import suppress

from pydantic import BaseModel
from temporalio.api.common.v1 import Priority

from perdure_protocol import limits, schema_checks
from perdure_protocol.commands import addressed
from perdure_protocol.errors import InvalidValue
from perdure_protocol.events import Opening
from perdure_protocol.records import Json
from perdure_store.stored_values import check_size, pack
from perdure_workflows.runs import commanding, sending, starting
from perdure_workflows.runs.connection import Connection
from perdure_workflows.runs.errors import RunExists
from perdure_workflows.runs.outgoing import outgoing
from perdure_workflows.runs.reading import RunView
from perdure_workflows.temporal.requests import RunNotFound


async def start_and_send(
    connection: Connection,
    run_id: str,
    input: starting.Input,
    opening: Opening,
    priority: Priority | None,
    message: object,
    *,
    by: str | None,
    id: str | None,
) -> None:
    """Raises InvalidValue if the message is refused. A new run and its message come as one."""
    id, view = id or sending.new_id(), None
    with suppress(RunNotFound):
        view = await connection.reader(run_id).view()
    if view is None:
        body = await _checked(connection, run_id, input, message, by=by, id=id)
        first = addressed(body, opening.format)
        with suppress(RunExists):  # Its input need not be the same.
            await starting.start(connection, run_id, input, opening, priority, first)
        view = await connection.reader(run_id).view()
        named = input.program is None
        if named and (
            misfit := await commanding.misfit_once_bound(connection, run_id, outgoing(message))
        ):
            raise InvalidValue(
                f"Run {run_id} has started, but will not take the message. {misfit.reason}"
            )
    _require_ours(view, input.strategy, opening.subject)
    verdict = await commanding.send(connection, run_id, message, interrupt=False, by=by, id=id)
    if verdict.outcome == "refused":
        raise InvalidValue(verdict.reason)


async def _checked(
    connection: Connection,
    run_id: str,
    input: starting.Input,
    message: object,
    *,
    by: str | None,
    id: str,
) -> dict[str, Json]:
    check_size(value := outgoing(message), "A message")
    if input.program is not None:
        specs = input.program.manifest.nodes.values()
        if not (schemas := [spec.accepts for spec in specs if spec.kind == "receive"]):
            raise InvalidValue(f"'{input.strategy}' takes no messages: it has no receive node.")
        schema_checks.check_any(value, schemas, "The message")
    stored = await pack(value, run_id, connection.blobs, most=limits.COMMAND_BYTES - limits.KB)
    kind = type(message).__name__ if isinstance(message, BaseModel) else None
    body = sending.body_of(id, by=by, message=stored.value, address=stored.address, type=kind)
    sending.check_command("send", body)
    return body


def _require_ours(view: RunView, strategy: str, subject: str | None) -> None:
    if view.journal.history.strategy != strategy or subject not in (None, view.run.subject):
        raise RunExists(
            f"There already is a run {view.journal.run_id}, of another strategy or about someone "
            "else. Choose another id."
        )
