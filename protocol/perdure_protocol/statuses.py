"""The statuses of a run. The CLI needs them to print its help, so keep the imports here light."""

import shlex
from typing import Literal, get_args

Open = Literal["working", "waiting", "paused", "blocked"]
Closed = Literal["completed", "rejected", "failed", "canceled"]
State = Literal[Open, Closed]

OPEN: tuple[Open, ...] = get_args(Open)


def as_reported(own: State, *, closed_in_temporal: bool) -> State:
    """Reports a run as canceled if Temporal closed it before the machine did, as on terminate."""
    return "canceled" if closed_in_temporal and own in OPEN else own


def paused_in_temporal(run_id: str, *, activity: str | None = None) -> str:
    """The reason of a run that Temporal has paused. `perdure resume` cannot lift that pause."""
    unpause = f"unpause --workflow-id {shlex.quote(run_id)}"
    if activity is None:
        return f"It is paused in Temporal. Run `temporal workflow {unpause}`."
    command = f"temporal activity {unpause} --activity-id {activity}"
    return f"One of its activities is paused in Temporal. Run `{command}`."
