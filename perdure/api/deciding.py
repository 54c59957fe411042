"""The routes that find requests, and that say what a person needs to answer one."""

from fastapi import APIRouter

from perdure.api import inbox
from perdure.api.access import VIEW
from perdure.api.backend import Behind
from perdure.api.errors import Answer
from perdure.api.reading import Cursor, Limit, Word

router = APIRouter(prefix="/api", tags=["Reading"], dependencies=[VIEW])


@router.get("/approvals", response_model=inbox.Inbox)
async def list_approvals(
    backend: Behind, strategy: Word = None, limit: Limit = 20, cursor: Cursor = None
) -> Answer:
    """The open requests of the newest runs. `limit` and `total` count runs, not requests."""
    return Answer(await inbox.inbox(backend.client, strategy, limit, cursor))
