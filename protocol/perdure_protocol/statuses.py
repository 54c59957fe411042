"""The statuses of a run. The command needs them to print its help, so this imports no more."""

from typing import Literal, get_args

Open = Literal["working", "waiting", "paused", "blocked"]
State = Literal[Open, "completed", "rejected", "failed", "canceled"]

OPEN: tuple[Open, ...] = get_args(Open)
