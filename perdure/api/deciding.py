"""The routes that find requests, give what a form needs, and follow a command to its verdict."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request
from pydantic import BaseModel

from perdure.api import forms, inbox, outcomes
from perdure.api.access import VIEW, Viewer
from perdure.api.backend import Behind, TheRun
from perdure.api.commands import StrategyName
from perdure.api.errors import Answer
from perdure.api.reading import Cursor, Limit, Word
from perdure_protocol.commands import Name
from perdure_protocol.run import Verdict
from perdure_workflows.runs import as_seen

router = APIRouter(prefix="/api", tags=["Reading"], dependencies=[VIEW])


class Strategy(BaseModel):
    name: str
    version: int


class Strategies(BaseModel):
    items: list[Strategy]


@router.get("/approvals", response_model=inbox.Inbox)
async def list_approvals(
    backend: Behind, strategy: Word = None, limit: Limit = 20, cursor: Cursor = None
) -> Answer:
    """The open requests of the newest runs. `limit` and `total` count runs, not requests."""
    return Answer(await inbox.newest_runs(backend.client, strategy, limit, cursor))


@router.get("/approvals/search", response_model=inbox.Found)
async def search_approvals(
    request: Request,
    caller: Viewer,
    strategy: Word = None,
    q: Annotated[Word, Query(description="Words that a request must all have.")] = None,
    mine: Annotated[bool, Query(description="Only what the caller may still decide.")] = False,
    order: inbox.Order = "newest",
    limit: Limit = 20,
    cursor: Cursor = None,
) -> Answer:
    """Searches all open requests."""
    search = inbox.Search(q or "", strategy or None, caller if mine else None, order)
    return Answer(await request.app.state.requests.search(search, limit, cursor))


@router.get("/runs/{id}/approvals/{request}", response_model=outcomes.RequestOutcome)
async def get_approval(run: TheRun, request: Name) -> Answer:
    """A request while it is open, and what became of it afterwards."""
    return Answer(outcomes.of_request(await run._reader().view(), request))


@router.get("/runs/{id}/verdicts/{command}")
async def get_verdict(run: TheRun, command: Name) -> Verdict:
    """What has become of a command. A 202 has this address as its `Location`."""
    if (verdict := outcomes.of_command(await run._reader().view(), command)) is None:
        raise HTTPException(404, f"Run {run.id} has no such command, or no longer remembers it.")
    return verdict


@router.get("/runs/{id}/cancel")
async def preview_cancel(run: TheRun) -> as_seen.CancelPreview:
    """What a cancel would leave standing or undo. It changes nothing."""
    return await as_seen.cancel_preview(await run._reader().view())


@router.get("/runs/{id}/forms/edit", response_model=forms.Form)
async def get_edit_form(run: TheRun, request: Name) -> Answer:
    """The fields that a yes to that request may change, and their values."""
    return Answer(await forms.of_edit(await run._reader().view(), request))


@router.get("/runs/{id}/forms/resolve", response_model=forms.Form)
async def get_resolve_form(run: TheRun, attempt: Name) -> Answer:
    """The state that the `set` of a resolve changes."""
    return Answer(await forms.of_resolve(await run._reader().view(), attempt))


@router.get("/runs/{id}/forms/rollback", response_model=forms.Form)
async def get_rollback_form(run: TheRun, step: Annotated[int, Query(ge=0)]) -> Answer:
    """The state that the `set` of a rollback to that step changes."""
    return Answer(await forms.of_rollback(await run._reader().view(), step))


@router.get("/strategies")
async def list_strategies(backend: Behind) -> Strategies:
    """Those that the API was started with."""
    graphs = (backend.programs[name].manifest for name in sorted(backend.programs))
    return Strategies(items=[Strategy(name=each.name, version=each.version) for each in graphs])


@router.get("/strategies/{name}/forms/start", response_model=forms.Form)
async def get_start_form(backend: Behind, name: StrategyName) -> Answer:
    """A strategy's input."""
    return Answer(await forms.of_start(backend, name))
