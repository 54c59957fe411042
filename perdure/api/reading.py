"""The routes that read runs."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import replace
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Header, Query, Response
from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json
from sse_starlette import EventSourceResponse, ServerSentEvent

from perdure.api import overview, pages
from perdure.api.access import OPERATE, VIEW, Viewer
from perdure.api.backend import Behind, TheRun, within
from perdure.api.errors import Answer
from perdure.client.run import Run
from perdure.client.selection import selection
from perdure_protocol import limits
from perdure_protocol.errors import InvalidValue, PerdureError
from perdure_protocol.statuses import State
from perdure_workflows.runs.streaming import LogEvent
from perdure_workflows.runs.views import Effect, LogEntry, RollbackPlan, RunSummary, Status

router = APIRouter(prefix="/api", tags=["Reading"], dependencies=[VIEW])

_PRINTABLE = r"^[^\x00-\x1f\x7f]*$"
Word = Annotated[str | None, Query(max_length=limits.ID_CHARS, pattern=_PRINTABLE)]
Cursor = Annotated[str | None, Query(max_length=2_000, description="The last page's `next`.")]
Limit = Annotated[int, Query(ge=1, le=100)]
Names = Annotated[list[str], Query(default_factory=list, max_length=limits.NODES)]
_FIELDS = TypeAdapter(dict[str, Any])
_PLACE = "A step's number, a checkpoint's name, or a node, for just before its last visit."


async def _labels(
    label: Annotated[
        list[str], Query(default_factory=list, max_length=limits.LABELS, description="NAME=VALUE")
    ],
) -> dict[str, str]:
    labels = dict(each.partition("=")[::2] for each in label)
    if len(labels) < len({*label}):
        raise InvalidValue("A run has one value for each label, so give each name once.")
    return labels


WithLabels = Annotated[dict[str, str], Depends(_labels)]


@router.get("/runs")
async def list_runs(
    backend: Behind,
    labels: WithLabels,
    strategy: Word = None,
    status: State | None = None,
    version: Annotated[int | None, Query(ge=1, lt=2**31)] = None,
    prefix: Word = None,
    cause: Word = None,
    limit: Limit = 50,
    cursor: Cursor = None,
) -> pages.Page[RunSummary]:
    """Open runs first, and the newest first among them. `prefix` is what the id begins with."""
    wanted = selection(backend.client._connection, strategy or None, labels, cause or None)
    wanted = replace(wanted, status=status, version=version, prefix=prefix)
    return await pages.runs(backend.client.temporal, wanted, limit, cursor)


@router.get("/versions")
async def count_by_version(backend: Behind) -> pages.Tally:
    """The open runs, counted by strategy, version and status."""
    return await pages.tally(backend.client.temporal)


@router.get("/runs/{id}", response_model=Status)
async def get_status(run: TheRun) -> Answer:
    return Answer(await run.status())


@router.get("/runs/{id}/overview", response_model=overview.Overview)
async def get_overview(
    run: TheRun,
    effects: Annotated[int | None, Query(ge=0, description="Only so many, the newest.")] = None,
) -> Answer:
    """The status, the state, the ledger, and the graph with the path taken, all of one moment."""
    return Answer(await overview.overview(run, effects))


@router.get("/runs/{id}/state")
async def get_state(
    run: TheRun, at: Annotated[str | None, Query(max_length=1_000, description=_PLACE)] = None
) -> Answer:
    return Answer(await run.state(at))


@router.get("/runs/{id}/log", response_model=pages.Page[LogEntry])
async def get_log(
    run: TheRun,
    order: Literal["oldest", "newest"] = "oldest",
    changes: bool = False,
    limit: Limit = 100,
    cursor: Annotated[int | None, Query(ge=0)] = None,
) -> Answer:
    """All that happened. With `changes`, each step also says what it changed."""
    newest = order == "newest"
    return Answer(await overview.log_page(run, limit, cursor, newest_first=newest, changes=changes))


@router.get("/runs/{id}/effects")
async def get_effects(run: TheRun) -> list[Effect]:
    """The ledger: each effect that the run intended, and what became of it."""
    return await run.effects()


@router.get("/runs/{id}/rollback")
async def preview_rollback(
    run: TheRun,
    to: Annotated[str, Query(max_length=1_000, description=_PLACE)],
    keep: Names,
    repeat: Names,
    set: Annotated[str | None, Query(description="Fields to change, as a JSON object.")] = None,
) -> RollbackPlan:
    """What a rollback would do with each effect on its way. It changes nothing."""
    try:
        changes = None if set is None else _FIELDS.validate_json(set)
    except ValidationError:
        raise InvalidValue('`set` must be a JSON object, such as {"field": "value"}.') from None
    return await run.preview_rollback(to, set=changes, keep=keep, repeat=repeat)


@router.get("/runs/{id}/export", dependencies=[OPERATE])
async def export(run: TheRun) -> Response:
    """A checkpoint document for `perdure import`."""
    return Response(to_json(await run.export()), media_type="application/json")


async def _lifetime(backend: Behind, caller: Viewer) -> AsyncIterator[float]:
    with backend.streaming(caller) as seconds:
        yield seconds


@router.get(
    "/runs/{id}/events",
    response_class=EventSourceResponse,
    status_code=200,
    responses={200: {"content": {"text/event-stream": {}}}},
)
async def follow(
    run: TheRun,
    seconds: Annotated[float, Depends(_lifetime)],
    after: Annotated[int | None, Query(ge=0, description="Begin after this step.")] = None,
    last_event_id: Annotated[int | None, Header(ge=0)] = None,
) -> EventSourceResponse:
    """Server-sent events, until the run closes: `text`, `data`, `reset`, `log` and `status`."""
    await run.status()  # So that a missing run is a 404, and not a stream.
    return EventSourceResponse(
        _events(run, after if last_event_id is None else last_event_id, seconds), send_timeout=30
    )


async def _events(
    run: Run[Any], after: int | None, seconds: float
) -> AsyncIterator[ServerSentEvent]:
    try:
        async with aclosing(run.stream(after=after)) as events:
            async for event in within(events, seconds):
                # A step's entries are known to be complete only once the next step's begin.
                told = event.entry.step - 1 if isinstance(event, LogEvent) else -1
                yield _event(event.type, event.model_dump(), told)
    except PerdureError as error:
        yield _event("error", {"type": "error", "detail": str(error)})


def _event(name: str, data: object, told: int = -1) -> ServerSentEvent:
    text = to_json(data, inf_nan_mode="strings").decode()
    return ServerSentEvent(text, event=name, id=str(told) if told >= 0 else None)
