"""Keeps a run's places on waitlists: one for its turn, and one for each event that it waits for.

A waitlist offers an event to one ticket, and keeps it until the run gives that ticket up and says
whether it took the event. So an event that comes too late for its visit is free for another.
"""

from perdure_protocol import jobs, results
from perdure_protocol.outbox import GiveUpPlace, Offer, TakePlace
from perdure_protocol.position import Location, Visit, all_visits
from perdure_protocol.records import digest
from perdure_protocol.run import Run
from perdure_protocol.values import StoredValue
from perdure_protocol.waitlists import Ticket
from perdure_workflows.machine.turn import Turn

_OFFER_MS = 5_000


def take(turn: Turn, ticket: Ticket) -> None:
    turn.run.tickets.append(ticket)
    _enter(turn, ticket)


def on_offer(turn: Turn, offer: Offer) -> None:
    ticket = next((each for each in turn.run.tickets if each.id == offer.ticket), None)
    if ticket is None:  # The waitlist has it from a request that was overtaken.
        turn.send(GiveUpPlace(waitlist=offer.waitlist, ticket=offer.ticket))
    elif offer.event is None:
        if not ticket.granted and turn.run.manifest:
            turn.log("try", "has its turn")
        ticket.granted = True
    elif offer.event.name not in ticket.passed and not ticket.delivering:
        ticket.offered = offer.event


def rekey(run: Run) -> None:
    """Has each key worked out again. A ticket whose key stays the same keeps its place."""
    run.rekey = run.graph.exclusive
    run.exclusive = run.exclusive if run.graph.exclusive else None
    for ticket in run.tickets:
        ticket.stale = ticket.visit is not None


def enter_again(turn: Turn) -> None:
    """After a takeover. The turn may have passed on while the run was closed."""
    for ticket in turn.run.tickets:
        ticket.granted, ticket.offered, ticket.delivering = False, None, False
        _enter(turn, ticket)


def ask_again(turn: Turn) -> bool:
    """Renews the places that wait, in case their waitlist was lost. Returns whether any do."""
    waiting = [each for each in turn.run.tickets if not (each.granted or each.offered)]
    for ticket in waiting:
        _enter(turn, ticket)
    return bool(waiting)


def give_up_unused(turn: Turn) -> None:
    run = turn.run
    if not run.tickets:
        return
    visits = [] if run.ending else (loc.visit for loc in all_visits(run.root))
    listening = {visit.key for visit in visits if run.graph.nodes[visit.node].keyed}
    for ticket in list(run.tickets):
        if ticket.visit is None:
            needed = run.exclusive is not None and run.exclusive[1] == ticket.waitlist
        else:
            needed = ticket.visit in listening
        if not needed:
            _give_up(turn, ticket)


def give_up_all(turn: Turn) -> None:
    for ticket in list(turn.run.tickets):
        _give_up(turn, ticket)


def _new(turn: Turn, key: str, waitlist: str, visit: str | None = None) -> None:
    run = turn.run
    id = digest(turn.id, run.uid, run.jobs, waitlist, visit)
    take(turn, Ticket(id=id, waitlist=waitlist, key=key, visit=visit))


def _enter(turn: Turn, ticket: Ticket) -> None:
    place = TakePlace(waitlist=ticket.waitlist, ticket=ticket.id, passed=list(ticket.passed))
    place.exclusive, place.prompt = ticket.visit is None, turn.run.step > 0
    turn.send(place)


def _give_up(turn: Turn, ticket: Ticket, took: str | None = None) -> None:
    turn.run.tickets.remove(ticket)
    exclusive = ticket.visit is None
    turn.send(
        GiveUpPlace(waitlist=ticket.waitlist, ticket=ticket.id, exclusive=exclusive, took=took)
    )


# The run's turn


def of_turn(run: Run) -> Ticket | None:
    waitlist = run.exclusive and run.exclusive[1]
    return next((e for e in run.tickets if e.visit is None and e.waitlist == waitlist), None)


