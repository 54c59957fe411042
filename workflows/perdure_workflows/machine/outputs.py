"""The machine's outputs: what it asks the workflow to do."""

from typing import NamedTuple

from perdure_protocol.events import Opening, Summary
from perdure_protocol.jobs import Job, Join, Open, Place
from perdure_protocol.results import Rider
from perdure_protocol.run import Ending, Entry


class Schedule(NamedTuple):
    job: Job
    data: bytes
    """The job as JSON."""
    eager: bool
    patience: int
    """The job's heartbeat timeout, as a multiple of the worker's."""


class Abandon(NamedTuple):
    job: int


class Recall(NamedTuple):
    """Take a job out of its queue. Unlike an abandoned job, it still ends with a result."""

    job: int


class SetTimer(NamedTuple):
    delay_ms: int


class Publish(NamedTuple):
    summary: Summary
    searchable: bool


class Continue(NamedTuple):
    opening: Opening


class Restart(NamedTuple):
    """The run has taken over another execution's past, in place of this segment's."""


class Rode(NamedTuple):
    """A rider has taken the place of a job. That needs no action: it is for readers of history."""

    place: Place
    task: Open | Join
    rider: Rider


class Close(NamedTuple):
    ending: Ending


Output = (
    Schedule | Abandon | Recall | SetTimer | Publish | Continue | Restart | Rode | Close | Entry
)
