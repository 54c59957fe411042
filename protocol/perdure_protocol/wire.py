"""Temporal's payloads and failures as the machine's events, for the workflow and the fold alike.

Payloads are written here and passed as raw values, because the SDK's converter sorts the keys of
a dict, and a user's state must come back in the order it had.
"""

import re
from collections.abc import Sequence

from pydantic import ValidationError
from pydantic_core import from_json, to_json
from temporalio.api.common.v1 import Payload
from temporalio.api.history.v1 import MarkerRecordedEventAttributes
from temporalio.common import RawValue, SearchAttributeKey
from temporalio.exceptions import ApplicationError, TimeoutError

from perdure_protocol.errors import InvalidValue
from perdure_protocol.events import JobEnded, Opening, Signaled, Started
from perdure_protocol.formats import R, check_format, format_of, read
from perdure_protocol.limits import EVENT_BYTES
from perdure_protocol.records import Json, explain
from perdure_protocol.results import BEGAN, Interrupted, Report

MEMO = "perdure"
STARTED = "perdure-started"
"""In the memo of an execution that is not its run's first: when the run began, in milliseconds."""
STATUS = SearchAttributeKey.for_keyword("PerdureStatus")
VERSION = SearchAttributeKey.for_int("PerdureVersion")
ASKING = SearchAttributeKey.for_bool("PerdureAsking")
LARGE = "perdure-large"
"""Marks a payload that the codec must put in the store, and names the run that keeps it there."""
PARTIAL_RESULT = "checkpoint"
CANCEL_REQUEST = Signaled(name="cancel", body={"reason": "Canceled through Temporal."})
_UPGRADE_PATCH = re.compile(rb'"perdure-format-(\d+)-')


def encode(value: Json, *, owner: str | None = None) -> RawValue:
    """`owner` is the run that keeps the value, should it be too large for Temporal."""
    return wrap(to_json(value), owner)


def wrap(data: bytes, owner: str | None) -> RawValue:
    marks = {LARGE: owner.encode()} if owner and len(data) > EVENT_BYTES else {}
    return RawValue(Payload(metadata={"encoding": b"json/plain", **marks}, data=data))


def heartbeat(mark: str | Report | None) -> list[str]:
    """The details of a heartbeat. A report goes as text, which no converter rearranges."""
    if isinstance(mark, Report):
        return [PARTIAL_RESULT, to_json(mark.to_json()).decode()]
    return [mark] if mark else []


def decode(payload: Payload) -> Json:
    encoding = payload.metadata.get("encoding")
    if encoding == b"binary/null":
        return None
    if encoding != b"json/plain":
        raise InvalidValue("Its argument is not JSON.")
    try:
        return from_json(payload.data)
    except ValueError as error:
        raise InvalidValue(f"Its argument is not valid JSON: {error}.") from None


def upgrade_patch(format: int, task: int) -> str:
    """The id of the Temporal patch by which a worker asks a run to rise to a format."""
    return f"perdure-format-{format}-{task}"


def upgrade_in(marker: MarkerRecordedEventAttributes) -> int:
    """The format that a marker in history asks for, or 0."""
    payloads = (payload for each in marker.details.values() for payload in each.payloads)
    found = next(filter(None, (_UPGRADE_PATCH.search(each.data) for each in payloads)), None)
    check_format(format := int(found[1]) if found else 0, "The run")
    return format


def started(payloads: Sequence[Payload]) -> Started:
    """A start that names no format is in format 1, as those in the oldest histories are."""
    size = sum(len(payload.data) for payload in payloads)
    opening = Opening(format=1)
    try:
        given = [decode(payload) for payload in payloads]
        if len(given) > 1:
            opening = _own(Opening, given[1])
    except InvalidValue as error:
        return Started(opening=opening, problem=f"The run could not start. {error}")
    except ValidationError as error:
        problem = f"A run takes one argument, its state. The second is not valid: {explain(error)}."
        return Started(opening=opening, problem=problem)
    check_format(opening.format, "The run")
    return Started(input=given[0] if given else {}, opening=opening, size=size)


def _own(cls: type[R], value: Json) -> R:
    """Raises ValidationError for a person's mistake. Only Perdure writes a format above 1."""
    return read(cls, value, "The run") if format_of(value) > 1 else cls.model_validate(value)


def signaled(name: str, payloads: Sequence[Payload]) -> Signaled:
    if len(payloads) > 1:
        return Signaled(name=name, problem="A signal takes one argument, a JSON object.")
    try:
        body = decode(payloads[0]) if payloads else None
    except InvalidValue as error:
        return Signaled(name=name, problem=str(error))
    return Signaled(name=name, body=body, size=sum(len(payload.data) for payload in payloads))


def job_ended(job: int, payload: Payload) -> JobEnded:
    """Raises Unavailable for a result that takes a newer Perdure to read."""
    try:
        given = decode(payload)
        return JobEnded(job=job, report=_own(Report, given), size=len(payload.data))
    except (InvalidValue, ValidationError):  # Someone completed the activity by hand.
        return failed(job, None)


def failed(job: int, cause: BaseException | None) -> JobEnded:
    """An activity that ended with no report. Only a timeout shows how far it had come."""
    if isinstance(cause, TimeoutError):
        details = map(str, cause.last_heartbeat_details)
        if (mark := next(details, None)) == PARTIAL_RESULT:
            saved = job_ended(job, wrap(next(details, "").encode(), None).payload)
            return saved.model_copy(update={"lost": True})
        result = Interrupted(reason="its worker was lost", mark=mark, crashed=True)
    elif isinstance(cause, ApplicationError) and cause.message == "Failed decoding arguments":
        result = Interrupted(reason="its worker could not read the job; check PERDURE_KEYS there")
    else:
        result = Interrupted(reason="its worker gave no answer", mark=BEGAN, crashed=True)
    return JobEnded(job=job, report=Report(result=result, format=1), lost=True)
