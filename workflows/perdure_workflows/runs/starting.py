"""Starts a run from its input. It needs no `Client`, so a worker can start runs too."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ValidationError
from temporalio.api.common.v1 import Priority

from perdure_protocol import limits
from perdure_protocol.errors import InvalidValue, PerdureError
from perdure_protocol.events import Opening
from perdure_protocol.labels import LabelValues, checked_labels
from perdure_protocol.records import Json, deeper_than, digest, explain
from perdure_protocol.unicode_text import check_text
from perdure_protocol.usage import Budget
from perdure_protocol.waitlists import Ticket, key_text
from perdure_store.stored_values import check_size, pack
from perdure_strategies.memory import checked_subject
from perdure_workflows.runs import sending, subjects
from perdure_workflows.runs.connection import Connection
from perdure_workflows.runs.errors import RunExists
from perdure_workflows.runs.inputs import as_json, can_recheck, checked_id, validated
from perdure_workflows.waitlists import letters, names, registration

if TYPE_CHECKING:
    from perdure_strategies.graph.program import Program


logger = logging.getLogger("perdure.client")


@dataclass(frozen=True)
class Input:
    """A run's first state, checked as far as the caller can."""

    strategy: str
    value: Json
    program: "Program | None" = None
    """What validated it. None if the caller has only the strategy's name."""
    written: str | None = None
    """A digest of the dict that the caller gave."""


def checked_input(strategy: "Program | str", input: BaseModel | Mapping[str, Any]) -> Input:
    if isinstance(strategy, str):
        check_text(strategy, "The strategy's name")
        checked = Input(strategy, as_json(input))
    else:
        try:
            value = validated(strategy, input)
            written = digest(as_json(input)) if isinstance(input, Mapping) else None
            checked = Input(strategy.manifest.name, value, strategy, written)
        except ValueError:  # Pydantic cannot write the instance, and `as_json` says why.
            as_json(input)
            raise
    if deeper_than(checked.value, limits.JSON_DEPTH):
        raise InvalidValue(f"An input may be nested at most {limits.JSON_DEPTH} deep.")
    check_size(checked.value, "An input")
    return checked


async def opening_for(
    connection: Connection,
    input: Input,
    *,
    pinned: bool = False,
    budget: Budget | None = None,
    subject: str | None = None,
    labels: LabelValues | None = None,
) -> Opening:
    """The opening of a new run, in a format that the strategy's workers read."""
    opening = Opening(
        format=await connection.format_for(input.strategy),
        pinned=pinned,
        budget=_checked_budget(budget),
        subject=checked_subject(subject),
        origin=digest(input.value),
        labels=checked_labels({} if labels is None else labels),
    )
    if opening.labels:
        connection.require_format(2, "A label")
    if opening.labels and opening.format == 1:
        logger.warning(
            "An older Perdure's worker serves '%s', and may drop labels.", input.strategy
        )
    if input.program is not None:
        opening.versions = input.program.manifest.versions
        opening.final = opening.format > 1 and not can_recheck(input.program, input.value)
    if opening.format > 1 and input.written != opening.origin:
        opening.written = input.written
    return opening


def _checked_budget(budget: object) -> Budget | None:
    try:
        return None if budget is None else Budget.model_validate(budget)
    except ValidationError as error:
        raise InvalidValue(f"budget= takes a Budget: {explain(error)}.") from None


def id_for(strategy: str, id: str | None) -> str:
    return checked_id(f"{strategy}-{sending.new_id()[:10]}" if id is None else id)


async def start(
    connection: Connection,
    run_id: str,
    input: Input,
    opening: Opening,
    priority: Priority | None = None,
    message: Json = None,
) -> bool:
    """Returns False if this very run was there already. Raises RunExists if another has its id."""
    temporal, blobs = connection.temporal, connection.blobs
    note = await subjects.note(blobs, opening.subject, run_id)
    stored = await pack(input.value, run_id, blobs, most=limits.PAYLOAD_BYTES - limits.KB)
    ticket = await _ticket(connection, run_id, input) if opening.format > 1 else None
    opening = opening.model_copy(update={"address": stored.address, "ticket": ticket})
    name, value = input.strategy, stored.value
    if not await sending.start(temporal, name, run_id, value, opening, priority, message=message):
        await _require_same(connection, run_id, input.strategy, opening)
        return False
    if note is not None:
        from perdure_workflows.runs import erasing  # Lazy, for a quick start.

        await erasing.confirm_noted(temporal, blobs, note)
    if ticket is not None:
        # The run takes this place too, but by then a later run might have had its turn.
        with suppress(PerdureError):
            enter = await letters.entering(
                temporal, run_id, ticket.id, exclusive=True, skip_settling=True
            )
            await letters.send(temporal, ticket.waitlist, enter)
    return True


async def _ticket(connection: Connection, run_id: str, input: Input) -> Ticket | None:
    """The run's place in line, if its strategy is `exclusive=` and the caller has it."""
    program, temporal = input.program, connection.temporal
    if program is None or (exclusive := program.graphs[""]._exclusive) is None:
        return None
    try:
        key = key_text(exclusive(program.models[""].load(input.value)))
    except Exception as error:
        cause = error if isinstance(error, InvalidValue) else f"{type(error).__name__}: {error}."
        raise InvalidValue(f"exclusive= of '{input.strategy}' gives no key. {cause}") from None
    salt = await registration.salt_of(temporal, program.manifest)
    waitlist = names.waitlist(input.strategy, salt, key, exclusive=True)
    waiters = (await letters.read(temporal, waitlist, connection.clock())).waitlist.waiters.values()
    if len(waiters) >= limits.WAITERS_PER_KEY and all(each.run != run_id for each in waiters):
        raise InvalidValue(
            f"{len(waiters)} runs wait for the key {key!r} already, which is the limit. Start "
            "this one once some have ended."
        )
    return Ticket(id=sending.new_id(), waitlist=waitlist, key=key)


async def _require_same(
    connection: Connection, run_id: str, strategy: str, opening: Opening
) -> None:
    view = await connection.reader(run_id).view()
    run, written = view.run, opening.origin if opening.versions is None else opening.written
    if (view.journal.history.strategy, run.subject) != (strategy, opening.subject):
        raise RunExists(
            f"There already is a run {run_id}, of another strategy or about someone else. Choose "
            "another id."
        )
    if run.origin != opening.origin and (written is None or run.written != written):
        raise RunExists(
            f"There already is a run {run_id}, with another input. If you meant that run, leave "
            "out what differs each time, such as a new UUID, and give the rest as a dict. For a "
            "second run, choose another id."
        )
