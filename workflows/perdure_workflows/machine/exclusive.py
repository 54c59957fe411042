"""Has an `exclusive=` run work out its key, and wait until that key is its own."""

from perdure_protocol import jobs, results
from perdure_protocol.run import Run
from perdure_workflows.machine import tickets
from perdure_workflows.machine.turn import Turn


def key_task(run: Run) -> jobs.FindTurn | None:
    """A run that only undoes its effects keeps its key, since its state is not migrated."""
    due = run.rekey or (run.manifest and run.graph.exclusive and run.exclusive is None)
    if not due or (run.ending and not run.exclusive) or run.root is None or run.root.state is None:
        return None
    ticket, key = tickets.of_turn(run), run.exclusive[0] if run.ending and run.exclusive else None
    return jobs.FindTurn(state=run.root.state, key=key, known=ticket.waitlist if ticket else None)


def on_key(turn: Turn, found: results.Keyed) -> None:
    turn.run.exclusive, turn.run.rekey = (found.key, found.waitlist), False


def may_work(turn: Turn) -> bool:
    """Whether the run may work. If it needs a turn and has not asked for one, it asks."""
    run = turn.run
    if run.exclusive and tickets.of_turn(run) is None and not tickets.held_back(run):
        tickets.take(turn, tickets.new(turn, *run.exclusive))
    return tickets.has_turn(run)


def why_it_waits(run: Run) -> str | None:
    if (ticket := tickets.of_turn(run)) is None or ticket.granted:
        return None
    return f"It waits for its turn at the key {ticket.key!r}."
