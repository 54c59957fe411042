"""The commands that people send to a run. Each is a Temporal signal with one JSON object.

An unknown key is an error, so that a misspelt `edit` cannot turn into a plain yes. Besides its
fields, a command may name the `format` that it was written for.
"""

from functools import cache
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, ValidationError, create_model

from perdure_protocol import format1_rules, limits
from perdure_protocol.errors import InvalidValue
from perdure_protocol.events import Signaled
from perdure_protocol.records import Json, Record, deeper_than, explain
from perdure_protocol.usage import Budget

Name = Annotated[str, Field(min_length=1, max_length=256)]
Text = Annotated[str, Field(max_length=4_000)]
_YEAR_9000_MS = 221_845_392_000_000


class Command(Record):
    model_config = ConfigDict(extra="forbid")

    id: Name | None = None
    """Sending a command with the same id again changes nothing."""
    by: Name | None = None


class Reject(Command):
    request: Name | None = None
    comment: Text | None = None
    at_ms: Annotated[int, Field(ge=0, le=_YEAR_9000_MS)] | None = None
    """When the person decided. Defaults to the time at which a worker first sees the command."""


class Approve(Reject):
    edit: dict[str, Json] | None = None
    answer: Json = None
    validated: bool = False
    """The answer was given as a model, so its validators have run."""
    built: list[Name] = []
    """The classes of the models that the edit was given as."""


class Send(Command):
    message: Json = None
    address: Name | None = None
    type: Name | None = None
    """The name of the message's class, if the sender gave an instance."""
    interrupt: bool = False


class Pause(Command):
    pass


class Resume(Command):
    pass


class Cancel(Command):
    undo: bool = False
    reason: Text | None = None
    from_parent: Literal["hold", "cancel"] | None = None
    """See `CancelChild`. Neither changes a run that is ending already."""


class Resolve(Command):
    outcome: Literal["done", "retry"]
    key: Name
    attempt: int
    set: dict[str, Json] = {}
    built: list[Name] = []


class RollBack(Command):
    to: Annotated[int, Field(ge=0)]
    intents: int
    set: dict[str, Json] = {}
    built: list[Name] = []
    keep: list[Name] = []
    repeat: list[Name] = []


class MigrateNow(Command):
    version: int
    fingerprint: Name
    unpin: bool = False


class SetBudget(Command):
    budget: Budget


SIGNALS: dict[str, type[Command]] = {
    "approve": Approve,
    "reject": Reject,
    "send": Send,
    "pause": Pause,
    "resume": Resume,
    "cancel": Cancel,
    "resolve": Resolve,
    "rollback": RollBack,
    "migrate": MigrateNow,
    "budget": SetBudget,
}


def addressed(body: dict[str, Json], format: int) -> dict[str, Json]:
    """Returns the command's body as it must be sent to a run in `format`."""
    return format1_rules.addressed(body) if format == 1 else body | {"format": format}


def parse(signal: Signaled, format: int) -> Command:
    """Validates a signal as a command to a run in `format`."""
    if signal.name not in SIGNALS:
        raise InvalidValue(f"There is no such signal. The signals are: {', '.join(SIGNALS)}.")
    if signal.problem:
        raise InvalidValue(signal.problem)
    if signal.size > limits.COMMAND_BYTES or deeper_than(signal.body, limits.JSON_DEPTH):
        raise InvalidValue(
            f"A command holds at most {limits.COMMAND_BYTES // limits.KB} KB, nested at most "
            f"{limits.JSON_DEPTH} deep. With PERDURE_STORE set, a message may be larger."
        )
    body = {} if signal.body is None else signal.body
    fields = format1_rules.command_fields(body) if format == 1 else _fields(body, format)
    try:
        if format == 1:
            _in_format1(SIGNALS[signal.name]).model_validate(fields)
        return SIGNALS[signal.name].model_validate(fields)
    except ValidationError as error:
        raise InvalidValue(f"The command is malformed: {explain(error)[:500]}.") from None


@cache
def _in_format1(command: type[Command]) -> type[Command]:
    """The command without its newer fields, which format 1 refuses like any other unknown key."""
    fields: dict[str, Any] = {
        name: (field.annotation, field)
        for name, field in command.model_fields.items()
        if name not in format1_rules.NEWER_KEYS
    }
    return create_model(command.__name__, __base__=Command, **fields)


def _fields(body: Json, format: int) -> Json:
    """Strips the `format` key. Refuses a newer format, whose meaning these rules may not know."""
    if not isinstance(body, dict):
        return body
    written = body.get("format", format)
    if type(written) is not int or not 1 <= written <= format:
        raise InvalidValue(
            f"The run is in format {format}, and takes no command of format {str(written)[:20]}. "
            "Send it with the Perdure that its workers have."
        )
    return {key: value for key, value in body.items() if key != "format"}
