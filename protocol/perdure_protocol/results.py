"""The results that workers return for jobs. A node's exception is one too, so history keeps it."""

from typing import Annotated, Literal

from perdure_protocol.decisions import Grant, Terms
from perdure_protocol.jobs import Join, Open, Validate
from perdure_protocol.labels import DerivedLabels
from perdure_protocol.ledger import LedgerEntry
from perdure_protocol.manifest import Manifest
from perdure_protocol.position import CallEnd, Frame, NodeError
from perdure_protocol.prompts import RecordedPrompt
from perdure_protocol.records import Json, Record, Tagged, Variant, digest, stored_as
from perdure_protocol.usage import Usage
from perdure_protocol.values import Handle, StoredValue
from perdure_protocol.waitlists import Published

Fate = Literal["done", "reconciled", "resolved", "reused", "not_done", "unknown"]
"""What one attempt learned about its effect. A result has None if the attempt learned nothing."""

BEGAN = "began"
BEGAN_IDEMPOTENT = "began, idempotent"
"""The marks that an attempt leaves on the server, in a heartbeat, before the user's code runs."""

GOES_ON = " The run then goes on by itself."
"""Ends the reason for a stall that needs no command once its cause is mended."""


class Link(Record):
    """Points to the previous segment of a run's history."""

    execution: str
    events: int | None = None
    """How many events belong to that segment. Later ones were carried over to the next."""
    archive: str | None = None
    unseen_ms: int | None = None
    """If set, the events that no worker saw before it ended belong to it too, as of this time."""
    entries: int | None = None
    """The length of the run's log at the end of that segment. Without it, a reader must count."""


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
    """None if the state did not change."""
    also: list[str] = []
    """The local nodes that ran after the first."""
    checkpoint: str | None = None
    error: NodeError | None = None
    fate: Fate | None = None
    grant: Grant | None = None
    answer: Json = None
    """An approver's answer, as its validators left it."""
    interrupted: bool = False
    traceback: str | None = None
    """Of `error`."""
    stays: bool | None = None
    """After a catch-up in supersteps: whether the run goes on where it stood, and not at `next`."""
    bypassed: list[str] = []
    """With `stays`: the other catch-ups, to which this one did not lead."""
    copies: list[Handle] = []
    """With `stays`: the states in `Place.copies`, with what the catch-up has written."""
    warning: str | None = None
    """For the run's status, from now on."""


class Faulted(Variant, tag="Faulted"):
    error: NodeError
    retry_seconds: float | None = None
    """None if trying again would not help, or is not allowed."""
    counted: bool = True
    fate: Fate | None = None
    idempotent: bool = False
    raised: bool = False
    """The error came out of an undo's own function. See `Doubt.raised`."""
    traceback: str | None = None
    outage_seconds: float | None = None
    """Set if a model was down: for how long that is to be waited out, once no retry is left."""
    asked_seconds: float = 0.0
    """With `outage_seconds`: the wait that the model's server asked for."""


class Ended(Variant, tag="Ended"):
    status: Literal["failed", "rejected"]
    reason: str
    fate: Fate | None = None


class Asked(Variant, tag="Asked"):
    terms: Terms
    state: Handle | None = None
    objection: str | None = None
    """Why these terms do not admit the yes that the job was to apply."""
    holding: int | None = None
    """If a node asked from inside: how many of its earlier answers still hold."""
    fate: Fate | None = None


class Answered(Variant, tag="Answered"):
    """The yes is valid, and is kept for the node that asked for it from inside."""


class ApprovalStale(Variant, tag="Outgrown"):
    """The grant from `approval` no longer covers what the run is about to do."""

    approval: str
    state: Handle | None = None
    fate: Fate | None = None


class Refused(Variant, tag="Refused"):
    """An edit, answer, message or rollback is not valid. The run is unchanged."""

    reason: str


class NotTaken(Variant, tag="NotTaken"):
    """The message is not for this receive node, but for those in `takers`."""

    takers: list[str]


class Sleeping(Variant, tag="Dozing"):
    until_ms: int


class Keyed(Variant, tag="Keyed"):
    key: str
    waitlist: str


class Spawned(Variant, tag="Spawned"):
    """The child has started, and the run is to wait for it."""

    fate: Fate


class NotYet(Variant, tag="NotYet"):
    """The child is still open, or an event is on its way."""

    closing: bool = False
    child: str | None = None
    """The one for which an errand waits."""


class PartlyUndone(Variant, tag="PartlyUndone"):
    """The child has closed, and some of its effects still stand."""

    reason: str


