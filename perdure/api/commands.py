"""The routes that start runs, decide their requests and steer them.

No body has a `by`: who acted is always the name in the credential.
"""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Header, Response
from pydantic import BaseModel, ConfigDict, Field

from perdure.api.access import Approver, Caller, Operator
from perdure.api.backend import Behind, TheRun
from perdure.api.errors import Answer
from perdure.client.run import Run
from perdure_protocol import limits
from perdure_protocol.commands import Name, Text
from perdure_protocol.records import digest
from perdure_protocol.run import Verdict
from perdure_protocol.usage import Budget
from perdure_workflows.runs import commanding, resolving
from perdure_workflows.runs.sending import new_id
from perdure_workflows.runs.views import Status

router = APIRouter(prefix="/api/runs", tags=["Commands"])

Key = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        max_length=256,
        description="A request that is sent again with the same key changes nothing.",
    ),
]
RunId = Annotated[str, Field(min_length=1, max_length=limits.ID_CHARS)]
StrategyName = Annotated[str, Field(max_length=limits.NAME_CHARS, pattern=r"^\w[\w.-]*$")]
Subject = Annotated[str, Field(min_length=1, max_length=limits.ID_CHARS)]
Fields = dict[str, Any]
Labels = dict[str, str | Annotated[int, Field(strict=True)]]


class Body(BaseModel):
    # Otherwise a misspelt `edit` would turn into a plain approval.
    model_config = ConfigDict(extra="forbid")


class Start(Body):
    strategy: StrategyName
    input: Fields
    id: RunId | None = None
    pinned: bool = False
    budget: Budget | None = None
    subject: Subject | None = None
    """The person whom the run is about, for memory and for erasure."""
    labels: Labels | None = None
    priority: Annotated[int, Field(ge=1, le=5, strict=True)] | None = None
    """When workers are busy, 1 goes first and 5 last. By default 3."""
    fairness_key: str | None = None
    send: Any = None
    """A message for the run, new or not. `input` then counts only for a new one."""


class Reject(Body):
    request: Name
    """The id of the request that the person saw."""
    comment: Text | None = None


class Approve(Reject):
    edit: Fields | None = None
    answer: Any = None


class Send(Body):
    message: Any
    interrupt: bool = False


class Cancel(Body):
    undo: bool = False
    reason: Text | None = None


class BoundCancel(Cancel):
    preview: Name | None = None
    """A preview's `token`, or with `undo` its `undo_token`. It is refused if that is stale."""


class Resume(Body):
    seen: Name | None = None
    """From the overview. It is refused if something else holds the run up by now."""


class Resolve(Body):
    done: bool
    effect: Text | None = None
    set: Fields | None = None
    attempt: Name | None = None
    """From the status's `unresolved`. It is refused unless that very attempt still waits."""


class Point(Body):
    to: Annotated[int, Field(ge=0, strict=True)] | Name
    set: Fields | None = None
    keep: list[Name] = []
    repeat: list[Name] = []


class RollBack(Point):
    preview: Name | None = None
    """The `token` of a preview. It is refused if the run has changed since."""


class Fork(Point):
    id: RunId


class Limits(Budget):
    model_config = ConfigDict(defer_build=False)  # FastAPI warns of a body that is built late.


class Refusal(Verdict):
    detail: str


def command_id(caller: Caller, key: str | None, *scope: str) -> str | None:
    """Derives a command id from a key and its caller, so no caller gets another's verdict."""
    return digest(caller.name, key, *scope) if key else None


class _Sending:
    """One command on its way to a run."""

    def __init__(self, run: Run[Any], caller: Caller, key: str | None, *scope: str) -> None:
        self._run, self._caller = run, caller
        self._id = command_id(caller, key, *scope) or new_id()

    async def by(self, method: Callable[..., Awaitable[Verdict]], **fields: Any) -> Answer:
        verdict = await method(**fields, by=self._caller.name, command_id=self._id)
        if verdict.outcome == "refused":
            return Answer({**verdict.model_dump(), "detail": verdict.reason}, 409)
        if verdict.accepted:
            return Answer(verdict.model_dump())
        place = f"/api/runs/{quote(self._run.id, safe='')}/verdicts/{self._id}"
        return Answer(verdict.model_dump(), 202, {"Location": place})