def find_turn(run: Run) -> jobs.FindTurn | None:
    """A run that only undoes its effects keeps its key, since its state is not migrated."""
    due = run.rekey or (run.manifest and run.graph.exclusive and run.exclusive is None)
    if not due or run.ending or run.root is None or run.root.state is None:
        return None
    ticket = of_turn(run)
    return jobs.FindTurn(state=run.root.state, known=ticket.waitlist if ticket else None)


def on_turn_key(turn: Turn, found: results.Keyed) -> None:
    turn.run.exclusive, turn.run.rekey = (found.key, found.waitlist), False


def take_turn(turn: Turn) -> bool:
    """Whether the run may work. If it needs a turn and has not asked for one, it asks."""
    if (exclusive := turn.run.exclusive) is None:
        return True
    held_back = (turn.run.paused or turn.run.reroute_warning) and not turn.run.undos
    if (ticket := of_turn(turn.run)) is None and not held_back:
        _new(turn, *exclusive)
    return ticket is not None and ticket.granted


def turn_awaited(run: Run) -> str | None:
    if (ticket := of_turn(run)) is None or ticket.granted:
        return None
    return f"It waits for its turn at the key {ticket.key!r}."


# Events


def of(run: Run, visit: Visit) -> Ticket | None:
    return next((each for each in run.tickets if visit.key and each.visit == visit.key), None)


def offer(
    turn: Turn, ticket: Ticket | None, *, timed_out: bool
) -> jobs.Deliver | jobs.FindKey | None:
    """The next task of a visit to a receive node with a key, which has no message to read."""
    if ticket is None or ticket.stale:
        return jobs.FindKey(known=ticket.waitlist if ticket else None)
    if (event := ticket.offered) is not None:
        ticket.delivering = True
        return jobs.Deliver(message=StoredValue(value=event.message), type=event.type)
    # An event that was published in time beats the timer, so the waitlist must know of the ticket.
    errands = turn.run.outbox.errands if turn.run.outbox else []
    if not timed_out or any(isinstance(e, TakePlace) and e.ticket == ticket.id for e in errands):
        return None
    return jobs.Deliver(ticket=(ticket.waitlist, ticket.id))


def listen(turn: Turn, loc: Location, found: results.Keyed) -> None:
    loc.visit.attempts -= 1
    ticket = of(turn.run, loc.visit)
    if ticket is not None and ticket.waitlist == found.waitlist and not ticket.passed:
        ticket.stale = False
        return
    if ticket is not None:  # Under new code, it may take what it had passed.
        _give_up(turn, ticket)
    _new(turn, found.key, found.waitlist, loc.visit.key)


def wait_for_offer(turn: Turn, visit: Visit) -> None:
    visit.attempts -= 1
    visit.wake_ms = turn.now_ms + _OFFER_MS


def is_delivering(run: Run, visit: Visit) -> bool:
    return (ticket := of(run, visit)) is not None and ticket.delivering


def consume(turn: Turn, loc: Location) -> bool:
    ticket = of(turn.run, loc.visit)
    if not (ticket and ticket.delivering and (event := ticket.offered)):
        return False
    turn.log("message", "took an event", loc, by=event.by, detail=event.id)
    _give_up(turn, ticket, took=event.name)
    return True


def pass_on(turn: Turn, loc: Location, result: results.Refused | results.NotTaken) -> None:
    """Leaves the offered event on the waitlist, and asks for the next."""
    ticket = of(turn.run, loc.visit)
    assert ticket is not None and ticket.offered is not None
    event, ticket.offered, ticket.delivering = ticket.offered, None, False
    ticket.passed.append(event.name)
    loc.visit.attempts -= 1
    _enter(turn, ticket)
    if isinstance(result, results.Refused):
        turn.warn(f"Event {event.id!r} was not taken at '{loc.path}'. {result.reason}")
    else:
        turn.log("message", "left an event for another node", loc, detail=event.id)
