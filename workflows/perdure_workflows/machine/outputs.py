"""What the machine asks of the workflow around it."""

from dataclasses import dataclass

from perdure_protocol.events import Opening, Summary
from perdure_protocol.jobs import Job
from perdure_protocol.run import Ending, Entry


@dataclass(frozen=True)
class Schedule:
    job: Job
    data: bytes
    """The job as JSON."""
    eager: bool


@dataclass(frozen=True)
class Abandon:
    job: int


@dataclass(frozen=True)
class SetTimer:
    delay_ms: int


@dataclass(frozen=True)
class Publish:
    summary: Summary
    searchable: bool


@dataclass(frozen=True)
class Continue:
    opening: Opening


@dataclass(frozen=True)
class Close:
    ending: Ending


Output = Schedule | Abandon | SetTimer | Publish | Continue | Close | Entry
