"""Finds open approval requests."""

from perdure.api import pages
from perdure.client.client import Client
from perdure.client.many import approvals_of, read_each
from perdure_protocol.decisions import ApprovalRequest
from perdure_workflows.runs.listing import Filter


class Inbox(pages.Page[ApprovalRequest]):
    unreadable: dict[str, str]
    """The runs of this page whose requests could not be read, each with the reason."""


async def inbox(client: Client, strategy: str | None, limit: int, cursor: str | None) -> Inbox:
    """The open requests of `limit` runs, newest first. Only those runs' histories are read."""
    wanted = Filter(strategy=strategy, asking=True)
    page = await pages.runs(client.temporal, wanted, limit, cursor)
    found, unreadable = await read_each((client.run(run.id) for run in page.items), approvals_of)
    items = [request for each in found for request in each]
    return Inbox(items=items, next=page.next, total=page.total, unreadable=unreadable)
