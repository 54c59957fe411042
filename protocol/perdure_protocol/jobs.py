"""The jobs that the machine sends to workers. One job is one activity, and carries one task."""

from typing import Annotated

from perdure_protocol.decisions import Answer, Decision, Grant
from perdure_protocol.ledger import LedgerEntry
from perdure_protocol.manifest import ActivitySpec, Manifest
from perdure_protocol.outbox import ChildOutcome, Errand
from perdure_protocol.position import CallEnd, Child, ChildResult, Doubt, Frame, NodeError, Outcome
from perdure_protocol.records import Json, Record, Tagged, Variant, stored_as
from perdure_protocol.values import Handle, StoredValue


class RunNode(Variant, tag="Act"):
    """Run a node and choose its edge."""

    room: int = 1
    """How many local nodes in a row this job may run."""
    passed: dict[str, int] = {}
    call_end: CallEnd | None = None


class RunEffect(Variant, tag="Perform"):
    """Do an effect, or settle one that is in doubt, and choose its edge."""

    grants: list[Grant] = []
    doubt: Doubt | None = None
    resolved: dict[str, Json] | None = None
    """Set when a person has confirmed that the effect happened: the state fields that they set."""
    built: list[str] = []
    """As in `RollbackOrder`."""
    kept: LedgerEntry | None = None
    late: Outcome | None = None
    """As in `Resolution`."""
    child: str | None = None
    """The id of the run to start."""
    depth: int = 0
    """How many parents the run itself has above it."""
    labels: dict[str, str] = {}
    """The run's, which its child is to have too."""
    call_end: CallEnd | None = None


class Call(Variant, tag="Call"):
    """Run someone else's activity. No worker of Perdure's gets this job."""

    activity: ActivitySpec
    arguments: list[Json] = []
    start_within_seconds: float | None = None
    """If no worker has taken it by then, it is prepared again."""


class CallEffect(Call, tag="CallEffect"):
    pass


class LookAtChild(Variant, tag="Look"):
    """Count a child's usage. If it has closed, take its outcome and choose the edge."""

    child: Child
    outcome: ChildOutcome | None = None


class Undo(Variant, tag="Undo"):
    versions: dict[str, int] = {}
    doubt: Doubt | None = None
    child: Child | None = None
    call_end: CallEnd | None = None


class Ask(Variant, tag="Ask"):
    """Work out an approval's question and shown values."""


class Notify(Variant, tag="Notify"):
    request: Json
    """An ApprovalRequest."""


class ApplyDecision(Variant, tag="Conclude"):
    """Validate a decision against the state, apply its edit, and choose the edge."""

    decision: Decision
    binding: str
    final: bool = True
    """False for an edit that the rest of a quorum has yet to see."""
    built: list[str] = []
    """As in `RollbackOrder`, for the edit."""
    waited_ms: int | None = None
    """How long the request had been open at a yes. None if there is no rule to check it by."""
    answer_schema: Json = None
    """The type of answer that the request asked for."""


class Deliver(Variant, tag="Deliver"):
    message: StoredValue | None = None
    event: tuple[str, str] | None = None
    """A waitlist and one of its events. With neither that nor a message, the wait timed out."""
    type: str | None = None
    """As in `Message`."""
    ticket: tuple[str, str] | None = None
    """At a timeout: the waitlist and the ticket, for which an event may be on its way."""


class FindKey(Variant, tag="FindKey"):
    """Work out the key for which a receive node waits."""

    known: str | None = None
    """The waitlist on which it has a place already."""


class StartSleep(Variant, tag="Doze"):
    """Work out when a sleep ends."""


class EndSleep(Variant, tag="Wake"):
    """Choose the edge after a sleep."""


class Open(Variant, tag="Open"):
    """Make the first state and choose the first node of each child of a block."""

    grants: list[Grant] = []


class Join(Variant, tag="Join"):
    """Merge the results of a block's children into the state, and choose the edge."""

    source: Handle | None = None
    results: list[ChildResult] = []
    error: NodeError | None = None


class Interrupt(Variant, tag="Interrupt"):
    """Leave an agent, or a block around one, for a message that interrupts it."""

    at: str
    """The node at which the work stopped: the block itself, one inside it, or a `block/END`."""
    key: str | None = None
    """That visit's key, under which it may have streamed a part of a reply."""
    back: str | None = None
    """The receive node to go to, if no `interrupted` edge is taken."""


class Bind(Variant, tag="Bind"):
    """Validate the input, and give the run its manifest."""

    input: StoredValue
    versions: dict[str, int] | None = None
    """The strategy versions that the client wrote the input for, if it knew them."""
    final: bool = False
    """The client has validated the input, and those validators reject their own results."""


class Migrate(Variant, tag="Migrate"):
    manifest: Manifest
    root: Frame | None = None
    owed: list[str] = []
    """The effect nodes whose undo may still be needed."""
    kept: list[str] = []
    """Those whose outcome a rollback has kept."""
    target: tuple[int, str] | None = None
    """The version and fingerprint that `perdure migrate` aims at."""


class RollbackOrder(Record):
    to: int
    set: dict[str, Json] = {}
    built: list[str] = []
    """The classes of the models that `set` was given as. Their validators have run."""
    keep: list[str] = []
    repeat: list[str] = []


class Plan(Variant, tag="Plan"):
    """Plan a rollback's undos and the position it returns to. With no `order`, undo everything."""

    order: RollbackOrder | None = None
    reopens: bool = False
    canceled: bool = False
    """The rollback was canceled, so the job only verifies the history that it reopens."""