_VERDICT: dict[str, Any] = {
    "response_model": Verdict,
    "responses": {
        202: {"model": Verdict, "description": "Delivered. Only a worker can settle it."},
        409: {"model": Refusal, "description": "Refused. Nothing has changed."},
    },
}


@router.post("", status_code=201)
async def start(
    body: Start, backend: Behind, caller: Operator, response: Response, key: Key = None
) -> Status:
    """Needs no worker. The same id or key and input is one run; another input is a 409."""
    run_id = body.id or (key and f"{body.strategy}-{command_id(caller, key)}") or None
    strategy: Any = backend.strategy(body.strategy)
    sends = body.send is not None
    run: Run[Any] = await backend.client.start(
        strategy,
        body.input,
        id=run_id,
        pinned=body.pinned,
        budget=body.budget,
        subject=body.subject,
        labels=body.labels,
        priority=body.priority,
        fairness_key=body.fairness_key,
        send=body.send,
        by=caller.name if sends else None,
        command_id=command_id(caller, key, "send") if sends else None,
    )
    response.headers["Location"] = f"/api/runs/{quote(run.id, safe='')}"
    return await run.status()


@router.post("/{id}/approve", **_VERDICT)
async def approve(caller: Approver, run: TheRun, body: Approve, key: Key = None) -> Answer:
    """The first valid decision wins, and a later one is told who decided."""
    sending = _Sending(run, caller, key, "approve", body.request)
    return await sending.by(run.approve, **dict(body))


@router.post("/{id}/reject", **_VERDICT)
async def reject(caller: Approver, run: TheRun, body: Reject, key: Key = None) -> Answer:
    return await _Sending(run, caller, key, "reject", body.request).by(run.reject, **dict(body))


@router.post("/{id}/send", **_VERDICT)
async def send(caller: Operator, run: TheRun, body: Send, key: Key = None) -> Answer:
    """Queues a message until a receive node takes it. One that fits none is refused."""
    return await _Sending(run, caller, key, "send").by(run.send, **dict(body))


@router.post("/{id}/pause", **_VERDICT)
async def pause(caller: Operator, run: TheRun, key: Key = None) -> Answer:
    return await _Sending(run, caller, key, "pause").by(run.pause)


@router.post("/{id}/resume", **_VERDICT)
async def resume(
    caller: Operator, run: TheRun, body: Resume | None = None, key: Key = None
) -> Answer:
    """Goes on from a pause, and gives whatever is blocked a fresh set of tries."""

    async def send(by: str, command_id: str) -> Verdict:
        seen = body.seen if body else None
        return await resolving.resume(run._connection, run.id, by=by, id=command_id, seen=seen)

    return await _Sending(run, caller, key, "resume").by(send)


@router.post("/{id}/cancel", **_VERDICT)
async def cancel(
    caller: Operator, run: TheRun, body: BoundCancel | None = None, key: Key = None
) -> Answer:
    """With `undo`, first takes back each effect that has an undo."""

    async def send(command_id: str, **fields: Any) -> Verdict:
        return await commanding.cancel(run._connection, run.id, command_id, **fields)

    return await _Sending(run, caller, key, "cancel").by(send, **dict(body or BoundCancel()))


@router.post("/{id}/budget", **_VERDICT)
async def set_budget(caller: Operator, run: TheRun, body: Limits, key: Key = None) -> Answer:
    """Replaces the limits that the body sets, and leaves the others."""
    return await _Sending(run, caller, key, "budget").by(run.set_budget, budget=body)


@router.post("/{id}/resolve", **_VERDICT)
async def resolve(caller: Operator, run: TheRun, body: Resolve, key: Key = None) -> Answer:
    """Says whether an effect or undo in doubt happened. If it did not, it is tried once more."""
    return await _Sending(run, caller, key, "resolve").by(run.resolve, **dict(body))


@router.post("/{id}/rollback", **_VERDICT)
async def rollback(caller: Operator, run: TheRun, body: RollBack, key: Key = None) -> Answer:
    """Undoes the effects on the way back, newest first, and goes on from there."""
    return await _Sending(run, caller, key, "rollback").by(run.rollback, **dict(body))


@router.post("/{id}/fork", status_code=201)
async def fork(caller: Operator, run: TheRun, body: Fork) -> Status:
    """Starts another run, paused, from a point in this one's past."""
    return await (await run.fork(**dict(body))).status()
