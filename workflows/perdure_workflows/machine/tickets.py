"""Keeps a run's places on waitlists: one for its turn, and one for each event that it waits for.

A waitlist offers an event to one ticket, and keeps it until the run gives that ticket up and says
whether it took the event. So an event that comes too late for its visit is free for another.
"""

from perdure_protocol import jobs, results
from perdure_protocol.outbox import GiveUpPlace, Offer, TakePlace
from perdure_protocol.position import Location, Visit, all_visits
from perdure_protocol.records import digest
from perdure_protocol.run import Run
from perdure_protocol.waitlists import Published, Ticket
from perdure_workflows.machine.turn import Turn

_OFFER_MS = 5_000
_TAKER_DIGITS = 8


def take(turn: Turn, ticket: Ticket, *, retry: bool = False) -> None:
    turn.run.tickets.append(ticket)
    _enter(turn, ticket, retry=retry)


def on_offer(turn: Turn, offer: Offer) -> None:
    ticket = next((each for each in turn.run.tickets if each.id == offer.ticket), None)
    if turn.run.takeover is not None:
        turn.run.unanswered.append(offer)
    elif ticket is None:  # The waitlist has it from a request that was overtaken.
        turn.send(GiveUpPlace(waitlist=offer.waitlist, ticket=offer.ticket))
    elif offer.entry != ticket.entry:
        return  # Its latest entry will get an offer of its own.
    elif offer.event is None:
        if not ticket.granted and turn.run.manifest:
            turn.log("try", "has its turn")
        ticket.granted = True
    elif not ticket.delivering:
        ticket.offered = offer.event


def rekey(run: Run) -> None:
    """Has each key worked out again. A ticket whose key stays the same keeps its place."""
    run.rekey = run.graph.exclusive
    run.exclusive = run.exclusive if run.graph.exclusive else None
    for ticket in run.tickets:
        ticket.stale = ticket.visit is not None


def enter_again(turn: Turn, unanswered: list[Offer]) -> None:
    """After a takeover. What the run had been offered may have passed on while it was closed."""
    own = {ticket.id for ticket in turn.run.tickets}
    for offer in (each for each in unanswered if each.ticket not in own):
        on_offer(turn, offer)
    for ticket in turn.run.tickets:
        ticket.granted, ticket.offered, ticket.delivering = False, None, False
        _enter(turn, ticket)


def ask_again(turn: Turn) -> bool:
    """Renews the places that wait, in case their waitlist was lost or their key was wrong.

    Returns whether any do.
    """
    run = turn.run
    waiting = [each for each in run.tickets if not (each.granted or each.offered)]
    for ticket in waiting:
        if ticket.visit is None:
            run.rekey = run.manifest is not None
            _enter(turn, ticket)
        else:
            ticket.stale = True
    return bool(waiting)


def give_up_unused(turn: Turn) -> None:
    run = turn.run
    if not run.tickets:
        return
    # A run that waits for its turn must not sit on an event that the turn's holder needs.
    visits = [] if run.ending or not _has_turn(run) else (e.visit for e in all_visits(run.root))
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


def _new(turn: Turn, key: str, waitlist: str, visit: str | None = None) -> Ticket:
    id = digest(turn.id, turn.run.uid, turn.run.jobs, waitlist, visit)
    return Ticket(id=id, waitlist=waitlist, key=key, visit=visit)


def _enter(turn: Turn, ticket: Ticket, *, passed: str | None = None, retry: bool = False) -> None:
    ticket.entry += 1
    place = TakePlace(waitlist=ticket.waitlist, ticket=ticket.id, entry=ticket.entry)
    if ticket.visit is None:
        place.exclusive, place.prompt = True, turn.run.step > 0
    else:
        place.taker, place.passed, place.retry = ticket.taker, passed, retry
    turn.send(place)


def _give_up(turn: Turn, ticket: Ticket, took: str | None = None) -> None:
    run, place = turn.run, GiveUpPlace(waitlist=ticket.waitlist, ticket=ticket.id, took=took)
    run.tickets.remove(ticket)
    if ticket.visit is None:
        place.exclusive, place.after, run.stopping = True, run.stopping, []
    turn.send(place)


# The run's turn


def of_turn(run: Run) -> Ticket | None:
    waitlist = run.exclusive and run.exclusive[1]
    return next((e for e in run.tickets if e.visit is None and e.waitlist == waitlist), None)


def find_turn(run: Run) -> jobs.FindTurn | None:
    """A run that only undoes its effects keeps its key, since its state is not migrated."""
    due = run.rekey or (run.manifest and run.graph.exclusive and run.exclusive is None)
    if not due or (run.ending and not run.exclusive) or run.root is None or run.root.state is None:
        return None
    ticket, key = of_turn(run), run.exclusive[0] if run.ending and run.exclusive else None
    return jobs.FindTurn(state=run.root.state, key=key, known=ticket.waitlist if ticket else None)


def on_turn_key(turn: Turn, found: results.Keyed) -> None:
    turn.run.exclusive, turn.run.rekey = (found.key, found.waitlist), False


def take_turn(turn: Turn) -> bool:
    """Whether the run may work. If it needs a turn and has not asked for one, it asks."""
    run = turn.run
    held_back = (run.paused or run.reroute_warning) and not run.undos
    if run.exclusive and of_turn(run) is None and not held_back:
        take(turn, _new(turn, *run.exclusive))
    return _has_turn(run)


def _has_turn(run: Run) -> bool:
    return run.exclusive is None or bool((ticket := of_turn(run)) and ticket.granted)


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
    ticket, taker = of(run, visit), digest(run.graph.options, visit.node)[:_TAKER_DIGITS]
    if ticket is not None and ticket.waitlist == found.waitlist:
        ticket.stale, ticket.taker, ticket.offered = False, taker, None
        _enter(turn, ticket, retry=True)
        return
    if ticket is not None:
        _give_up(turn, ticket)
    ticket = _new(turn, found.key, found.waitlist, visit.key)
    ticket.taker = taker
    take(turn, ticket, retry=visit.node not in loc.frame.passed)


def wait_for_offer(turn: Turn, visit: Visit) -> None:
    visit.attempts -= 1
    visit.wake_ms = turn.now_ms + _OFFER_MS


def is_delivering(run: Run, visit: Visit) -> bool:
    return (ticket := of(run, visit)) is not None and ticket.delivering


def consume(turn: Turn, loc: Location, event: Published | None) -> bool:
    ticket = of(turn.run, loc.visit)
    if not (ticket and ticket.delivering and event):
        return False
    turn.log("message", "took an event", loc, by=event.by, detail=event.id)
    _give_up(turn, ticket, took=ticket.offered)
    return True


def pass_on(turn: Turn, loc: Location, result: results.Refused | results.NotTaken) -> None:
    """Leaves the offered event on the waitlist, and asks for the next."""
    ticket = of(turn.run, loc.visit)
    assert ticket is not None
    event, ticket.offered, ticket.delivering = ticket.offered, None, False
    loc.visit.attempts -= 1
    _enter(turn, ticket, passed=event)
    if isinstance(result, results.Refused):
        turn.warn(result.reason)
    else:
        turn.log("message", "left an event for another node", loc)