class Validate(Variant, tag="Validate"):
    """Run the user's validators on what a fork's `--set` changed, which no client can do."""

    before: Handle
    state: Handle
    built: list[str] = []
    """As in `RollbackOrder`."""


class ContinueAsNew(Variant, tag="Seal"):
    """Snapshot the live states and archive this history, so that a new one can follow it."""

    events: int
    refs: list[str] = []


class Probe(Variant, tag="Probe"):
    """Succeed once a worker can serve the run again."""

    needs: list[Handle] = []
    store: bool = False
    message: StoredValue | None = None
    reports: int = 0
    """How many times a parked job has reported since the run parked."""


class Upgrade(Variant, tag="Upgrade"):
    """Report in the job's format, which is newer than the run's. The run then adopts it."""


class TakeOver(Variant, tag="TakeOver"):
    """Read the run as the execution before this one left it."""

    reset_to: int | None = None
    """The step to which Temporal reset the run. None if it is reopened to take a late result."""


class FindTurn(Variant, tag="FindTurn"):
    """Work out the run's `exclusive=` key."""

    state: Handle
    key: str | None = None
    """The key that the run keeps, if only its waitlist is to be found."""
    known: str | None = None
    """As in `FindKey`."""


class RunErrands(Variant, tag="Errands"):
    errands: list[Annotated[Errand, Tagged()]]


NodeTask = (
    RunNode
    | RunEffect
    | Undo
    | Ask
    | Notify
    | ApplyDecision
    | Deliver
    | StartSleep
    | EndSleep
    | Open
    | Join
    | Interrupt
    | FindKey
    | LookAtChild
    | Call
    | CallEffect
)
RunTask = Bind | Migrate | Plan | Validate | ContinueAsNew | Probe | Upgrade | TakeOver | FindTurn
Step = RunNode | RunEffect | Deliver
"""The tasks that call a node's own function."""


ACTING = (RunEffect.tag, Undo.tag, CallEffect.tag)
"""The tags of the tasks that have side effects, and so are never abandoned."""


class Place(Record):
    """The context of a node's task: its place in the run, its state, and its earlier attempts."""

    node: str
    path: str | None = None
    """None when the path equals `node`."""
    key: str
    state: Handle
    outer: Handle | None = None
    visit: int = 1
    attempt: int = 1
    failures: int = 0
    delays: int = 0
    decision: Decision | None = None
    error: NodeError | None = None
    last_error: NodeError | None = None
    crowd: int = 0
    """How many other jobs were in flight. Their results must all fit in one history."""
    lean: bool = False
    """The node runs for one of many items, so even a small state must travel by reference."""
    in_outage: bool = False
    """It has used up its retries on a model that is down. They count again once that is back."""
    guarded: bool = False
    """A yes guards effects here, so a block that has any is entered only by a job that checks."""
    answers: list[Answer] | None = None
    base: Handle | None = None
    """As in `Location`."""
    copies: "list[Copy] | None" = None
    """For a catch-up in supersteps: the states of the subgraphs in which the run stands, and of
    the branches that hold their base's values."""
    opened: list[str] | None = None
    """For such a catch-up: the maps under it whose items have been drawn from the state."""
    doubted: str | None = None
    """For such a catch-up: an effect under it that is in doubt."""


class Copy(Record):
    graph: str
    state: Handle


class Exit(Record):
    """What it takes to leave a block, given to the job of its last unfinished child."""

    place: Place
    """The block's own. If it shares its state with that child, the state is left empty."""
    source: Handle | None = None
    others: list[ChildResult] = []
    index: int = 0
    """The child's position among them."""

    def join(self, state: Handle) -> Join:
        """The task that is due once the child has ended in that state."""
        own = ChildResult(state=state if self.source else None)
        results = [*self.others[: self.index], own, *self.others[self.index :]]
        return Join(source=self.source, results=results)


class Job(Record):
    number: int
    task: Annotated[NodeTask | RunTask | RunErrands, Tagged()]
    place: Place | None = None
    exits: list[Exit] | None = None
    """The blocks that this job may bring to their end, innermost first. None: bring no riders."""
    uid: str = ""
    subject: str | None = None
    now_ms: int = 0
    version: int = 0
    fingerprint: str = ""
    options: str = ""
    past_graphs: Annotated[list[str], stored_as("left")] = []
    """Fingerprints of the graphs that the run has migrated from under this same version number."""
    pinned: bool = False
    fenced: bool = False
    """An earlier attempt was cut short, so the worker sends a heartbeat before it begins."""
    parked: str | None = None
    """If set, the job retries without writing history while it is stalled for this reason."""
    muted: bool = False
    """The reason keeps changing, so a parked job reports no new one."""
    queue: str | None = None
    """The task queue, if it is not the strategy's own."""
    strategy: str | None = None
    """Set with `queue`, which other strategies may share."""
    waitlist: str | None = None
    """The waitlist whose turn the run has. If the job outlives its activity, it holds that up."""
    labels_mark: str = ""
    """That of the run's `DerivedLabels`."""
    format: int

    @property
    def identity(self) -> tuple[int, str]:
        return self.version, self.fingerprint

    @property
    def name(self) -> str:
        """Its activity's type, such as `pay`, `pay:undo` or `perdure.migrate`."""
        if isinstance(self.task, Call):
            return self.task.activity.name
        if self.place is None:
            return f"perdure.{self.task.tag.lower()}"
        node = self.place.node
        return node if isinstance(self.task, Step) else f"{node}:{self.task.tag.lower()}"
