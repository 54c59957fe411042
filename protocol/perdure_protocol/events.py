"""The events that the machine takes, and the records of a run's opening, archive and summary."""

from typing import Annotated

from pydantic import Field

from perdure_protocol.causes import Cause
from perdure_protocol.decisions import Brief
from perdure_protocol.ledger import LedgerEntry
from perdure_protocol.limits import ID_CHARS
from perdure_protocol.outbox import Notice
from perdure_protocol.records import Json, Record, Tagged, Variant
from perdure_protocol.results import LateResult, Report
from perdure_protocol.run import Entry, Parent, Run
from perdure_protocol.statuses import State
from perdure_protocol.usage import Budget, Usage
from perdure_protocol.values import StoredValue
from perdure_protocol.waitlists import Ticket


class Opening(Record):
    """A workflow's optional second argument. A plain start has only the first, its input."""

    format: int
    versions: dict[str, int] | None = None
    final: bool = False
    """As in `Bind`."""
    pinned: bool = False
    budget: Budget | None = None
    address: str | None = None
    """The store address of an input that was too large to pass directly."""
    origin: str | None = None
    written: str | None = None
    """A digest of the input before its defaults were added, which may differ each time."""
    subject: Annotated[str, Field(min_length=1, max_length=ID_CHARS)] | None = None
    labels: dict[str, str] = {}

    parent: Parent | None = None
    ticket: Ticket | None = None
    """The place that the client takes for the run, so that runs get their turns in its order."""
    run: Run | None = None
    """Set when the run continues from an earlier history, a fork's parent or a checkpoint file."""
    changes: StoredValue | None = None
    ledger: list[LedgerEntry] = []
    log: list[Entry] = []


class _Stamped(Variant):
    """An event, stamped with details of the workflow task that delivered it."""

    at_ms: int = 0
    upgrade: int = 0
    """The format to which that task's worker asked to upgrade the run, or 0."""


class Started(_Stamped, tag="Started"):
    input: Json = None
    opening: Opening
    problem: str | None = None
    """Why the arguments could not be read."""
    size: int = 0


class Signaled(_Stamped, tag="Signaled"):
    name: str
    body: Json = None
    problem: str | None = None
    size: int = 0


class ReportedLate(_Stamped, tag="ReportedLate"):
    """A worker's signal."""

    late: LateResult
    size: int = 0


class Notified(_Stamped, tag="Notified"):
    """A signal from a waitlist or a child."""

    notice: Notice
    size: int = 0


class Reset(_Stamped, tag="Reset"):
    """Temporal has ended the run's execution, and begun this one from an earlier point of it."""

    size: int = 0


class JobEnded(_Stamped, tag="Answered"):
    job: int
    report: Report
    size: int = 0
    lost: bool = False
    """No worker returned a result, so the report was built from the failure or last heartbeat."""


class TimerFired(_Stamped, tag="Ticked"):
    size: int = 0


Early = Started | Reset | Signaled | ReportedLate | Notified
"""The events that a workflow task handles first, so that no later one can precede them."""
Event = Early | JobEnded | TimerFired
_RANKS: dict[type, int] = {
    Started: 0,
    Reset: 1,
    Signaled: 2,
    ReportedLate: 2,
    Notified: 2,
    JobEnded: 3,
    TimerFired: 4,
}


class Archive(Record):
    """A closed segment of a run's history, as the store keeps it."""

    format: int
    events: list[Annotated[Event, Tagged()]]


class Summary(Record):
    """What a list of runs shows without reading their histories."""

    status: State
    version: int | None = None
    at: list[str] = []
    reason: str | None = None
    asking: bool = False
    subject: str | None = None
    format: int = 1
    labels: dict[str, str] = {}
    cause: Cause | None = None
    usage: Usage = Usage()
    """What the run itself had spent by then. Format 1 has neither this nor `cause`."""
    approvals: list[Brief] = []
    """Its open requests. It is empty in format 1, and if there are too many."""


def in_task_order(events: list[Event], *, at_ms: int, upgrade: int = 0) -> list[Event]:
    """Sorts one workflow task's events into handling order, and stamps them with the task's time.

    The SDK delivers signals first, whatever their order in history. The workflow and the fold both
    sort this way, so they agree, and a decision given in time beats the timer of its deadline.
    """
    ordered = sorted(events, key=lambda event: (_RANKS[type(event)], getattr(event, "job", 0)))
    return [event.model_copy(update={"at_ms": at_ms, "upgrade": upgrade}) for event in ordered]
