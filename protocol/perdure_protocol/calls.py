"""Converts the arguments and the end of someone else's activity, for the workflow and the fold."""

from pydantic_core import from_json
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError, FailureError

from perdure_protocol import limits, wire
from perdure_protocol.events import JobEnded
from perdure_protocol.jobs import Call, Job
from perdure_protocol.position import CallEnd, NodeError
from perdure_protocol.records import deeper_than
from perdure_protocol.results import Called, Report

PREFIX = "call-"
"""Begins the id of such an activity. That of any other job is its number alone."""
_JSON = (b"json/plain", b"json/protobuf")


def activity_id(job: Job) -> str:
    return f"{PREFIX if isinstance(job.task, Call) else ''}{job.number}"


def job_number(activity_id: str) -> int:
    return int(activity_id.removeprefix(PREFIX))


def arguments(call: Call) -> list[RawValue]:
    encoded = [wire.encode(value) for value in call.arguments]
    for each in () if call.activity.encrypt else encoded:
        each.payload.metadata[wire.PLAIN] = b""
    return encoded


def completed(job: int, payload: Payload) -> JobEnded:
    """An activity that returns nothing has no payload in some SDKs, and a null one in others."""
    if payload.metadata.get("encoding", b"binary/null") == b"binary/null":
        return _ended(job, CallEnd())
    return _ended(job, _read(payload), len(payload.data))


def _read(payload: Payload) -> CallEnd:
    if len(payload.data) > limits.PAYLOAD_BYTES:
        return CallEnd(unreadable=f"it is over {limits.PAYLOAD_BYTES // limits.MB} MB")
    try:
        if payload.metadata["encoding"] in _JSON:
            value = from_json(payload.data)
            if not deeper_than(value, limits.JSON_DEPTH):
                return CallEnd(value=value)
    except ValueError:
        pass
    return CallEnd(unreadable=f"it is not JSON, or is nested over {limits.JSON_DEPTH} deep")


def failed(job: int, cause: BaseException | None) -> JobEnded:
    if wire.was_recalled(cause):
        return wire.failed(job, cause)
    own = cause if isinstance(cause, ApplicationError) else None
    kind = (own and own.type) or type(cause).__name__
    message = cause.message if isinstance(cause, FailureError) else ""
    error = NodeError(
        node="", type=kind[: limits.NAME_CHARS], message=message[: limits.ERROR_CHARS]
    )
    return _ended(job, CallEnd(error=error, final=bool(own and own.non_retryable)))


def _ended(job: int, end: CallEnd, size: int = 0) -> JobEnded:
    return JobEnded(job=job, report=Report(format=2, result=Called(end=end)), size=size)
