"""Completes the status of a run that waits for a waitlist or a child, by reading those too.

Its own history says only that it waits. If its event is on the way, or the run for which it waits
is at work, it goes on by itself. So it is reported as working, like a run that sleeps.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from temporalio.client import Client

from perdure_protocol.errors import Unavailable
from perdure_protocol.run import Run
from perdure_protocol.statuses import State
from perdure_protocol.waitlists import Ticket
from perdure_workflows.machine import children
from perdure_workflows.runs.views import Status
from perdure_workflows.temporal.requests import RunNotFound
from perdure_workflows.waitlists import letters, rules


class Finding(NamedTuple):
    status: State
    reason: str | None


StatusOf = Callable[[str], Awaitable[Status | None]]
"""Gives None for a run that itself waits, through others, for the one that asks."""

_CIRCLE = "So they wait for each other, for ever. Cancel one of them."
_URGENCY = ("working", "blocked", "waiting")
_READ_AT_ONCE = 10


def is_awaited(run: Run) -> bool:
    return bool(_tickets(run) or _children(run))


async def finding(
    temporal: Client,
    run_id: str,
    run: Run,
    now_ms: int,
    status_of: StatusOf,
) -> Finding:
    looks = [
        *(
            partial(_at_waitlist, temporal, run_id, ticket, now_ms, status_of)
            for ticket in _tickets(run)
        ),
        *(partial(_of_child, what, child, status_of) for what, child in _children(run).items()),
    ]
    found: list[Finding] = []
    while looks and all(each.status != "working" for each in found):
        batch, looks = looks[:_READ_AT_ONCE], looks[_READ_AT_ONCE:]
        found += await asyncio.gather(*map(_if_readable, batch))
    return min(found, key=lambda each: (_URGENCY.index(each.status), each.reason is None))


async def _if_readable(look: Callable[[], Awaitable[Finding]]) -> Finding:
    try:
        return await look()
    except Unavailable as error:
        return Finding("waiting", f"What it waits for cannot be read. {error}")


def _children(run: Run) -> dict[str, str]:
    """The children for which the run waits, by the words for what waits."""
    if run.outbox and run.outbox.after_child:
        return {"To pass its turn on, it": run.outbox.after_child}
    undoing = "The undo of " if run.undos else ""
    return {f"{undoing}{path!r}": child for path, child in children.awaited(run).items()}


def _tickets(run: Run) -> list[Ticket]:
    return [each for each in run.tickets if not (each.granted or each.offered)]


async def _at_waitlist(
    temporal: Client, run_id: str, ticket: Ticket, now_ms: int, status_of: StatusOf
) -> Finding:
    waitlist, complete = await letters.read(temporal, ticket.waitlist, now_ms)
    waiter = waitlist.waiters.get(ticket.id)
    if (waiter is None or waiter.holds or not complete) and await letters.fails(
        temporal, ticket.waitlist
    ):
        cause = f"Its workers cannot read the waitlist of the key {ticket.key!r}. See their logs."
        return Finding("blocked", cause)
    if not complete and (waiter is None or not waitlist.exclusive):
        return Finding("working", None)
    if waiter is None:
        return Finding(
            "blocked",
            f"Its place on the waitlist of the key {ticket.key!r} is lost, as when the workflow "
            f"{ticket.waitlist} is terminated. Run `perdure resume {run_id}` to take a new one.",
        )
    if not waitlist.exclusive:
        return Finding("working" if waiter.holds else "waiting", None)
    if (first := rules.holder(waitlist) or rules.next_in_line(waitlist)) is waiter:
        return Finding("working", f"It is about to get its turn at the key {ticket.key!r}.")
    others = (each for each in waitlist.waiters.values() if each is not first)
    more = sum(each.started_ns < waiter.started_ns for each in others)
    behind = f"run {first.run}{f' and {more} more' if more else ''}"
    waits = f"It waits for its turn at the key {ticket.key!r}, behind {behind}."
    try:
        ahead = await status_of(first.run)
    except RunNotFound:
        return Finding("working", waits)
    if ahead is None or (ahead.status == "blocked" and _CIRCLE in (ahead.reason or "")):
        return Finding("blocked", f"{waits} {ahead.reason if ahead else _CIRCLE}")
    if ahead.status in ("blocked", "paused"):
        return Finding("waiting", f"{waits} Run {ahead.id} is {ahead.status}.")
    if ahead.reason == children.HELD:  # This run's undo may be the one that comes before its own.
        return Finding(
            "waiting",
            f"{waits} That run keeps the turn until its parent undoes it, for at most an hour. "
            f"To undo it now, run `perdure cancel {ahead.id} --undo`.",
        )
    return Finding("working" if ahead.closed or ahead.status == "working" else "waiting", waits)


async def _of_child(what: str, id: str, status_of: StatusOf) -> Finding:
    waits = f"{what} waits for its child, run {id}"
    try:
        child = await status_of(id)
    except RunNotFound:
        return Finding("working", f"{waits}, which is gone.")
    if child is None:
        return Finding("blocked", f"{waits}. {_CIRCLE}")
    said = f"{waits}, which is {child.status}{f': {child.reason}' if child.reason else '.'}"
    if child.closed or child.status == "working":
        return Finding("working", said)
    return Finding("blocked" if child.status == "blocked" else "waiting", said)
