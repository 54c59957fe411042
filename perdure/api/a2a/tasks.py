"""Presents a run as an A2A task. Nothing is stored: the task's id is the run's id."""

from datetime import datetime

from a2a.types import Artifact, Message, Part, Role, Task, TaskState, TaskStatus
from google.protobuf.json_format import ParseDict
from google.protobuf.struct_pb2 import Value
from pydantic_core import from_json, to_json

from perdure.api.overview import Overview
from perdure_protocol.decisions import ApprovalRequest
from perdure_protocol.records import Json, digest
from perdure_workflows.runs.commanding import in_words
from perdure_workflows.runs.views import Status

# A paused or blocked run is not over, and waits for a person, so a client must not wait on it.
STATES = {
    "working": TaskState.TASK_STATE_WORKING,
    "waiting": TaskState.TASK_STATE_INPUT_REQUIRED,
    "paused": TaskState.TASK_STATE_INPUT_REQUIRED,
    "blocked": TaskState.TASK_STATE_INPUT_REQUIRED,
    "completed": TaskState.TASK_STATE_COMPLETED,
    "rejected": TaskState.TASK_STATE_REJECTED,
    "failed": TaskState.TASK_STATE_FAILED,
    "canceled": TaskState.TASK_STATE_CANCELED,
}

_ROLES = {"user": Role.ROLE_USER, "assistant": Role.ROLE_AGENT}
_HISTORY = 100


def task_id(strategy: str, context: str, name: str) -> str:
    """Puts the caller's context in the id, since the id is all that Temporal can search by."""
    return f"{context}~{name}" if context else f"{strategy}-{name}"


def context_of(run_id: str) -> str:
    return run_id.rpartition("~")[0] or run_id


def task_of(seen: Overview) -> Task:
    status, turns = seen.status, _conversation(seen.state)
    reply = turns[-1][2] if turns and turns[-1][1] == Role.ROLE_AGENT else None
    said = [Part(text=reply)] if reply else []
    result = Artifact(artifact_id="result", name="result", parts=[*said, _data(seen.state)])
    return Task(
        id=status.id,
        context_id=context_of(status.id),
        status=status_of(status, seen.updated_at, reply),
        artifacts=[result] if status.status == "completed" else [],
        history=[
            _message(status.id, f"turn-{index}", [Part(text=text)], role)
            for index, role, text in turns[-_HISTORY:]
        ],
    )


def unknown_task(run_id: str, reason: str) -> Task:
    """For a run that is listed and cannot be read."""
    why = _message(run_id, "unreadable", [Part(text=reason)], Role.ROLE_AGENT)
    return Task(id=run_id, context_id=context_of(run_id), status=TaskStatus(message=why))


def status_of(status: Status, at: datetime | None, reply: str | None = None) -> TaskStatus:
    """The task's status. Its message holds readable text, and the run's full status as data."""
    words = status.reason
    if status.approvals:
        lines = [line for request in status.approvals for line in _request_lines(request)]
        undecided = any(not request.pending for request in status.approvals)
        last = "Answer 'approve' or 'reject'." if undecided else status.reason
        words = "\n".join(filter(None, [*lines, last]))
    elif status.status == "waiting":
        words = status.reason or reply or "It waits for a message."
    elif status.status == "paused":
        words = "It is paused. An operator can resume it."
    parts = [*([Part(text=words)] if words else []), _data(status.model_dump())]
    untaken = status.status == "working" and status.version is None
    told = TaskStatus(
        state=TaskState.TASK_STATE_SUBMITTED if untaken else STATES[status.status],
        message=_message(status.id, digest(status.model_dump_json()), parts, Role.ROLE_AGENT),
    )
    if at is not None:
        told.timestamp.FromDatetime(at)
    return told


def _request_lines(request: ApprovalRequest) -> list[str]:
    lines = [f"{request.question} {to_json(request.shown).decode()} (request {request.id})"]
    if request.pending:
        lines.append("Pending, in the order in which a worker checks them. It may refuse any:")
    return [*lines, *(f"- {in_words(decision)}" for decision in request.pending)]


def _message(run_id: str, name: str, parts: list[Part], role: Role) -> Message:
    return Message(
        message_id=digest(run_id, name),
        task_id=run_id,
        context_id=context_of(run_id),
        role=role,
        parts=parts,
    )


def _data(value: Json) -> Part:
    return Part(data=ParseDict(from_json(to_json(value, inf_nan_mode="strings")), Value()))


def _conversation(state: Json) -> list[tuple[int, Role, str]]:
    """What the user and the agent said, from the first field that holds a conversation."""
    for value in state.values() if isinstance(state, dict) else ():
        listed = value if isinstance(value, list) else []
        if listed and all(map(_is_message, listed)):
            return [
                (index, _ROLES[m["role"]], m["content"])
                for index, m in enumerate(listed)
                if m["role"] in _ROLES and m.get("content") and isinstance(m["content"], str)
            ]
    return []


def _is_message(value: Json) -> bool:
    """A person in a list of staff has a role too."""
    has_role = isinstance(value, dict) and isinstance(value.get("role"), str)
    return has_role and ("content" in value or "tool_calls" in value)
