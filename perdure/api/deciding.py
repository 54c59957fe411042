"""The routes that find requests, give what a form needs, and follow a command to its verdict."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request
from pydantic import BaseModel

from perdure.api import fates, forms, inbox
from perdure.api.access import VIEW, Viewer
from perdure.api.backend import Behind, TheRun
from perdure.api.commands import StrategyName
from perdure.api.errors import Answer
from perdure.api.reading import Cursor, Limit, Word
from perdure_protocol.commands import Name
from perdure_protocol.errors import InvalidValue
from perdure_protocol.run import Verdict

router = APIRouter(prefix="/api", tags=["Reading"], dependencies=[VIEW])


class Strategies(BaseModel):
    items: list[str]


@router.get("/approvals", response_model=inbox.Inbox)
async def list_approvals(
    request: Request,
    backend: Behind,
    caller: Viewer,
    strategy: Word = None,
    q: Annotated[Word, Query(description="Words that a request must all have.")] = None,
    mine: Annotated[bool, Query(description="Only what the caller may still decide.")] = False,
    order: inbox.Order | None = None,
    limit: Limit = 20,
    cursor: Cursor = None,
) -> Answer:
    """With `q`, `mine` or `order`, a search of all open requests.

    Otherwise the requests of the newest runs, and then `limit` and `total` count runs.
    """
    if not (q or mine or order):
        return Answer(await inbox.newest_runs(backend.client, strategy, limit, cursor))
    person, requests = caller.name if mine else None, request.app.state.requests
    search = inbox.Search(q or "", strategy or None, person, order or "newest")
    return Answer(await requests.search(search, limit, cursor))


@router.get("/runs/{id}/requests/{request}", response_model=fates.RequestFate)
async def get_request(run: TheRun, request: Name) -> Answer:
    """A request while it is open, and what became of it afterwards."""
    return Answer(fates.of_request(await run._reader().view(), request))


@router.get("/runs/{id}/verdicts/{command}")
async def get_verdict(run: TheRun, command: Name) -> Verdict:
    """What has become of a command. A 202 has this address as its `Location`."""
    if (verdict := fates.of_command(await run._reader().view(), command)) is None:
        raise HTTPException(404, f"Run {run.id} has no such command, or no longer remembers it.")
    return verdict


@router.get("/runs/{id}/form", response_model=forms.Form)
async def get_form(
    run: TheRun,
    request: Annotated[Word, Query(description="For the edit of this request.")] = None,
    attempt: Annotated[Word, Query(description="For the `set` of a resolve.")] = None,
    step: Annotated[int | None, Query(ge=0, description="For the `set` of a rollback.")] = None,
) -> Answer:
    """The fields that a command may change, as a JSON Schema, and their values."""
    if [request, attempt, step].count(None) != 2:
        raise InvalidValue("Give one of request, attempt and step.")
    view = await run._reader().view()
    if step is not None:
        return Answer(await forms.of_rollback(view, step))
    if request is not None:
        return Answer(await forms.of_edit(view, request))
    return Answer(await forms.of_resolve(view, attempt or ""))


@router.get("/strategies")
async def list_strategies(backend: Behind) -> Strategies:
    """Those that the API was started with."""
    return Strategies(items=sorted(backend.programs))


@router.get("/strategies/{name}/form", response_model=forms.Form)
async def get_start_form(backend: Behind, name: StrategyName) -> Answer:
    """The JSON Schema of a strategy's input."""
    return Answer(await forms.of_start(backend, name))
