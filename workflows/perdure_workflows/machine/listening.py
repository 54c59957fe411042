"""Has a receive node with a key take the events that its waitlist offers, or pass them on."""

from perdure_protocol import jobs, results
from perdure_protocol.outbox import TakePlace
from perdure_protocol.position import Location, Visit
from perdure_protocol.records import digest
from perdure_protocol.run import Run
from perdure_protocol.waitlists import Published, Ticket
from perdure_workflows.machine import tickets
from perdure_workflows.machine.turn import Turn

_OFFER_MS = 5_000
_TAKER_DIGITS = 8


def offer(
    turn: Turn, ticket: Ticket | None, *, timed_out: bool
) -> jobs.Deliver | jobs.FindKey | None:
    """The next task of a visit to a receive node with a key, which has no message to read."""
    if ticket is None or ticket.stale:
        return jobs.FindKey(known=ticket.waitlist if ticket else None)
    if ticket.away:  # The run has only just been resumed.
        return None
    if ticket.offered is not None:
        ticket.delivering = True
        return jobs.Deliver(event=(ticket.waitlist, ticket.offered))
    # An event that was published in time beats the timer, so the waitlist must know of the ticket.
    errands = turn.run.outbox.errands if turn.run.outbox else []
    if not timed_out or any(isinstance(e, TakePlace) and e.ticket == ticket.id for e in errands):
        return None
    return jobs.Deliver(ticket=(ticket.waitlist, ticket.id))


def listen(turn: Turn, loc: Location, found: results.Keyed) -> None:
    run, visit = turn.run, loc.visit
    visit.attempts -= 1
    ticket, taker = tickets.of(run, visit), digest(run.graph.options, visit.node)[:_TAKER_DIGITS]
    if ticket is not None and ticket.waitlist == found.waitlist:
        ticket.stale, ticket.taker, ticket.offered = False, taker, None
        tickets.enter(turn, ticket, retry=True)
        return
    if ticket is not None:
        tickets.give_up(turn, ticket)
    ticket = tickets.new(turn, found.key, found.waitlist, visit.key)
    ticket.taker = taker
    tickets.take(turn, ticket, retry=visit.node not in loc.frame.passed)


def wait_for_offer(turn: Turn, visit: Visit) -> None:
    visit.attempts -= 1
    visit.wake_ms = turn.now_ms + _OFFER_MS


def is_delivering(run: Run, visit: Visit) -> bool:
    return (ticket := tickets.of(run, visit)) is not None and ticket.delivering


def consume(turn: Turn, loc: Location, event: Published | None) -> bool:
    ticket = tickets.of(turn.run, loc.visit)
    if not (ticket and ticket.delivering and event):
        return False
    turn.log("message", "took an event", loc, by=event.by, detail=event.id)
    tickets.give_up(turn, ticket, took=ticket.offered)
    return True


def pass_on(turn: Turn, loc: Location, result: results.Refused | results.NotTaken) -> None:
    """Leaves the offered event on the waitlist, and asks for the next."""
    ticket = tickets.of(turn.run, loc.visit)
    assert ticket is not None
    event, ticket.offered, ticket.delivering = ticket.offered, None, False
    loc.visit.attempts -= 1
    tickets.enter(turn, ticket, passed=event)
    if isinstance(result, results.Refused):
        turn.warn(result.reason)
    else:
        turn.log("message", "left an event for another node", loc)
