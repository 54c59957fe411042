"""Converts Temporal's payloads and failures to machine events, for the workflow and the fold.

Payloads are encoded here, because the SDK's converter sorts dict keys and a state must keep order.
"""

import re
from collections.abc import Sequence
from contextlib import suppress

from pydantic import ValidationError
from pydantic_core import from_json, to_json
from temporalio.api.common.v1 import Payload
from temporalio.api.history.v1 import MarkerRecordedEventAttributes
from temporalio.common import RawValue, SearchAttributeKey
from temporalio.exceptions import ApplicationError, CancelledError, TimeoutError, TimeoutType

from perdure_protocol.errors import InvalidValue
from perdure_protocol.events import JobEnded, Notified, Opening, ReportedLate, Signaled, Started
from perdure_protocol.formats import R, check_format, format_of, read
from perdure_protocol.limits import EVENT_BYTES
from perdure_protocol.outbox import Notice
from perdure_protocol.records import Json, explain
from perdure_protocol.results import BEGAN, Interrupted, LateResult, Recalled, Report

MEMO = "perdure"
STARTED = "perdure-started"
"""The memo key for the run's start time in milliseconds. Set on each execution after the first."""
STATUS = SearchAttributeKey.for_keyword("PerdureStatus")
VERSION = SearchAttributeKey.for_int("PerdureVersion")
ASKING = SearchAttributeKey.for_bool("PerdureAsking")
LABELS = SearchAttributeKey.for_keyword_list("PerdureLabels")
LARGE = "perdure-large"
"""Metadata key of a payload that the codec must put in the store. Its value is the owning run."""
EXECUTION = "perdure-execution"
"""Metadata key of a job. Its value is the execution that scheduled it, which a reset changes."""
LATE = "perdure.late"
"""The name of the signal that carries a `LateResult`."""
NOTICE = "perdure.notice"
"""The name of the signal that carries a `Notice`."""
PLAIN = "perdure-plain"
"""Metadata key of a payload that is not to be encrypted, since its reader has no keys."""
NOT_STARTED = "ACTIVITY_ID_NOT_STARTED"
PARTIAL_RESULT = "checkpoint"
CANCEL_REQUEST = Signaled(name="cancel", body={"reason": "Canceled through Temporal."})
_UPGRADE_PATCH = re.compile(rb'"perdure-format-(\d+)-')


def encode(value: Json, *, owner: str | None = None) -> RawValue:
    """`owner` is the run that will own the value in the store, if it is too large for Temporal."""
    return wrap(to_json(value), owner)


def wrap(data: bytes, owner: str | None) -> RawValue:
    marks = {LARGE: owner.encode()} if owner and len(data) > EVENT_BYTES else {}
    return RawValue(Payload(metadata={"encoding": b"json/plain", **marks}, data=data))


def job(data: bytes, run_id: str, execution: str) -> RawValue:
    wrapped = wrap(data, run_id)
    wrapped.payload.metadata[EXECUTION] = execution.encode()
    return wrapped


def heartbeat(mark: str | Report | None) -> list[str]:
    """A heartbeat's details. A partial result goes as text, so no converter reorders its keys."""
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
    """The id of the Temporal patch by which a worker asks to upgrade a run to `format`."""
    return f"perdure-format-{format}-{task}"


def upgrade_in(marker: MarkerRecordedEventAttributes) -> int:
    """The format that a marker in history asks for, or 0."""
    payloads = (payload for each in marker.details.values() for payload in each.payloads)
    found = next(filter(None, (_UPGRADE_PATCH.search(each.data) for each in payloads)), None)
    check_format(format := int(found[1]) if found else 0, "The run")
    return format


def started(payloads: Sequence[Payload]) -> Started:
    """Parses a workflow's arguments. With no format given, as in the oldest histories, it is 1."""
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
    """Raises ValidationError if a person may have written `value`. Above format 1, Perdure did."""
    return read(cls, value, "The run") if format_of(value) > 1 else cls.model_validate(value)


def signaled(name: str, payloads: Sequence[Payload]) -> Signaled | ReportedLate | Notified:
    if len(payloads) > 1:
        return Signaled(name=name, problem="A signal takes one argument, a JSON object.")
    try:
        body = decode(payloads[0]) if payloads else None
    except InvalidValue as error:
        return Signaled(name=name, problem=str(error))
    size = sum(len(payload.data) for payload in payloads)
    if name == LATE and isinstance(body, dict) and format_of(body.get("report")) > 1:
        with suppress(ValidationError):  # Then no worker wrote it, and it is refused as a command.
            check_format(format_of(body["report"]), "The run")
            return ReportedLate(late=LateResult.model_validate(body), size=size)
    if name == NOTICE and format_of(body) > 1:
        with suppress(ValidationError):
            check_format(format_of(body), "The run")
            return Notified(notice=Notice.model_validate(body), size=size)
    return Signaled(name=name, body=body, size=size)


def job_ended(job: int, payload: Payload) -> JobEnded:
    """Raises Unavailable for a result that only a newer Perdure can read."""
    try:
        given = decode(payload)
        return JobEnded(job=job, report=_own(Report, given), size=len(payload.data))
    except (InvalidValue, ValidationError):  # Someone completed the activity by hand.
        return failed(job, None)


def was_recalled(cause: BaseException | None) -> bool:
    """Whether the server says that it has dropped an activity which no worker had taken."""
    if isinstance(cause, TimeoutError):
        return cause.type == TimeoutType.SCHEDULE_TO_START
    return isinstance(cause, CancelledError) and [*cause.details] == [NOT_STARTED]


def failed(job: int, cause: BaseException | None) -> JobEnded:
    """The event for an activity that ended with no report. Only a timeout shows how far it got."""
    if was_recalled(cause):
        return JobEnded(job=job, report=Report(result=Recalled(), format=1, untried=True))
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
