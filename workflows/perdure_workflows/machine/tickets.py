"""Keeps a run's places on waitlists: one for its turn, and one for each event that it waits for.

A waitlist offers an event to one ticket, and keeps it until the run gives that ticket up and says
whether it took the event. So an event that comes too late for its visit is free for another.
"""

from perdure_protocol.outbox import GiveUpPlace, Offer, TakePlace
from perdure_protocol.position import Visit, all_visits
from perdure_protocol.records import digest
from perdure_protocol.run import Run
from perdure_protocol.waitlists import Ticket
from perdure_workflows.machine.turn import Turn


def take(turn: Turn, ticket: Ticket, *, retry: bool = False) -> None:
    turn.run.tickets.append(ticket)
    enter(turn, ticket, retry=retry)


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
        enter(turn, ticket)


def ask_again(turn: Turn) -> bool:
    """Renews the places that wait, in case their waitlist was lost or their key was wrong.

    Returns whether any do.
    """
    run = turn.run
    waiting = [each for each in run.tickets if not (each.granted or each.offered)]
    for ticket in waiting:
        if ticket.visit is None:
            run.rekey = run.manifest is not None
            enter(turn, ticket)
        else:
            ticket.stale = True
    return bool(waiting)


def give_up_unused(turn: Turn) -> None:
    run = turn.run
    if not run.tickets:
        return
    # A run that waits for its turn must not sit on an event that the turn's holder needs.
    visits = [] if run.ending or not has_turn(run) else (e.visit for e in all_visits(run.root))
    listening = {visit.key: visit for visit in visits if run.graph.nodes[visit.node].keyed}
    for ticket in list(run.tickets):
        if ticket.visit is None:
            needed = run.exclusive is not None and run.exclusive[1] == ticket.waitlist
            needed &= ticket.granted or not held_back(run)
        else:
            needed = ticket.visit in listening
        if not needed:
            give_up(turn, ticket)
        elif ticket.visit is not None and ticket.away != held_back(run):
            _go_away_or_return(turn, ticket, listening[ticket.visit])


def _go_away_or_return(turn: Turn, ticket: Ticket, visit: Visit) -> None:
    if not (ticket.delivering and visit.job):
        ticket.away, ticket.offered, ticket.delivering = held_back(turn.run), None, False
        enter(turn, ticket)


def held_back(run: Run) -> bool:
    """Whether the run starts nothing for now, and so should keep nobody else waiting."""
    return bool(run.paused or run.reroute_warning) and not run.undos


def give_up_all(turn: Turn) -> None:
    """The turn goes last, since it may have to wait for a child."""
    for ticket in sorted(turn.run.tickets, key=lambda ticket: ticket.visit is None):
        give_up(turn, ticket)


def new(turn: Turn, key: str, waitlist: str, visit: str | None = None) -> Ticket:
    """No id comes twice, or an errand that is done again could give up the later ticket."""
    turn.run.tickets_made += 1
    id = digest(turn.id, turn.run.uid, turn.run.jobs, turn.run.tickets_made)
    return Ticket(id=id, waitlist=waitlist, key=key, visit=visit)


def enter(turn: Turn, ticket: Ticket, *, passed: str | None = None, retry: bool = False) -> None:
    ticket.entry += 1
    place = TakePlace(waitlist=ticket.waitlist, ticket=ticket.id, entry=ticket.entry)
    if ticket.visit is None:
        place.exclusive, place.skip_settling = True, turn.run.step > 0
    else:
        place.taker, place.passed, place.retry = ticket.taker, passed, retry
        place.away = ticket.away
    turn.send(place)


def give_up(turn: Turn, ticket: Ticket, took: str | None = None) -> None:
    run, place = turn.run, GiveUpPlace(waitlist=ticket.waitlist, ticket=ticket.id, took=took)
    run.tickets.remove(ticket)
    if ticket.visit is None:
        place.exclusive, place.after, run.stopping = True, run.stopping, []
    turn.send(place)


def of_turn(run: Run) -> Ticket | None:
    waitlist = run.exclusive and run.exclusive[1]
    return next((e for e in run.tickets if e.visit is None and e.waitlist == waitlist), None)


def has_turn(run: Run) -> bool:
    return run.exclusive is None or bool((ticket := of_turn(run)) and ticket.granted)


def of(run: Run, visit: Visit) -> Ticket | None:
    return next((each for each in run.tickets if visit.key and each.visit == visit.key), None)
