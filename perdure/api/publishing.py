"""The routes that publish events, and list those that no run has taken.

A key may be personal data. So it travels in a body, and never in a URL, which proxies log.
"""

from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import Field, StrictInt, StrictStr

from perdure.api.access import VIEW, Publisher
from perdure.api.backend import Behind
from perdure.api.commands import Body, Key, StrategyName, Subject, command_id
from perdure.api.errors import Answer
from perdure_protocol import limits
from perdure_protocol.records import Record
from perdure_workflows.runs.views import Receipt, UntakenEvent

router = APIRouter(prefix="/api/events", tags=["Publishing"])


class Publish(Body):
    strategy: StrategyName
    key: StrictStr | StrictInt
    message: Any
    id: Annotated[str, Field(min_length=1, max_length=limits.ID_CHARS)] | None = None
    """The same id for the same key is the same event, whoever publishes it."""
    keep: Annotated[float, Field(ge=1, le=limits.LONGEST_KEEP_SECONDS, strict=True)] = (
        limits.KEEP_SECONDS
    )
    """How many seconds it waits for a run."""
    subject: Subject | None = None


class Search(Body):
    strategy: StrategyName | None = None
    key: StrictStr | StrictInt | None = None
    limit: Annotated[int, Field(ge=1, le=100, strict=True)] = 100


class Untaken(Record):
    items: list[UntakenEvent]
    complete: bool
    """False if there are more than `limit`."""


@router.post(
    "",
    status_code=201,
    response_model=Receipt,
    responses={200: {"model": Receipt, "description": "A duplicate. Nothing has changed."}},
)
async def publish(body: Publish, backend: Behind, caller: Publisher, retry: Key = None) -> Answer:
    """Gives an event to the run that waits for its key, now or later. Needs no worker."""
    receipt = await backend.client.publish(
        backend.strategy(body.strategy),
        body.message,
        key=body.key,
        id=body.id or command_id(caller, retry, "publish"),
        keep=body.keep,
        by=caller.name,
        subject=body.subject,
    )
    return Answer(receipt, 200 if receipt.duplicate else 201)


@router.post("/search", response_model=Untaken, dependencies=[VIEW])
async def search_events(backend: Behind, body: Search) -> Answer:
    """The events that no run has taken. It changes nothing. A `key` needs its `strategy`."""
    items: list[UntakenEvent] = []
    async for event in backend.client.events(strategy=body.strategy, key=body.key):
        if len(items) == body.limit:
            return Answer(Untaken(items=items, complete=False))
        items.append(event)
    return Answer(Untaken(items=items, complete=True))
