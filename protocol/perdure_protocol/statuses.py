"""The statuses of a run. The command needs them to print its help, so this imports no more."""

from typing import Literal, get_args

Open = Literal["working", "waiting", "paused", "blocked"]
Closed = Literal["completed", "rejected", "failed", "canceled"]
State = Literal[Open, Closed]

OPEN: tuple[Open, ...] = get_args(Open)


def as_reported(own: State, *, closed_in_temporal: bool) -> State:
    """A run that Temporal closed before the machine did, as by a terminate, counts as canceled."""
    return "canceled" if closed_in_temporal and own in OPEN else own