class Prepared(Variant, tag="Prepared"):
    """The arguments for a `Call`, which hold only if that starts at once."""

    arguments: list[Json]
    rechecked: bool = False
    """A `recheck` has just passed, and that holds only for a moment."""
    fate: Fate | None = None


class Called(Variant, tag="Called"):
    end: CallEnd


class Unstarted(Variant, tag="Unstarted"):
    jobs: list[int]


class Recalled(Variant, tag="Recalled"):
    """The job was taken out of its queue before any worker had it."""


class Opened(Variant, tag="Opened"):
    source: Handle | None = None
    count: int = 1
    firsts: list[str]
    marks: list[str] = []
    state: Handle | None = None
    """The enclosing state, if a recheck refreshed it, or if its plan has changed."""


class Done(Variant, tag="Done"):
    """The job succeeded, and has no data to return."""


class Moved(Variant, tag="Moved"):
    manifest: Manifest
    root: Frame | None = None
    renames: dict[str, str | None] = {}
    notes: list[str] = []
    warnings: list[str] = []
    """Changes of a value that may or may not be meant."""

    @property
    def remarks(self) -> list[str]:
        return [*self.notes, *(f"warns that {warning}" for warning in self.warnings)]


class Planned(Variant, tag="Planned"):
    moved: Moved
    undo: list[LedgerEntry] = []
    """Newest first."""
    keep: list[LedgerEntry] = []
    leave: list[LedgerEntry] = []
    previous: Link | None = None
    unvalidated: Validate | None = None
    """The step is the first of a fork, from before its `--set` was validated."""


class Validated(Variant, tag="Validated"):
    state: Handle | None = None
    """None if no validator changed it."""


class Overtaken(Variant, tag="Overtaken"):
    """The run is as another execution left it: one that a reset ended, or another rollback's."""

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
    """The run cannot go on until an outside problem is fixed."""

    reason: str
    store: bool = False
    needs: list[Handle] = []
    """The state that could not be loaded, if that was the problem."""


class Interrupted(Variant, tag="Interrupted"):
    """The attempt ended without a result, for example because its worker died or was stopped."""

    reason: str
    mark: str | None = None
    crashed: bool = False


Result = (
    Bound
    | Stepped
    | Faulted
    | Ended
    | Asked
    | Answered
    | ApprovalStale
    | Refused
    | NotTaken
    | Sleeping
    | Keyed
    | Spawned
    | NotYet
    | PartlyUndone
    | Prepared
    | Called
    | Unstarted
    | Recalled
    | Opened
    | Done
    | Moved
    | Planned
    | Validated
    | Overtaken
    | ReadyToContinue
    | Outdated
    | HandedBack
    | Stalled
    | Interrupted
)


class Rider(Record):
    """The entry to a block or the exit from one, which a job worked out after its own task.

    The machine takes it in place of a job of its own if that very task is due at once.
    """

    task: str
    """See `Rider.name`."""
    result: Annotated[Opened | Stepped, Tagged()]
    changes: StoredValue | None = None
    labels: DerivedLabels | None = None

    @staticmethod
    def name(node: str, state: Handle, task: Open | Join) -> str:
        """A digest of all that the result depends on."""
        return digest(node, state.to_json(), task.tag, task.to_json())


class Report(Record):
    """What an activity returns: the job's result, with its state changes and usage."""

    format: int
    result: Annotated[Result, Tagged(), stored_as("answer")]
    changes: StoredValue | None = None
    """The list of changes that define the handles in `result`."""
    usage: Usage = Usage()
    options: Manifest | None = None
    """The worker's manifest, if only its options differ from the run's."""
    riders: list[Rider] = []
    final: dict[str, Json] = {}
    """By its name, the state with which the run is about to complete, for the workflow's result.
    That spares whoever waits for it the reading of the whole history. The machine ignores it."""
    event: Published | None = None
    """The event that the job took. One that it only passed leaves no trace in the history."""
    labels: DerivedLabels | None = None
    """None if they have not changed."""
    prompt: RecordedPrompt | None = None
    untried: bool = False
    """The job was an effect or an undo, and its function was not called. Unless a report says so,
    or its result has a fate, the machine takes the outcome to be unknown."""


class LateResult(Record):
    """Word from an attempt at an effect or an undo, after Temporal has given up on its activity."""

    job: int
    key: str
    before: Handle
    base: Handle | None = None
    report: Report
    running_ms: int | None = None
    """If set, the attempt has not ended, and its worker will write again within this time."""
