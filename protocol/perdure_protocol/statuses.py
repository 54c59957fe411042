"""The statuses of a run. The CLI needs them to print its help, so keep the imports here light."""

from typing import Literal, get_args

Open = Literal["working", "waiting", "paused", "blocked"]
Closed = Literal["completed", "rejected", "failed", "canceled"]
State = Literal[Open, Closed]

OPEN: tuple[Open, ...] = get_args(Open)


def as_reported(own: State, *, closed_in_temporal: bool) -> State:
    """Reports a run as canceled if Temporal closed it before the machine did, as on terminate."""
    return "canceled" if closed_in_temporal and own in OPEN else own
