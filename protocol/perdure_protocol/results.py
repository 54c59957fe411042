"""What a worker says to a job. A node's exception is an answer too, so that history records it."""

from typing import Annotated, Literal

from perdure_protocol.decisions import Grant, Terms
from perdure_protocol.ledger import LedgerEntry
from perdure_protocol.manifest import Manifest
from perdure_protocol.position import Frame, NodeError
from perdure_protocol.records import Json, Record, Tagged, Variant, stored_as
from perdure_protocol.usage import Usage
from perdure_protocol.values import Handle, StoredValue

Fate = Literal["done", "reconciled", "resolved", "reused", "not_done", "unknown"]
"""What one try learned of its effect. It is None if the try learned nothing."""

BEGAN = "began"
BEGAN_IDEMPOTENT = "began, idempotent"
"""The marks that an attempt leaves on the server, in a heartbeat, before the user's code runs."""


class Link(Record):
    """Leads to the previous segment of a run's history."""

    execution: str
    events: int | None = None
    """How many of its events count. What came later was carried over."""
    archive: str | None = None


class Bound(Variant, tag="Bound"):
    manifest: Manifest
    uid: str
    state: Handle
    next: str
    searchable: bool = False
    segment_events: int


class Stepped(Variant, tag="Stepped"):
    next: str
    state: Handle | None = None
    """None if the state is as it was."""
    also: list[str] = []
    """The local nodes that ran after the first."""
    checkpoint: str | None = None
    error: NodeError | None = None
    fate: Fate | None = None
    grant: Grant | None = None


class Faulted(Variant, tag="Faulted"):
    error: NodeError
    retry_seconds: float | None = None
    """None if trying again would not help, or is not allowed."""
    counted: bool = True
    fate: Fate | None = None
    idempotent: bool = False


class Ended(Variant, tag="Ended"):
    status: Literal["failed", "rejected"]
    reason: str
    fate: Fate | None = None


class Asked(Variant, tag="Asked"):
    terms: Terms
    state: Handle | None = None


class ApprovalStale(Variant, tag="Outgrown"):
    """The yes of this approval no longer covers what is about to be done."""

    approval: str
    state: Handle | None = None
    fate: Fate | None = None


class Refused(Variant, tag="Refused"):
    """An edit, answer, message or rollback is not valid. The run is as it was."""

    reason: str


class Sleeping(Variant, tag="Dozing"):
    until_ms: int


class Opened(Variant, tag="Opened"):
    source: Handle | None = None
    count: int = 1
    firsts: list[str]
    marks: list[str] = []
    state: Handle | None = None
    """The enclosing state, if a recheck refreshed it."""


class Done(Variant, tag="Done"):
    """There is nothing more to say."""


class Moved(Variant, tag="Moved"):
    manifest: Manifest
    root: Frame | None = None
    renames: dict[str, str | None] = {}
    notes: list[str] = []


class Planned(Variant, tag="Planned"):
    moved: Moved
    undo: list[LedgerEntry] = []
    """Newest first."""
    keep: list[LedgerEntry] = []
    leave: list[LedgerEntry] = []
    previous: Link | None = None


class Overtaken(Variant, tag="Overtaken"):
    """Another rollback reopened the run first. This is the run as that one left it."""

    run: Json
    previous: Link


class ReadyToContinue(Variant, tag="Sealed"):
    previous: Link


class Outdated(Variant, tag="Outdated"):
    """The worker has a newer graph, so the run must migrate."""


class HandedBack(Variant, tag="HandedBack"):
    """This worker cannot serve the run. Another may."""

    reason: str


class Stalled(Variant, tag="Stalled"):
    """The run cannot go on until something outside it is mended."""

    reason: str
    store: bool = False


class Interrupted(Variant, tag="Interrupted"):
    """The try ended without an answer of its own, as when its worker died or was stopped."""

    reason: str
    mark: str | None = None
    crashed: bool = False


Result = (
    Bound
    | Stepped
    | Faulted
    | Ended
    | Asked
    | ApprovalStale
    | Refused
    | Sleeping
    | Opened
    | Done
    | Moved
    | Planned
    | Overtaken
    | ReadyToContinue
    | Outdated
    | HandedBack
    | Stalled
    | Interrupted
)


class Report(Record):
    """An activity's result."""

    format: int
    result: Annotated[Result, Tagged(), stored_as("answer")]
    changes: StoredValue | None = None
    """The list of changes behind the handles in the answer."""
    usage: Usage = Usage()
    options: Manifest | None = None
    """The worker's manifest, if only its options differ from the run's."""
