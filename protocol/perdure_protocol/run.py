"""`Run` and its parts: the machine's whole state, as plain data that survives continue-as-new."""

import copy
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from perdure_protocol.decisions import Decision
from perdure_protocol.jobs import Bind, Probe, RollbackOrder, TakeOver, Validate
from perdure_protocol.labels import DerivedLabels
from perdure_protocol.ledger import LedgerEntry, LostAttempt, Undoing
from perdure_protocol.limits import SEGMENT_EVENTS
from perdure_protocol.manifest import Manifest
from perdure_protocol.outbox import ChildOutcome, Errand, Offer
from perdure_protocol.position import Frame, Progress, all_visits
from perdure_protocol.records import Record, Tagged, View, stored_as
from perdure_protocol.results import LateResult, Link
from perdure_protocol.statuses import Closed
from perdure_protocol.usage import Budget, Usage
from perdure_protocol.values import Handle, StoredValue
from perdure_protocol.waitlists import Ticket

EntryKind = Literal[
    "start",
    "step",
    "try",
    "effect",
    "undo",
    "request",
    "decision",
    "message",
    "command",
    "migration",
    "upgrade",
    "rollback",
    "blocked",
    "end",
]


class Entry(Record):
    """A line of the log. Most are derived from events, but an opening stores a few."""

    kind: EntryKind
    at_ms: int
    step: int
    summary: str
    """Holds only Perdure's own words and node names, so it is safe to share."""
    detail: str | None = None
    """May hold the words and values of users and models."""
    traceback: str | None = None
    node: str | None = None
    path: str | None = None
    by: str | None = None
    usage: Usage | None = None
    since: int | None = None
    """For a step, the step before its visit began. For a rollback, the step that it went to."""
    enters: bool = False
    """True if the step entered a block. Any other step at a block leaves it."""
    also: list[str] = []
    checkpoint: str | None = None
    before: Handle | None = None
    after: Handle | None = None
    effect: LedgerEntry | None = None
    renames: dict[str, str | None] = {}


class Verdict(View):
    """The outcome of a command. It is `pending` while it needs a worker to settle it."""

    outcome: Literal["accepted", "refused", "pending"]
    reason: str | None = None
    decided_by: str | None = None
    """Who decided, if a decision was refused because it came second."""

    @property
    def accepted(self) -> bool:
        return self.outcome == "accepted"


class Ending(Record):
    status: Closed
    reason: str | None = None
    undo: bool = False
    """The run must undo its effects, and those undos are not planned yet."""
    logged: bool = False
    held_until_ms: int | None = None
    """Until then it stays open for its parent to undo it."""


class Rollback(Record):
    command: str
    order: RollbackOrder
    by: str | None = None
    reopens: bool = False
    canceled: bool = False
    unwinds: bool = False
    """Nobody asked for it: it only reopens a child, which is to undo its effects."""


class Message(Record):
    """A message in the inbox. One that was queued in format 1 has only the first three fields."""

    id: str
    body: StoredValue
    size: int
    by: str | None = None
    at_ms: int | None = None
    type: str | None = None
    """The name of its class, if the sender gave an instance, which was therefore validated."""
    takers: list[str] | None = None
    """The receive nodes that take it. None until it has met one that does not."""
    interrupts: bool = False


class Past(Record):
    """A request that is no longer open. With no decision, it was superseded or withdrawn."""

    decision: Decision | None = None


class Parent(Record):
    id: str
    key: str
    """The key of the effect that started the child."""
    depth: int = 1
    waits: bool = True


class Outbox(Progress):
    """What the run has yet to tell other workflows. It does not close before that is done."""

    errands: list[Annotated[Errand, Tagged()]] = []
    sending: int = 0
    """How many of them the job in flight has."""
    after_child: str | None = None
    """The child that must stop before they are done."""
    put_off: int = 0
    """How many times in a row they had to wait for that."""


class Segment(Record):
    """The bookkeeping for one Temporal execution. Each new execution starts a fresh one."""

    events: int = 0
    size: int = 0
    postponed: int = 0
    """Continue-as-new is postponed until the segment has this many events, or is nearly too big."""
    borrowed: bool = False
    """The run's states are in a history that it took over, so it is to continue as new at once."""
    timers: list[int] = []
    heavy: dict[int, int] = {}
    """The sizes of the large jobs in flight, by job number."""
    eager: bool = True
    published: str | None = None
    late: list[Entry] = []
    """Entries logged since continue-as-new began, which the archive therefore lacks."""
    upgrade: int = 0
    """The newest format to which a worker has asked to upgrade the run."""


# The fields that each kind of copy keeps. A new execution keeps all but `segment`.
_FORKED = {"format", "pinned", "subject", "budget", "segment_events", "given_labels", "derived"}
_EXPORTED = {"uid", "origin", "manifest", "past_graphs", "step", "usage", "reroute_warning"}
_EXPORTED |= {"written", "warnings", "has_children", "children", "exclusive"}
_EXPORTED |= {"ending", "epoch", "intents", "owed", "kept", "undos", "inbox", "unvalidated"}
_SHELL = {"format", "uid", "subject", "manifest", "searchable", "step", "jobs", "verdicts"}
_SHELL |= {"unanswered", "given_labels", "derived"}
_COPIED = {"fork": _FORKED, "export": _FORKED | _EXPORTED, "shell": _SHELL}


class Run(Record):
    format: int = 1
    """Selects the machine's rules. See `format1_rules`."""
    uid: str = ""
    """Tells this run from any other that ever had its id. An import keeps its source's uid."""
    origin: str = ""
    """A digest of what the run was started with."""
    written: str | None = None
    """As in `Opening`."""
    opened_ms: int = 0
    """When the run began, or was last reopened."""
    reopened: bool = False
    """The run had closed, and a rollback opened it again."""
    subject: str | None = None
    """The person whom the run is about."""
    given_labels: dict[str, str] = {}
    derived: DerivedLabels = DerivedLabels()
    bind: Bind | None = None
    manifest: Manifest | None = None
    past_graphs: Annotated[list[str], stored_as("left")] = []
    """Fingerprints of the graphs that the run has left under its current version number."""
    pinned: bool = False
    root: Frame | None = None
    step: int = 0
    usage: Usage = Usage()
    others_usage: Usage = Usage()
    """The part of `usage` that other runs spent: its children, or the run that it is a copy of."""
    budget: Budget | None = None
    spent: str | None = None
    paused: bool = False
    reroute_warning: Annotated[str | None, stored_as("held")] = None
    """Set until a person rules on a reset, or on a detour's route that leaves effects behind."""
    warnings: list[str] = []
    ending: Ending | None = None
    closed: bool = False

    epoch: int = 0
    """Counts rollbacks. It is part of each key, so an effect done again has a new one."""
    intents: int = 0
    """Counts effects and rollbacks. A rollback is refused if this changed since its check."""
    owed: list[str] = []
    kept: list[LedgerEntry] = []
    undos: list[Undoing] = []
    rollback: Rollback | None = None
    unvalidated: Validate | None = None
    lost: list[LostAttempt] = []
    late: list[LateResult] = []
    """These wait for a job under the same key to end, or for `takeover`."""
    takeover: TakeOver | None = None
    """Set while the run is a shell, and the execution before this one holds its true state."""

    inbox: list[Message] = []
    outbox: Outbox | None = None
    tickets: list[Ticket] = []
    tickets_made: int = 0
    unanswered: list[Offer] = []
    """What a shell was offered. It cannot tell yet whether those tickets are its own."""
    exclusive: tuple[str, str] | None = None
    """The run's `exclusive=` key, and its waitlist."""
    rekey: bool = False
    """That key is to be worked out, or worked out again."""
    parent: Parent | None = None
    has_children: bool = False
    children: list[str] = []
    """The latest that it has started. The ledger has them all."""
    ending_children: list[str] = []
    """The awaited children that have said that they end, since the run last looked at them."""
    outcomes: dict[str, ChildOutcome] = {}
    told_outcome: bool = False
    stopping: list[str] = []
    """The children that an exclusive run has canceled."""
    told_children: Literal["hold", "cancel"] | None = None
    """What a run that ends has told its children, unless another has started since."""
    told_others: bool = False
    """The run is about to close, and has told its parent and its waitlists."""
    verdicts: dict[str, Verdict] = {}
    requests: int = 0
    past: dict[str, Past] = {}
    withdrawn: dict[str, str] = {}
    """By node, the binding of a request that a rollback or an interrupt withdrew. Someone may be
    reading it."""

    jobs: int = 0
    run_task: Annotated[Progress, stored_as("chore")] = Progress()
    """The progress of the current run task: work on the whole run, done one task at a time."""
    outdated: bool = False
    target: tuple[int, str] | None = None
    turned_away_on: str | None = None
    """The named queue whose worker could not serve the run. A migration or a probe goes there."""
    handed_back: int = 0
    option_changes: int = 0
    """How often the manifest's options have changed since the last step or command."""
    probe: Probe | None = None
    stall: str | None = None

    searchable: bool = False
    segment_events: int = SEGMENT_EVENTS
    segment: Segment = Segment()
    previous: Link | None = None

    @property
    def graph(self) -> Manifest:
        assert self.manifest is not None
        return self.manifest

    @property
    def labels(self) -> dict[str, str]:
        return self.given_labels | self.derived.values

    @property
    def newest_format(self) -> int:
        """The format needed to replay the history. It exceeds `format` while an upgrade is due."""
        return max(self.format, self.segment.upgrade)

    @property
    def upgrade_due(self) -> bool:
        return self.newest_format > self.format

    def clone(self) -> "Run":
        """A deep copy, except that it shares what may be large and is never changed in place."""
        copies: dict[int, object] = {id(self.manifest): self.manifest}
        copies[id(self.verdicts)] = dict(self.verdicts)
        for block in filter(None, (loc.visit.block for loc in all_visits(self.root))):
            for part in (block.results, block.marks, block.firsts):
                copies[id(part)] = part.copy()
        return copy.deepcopy(self, copies)

    def copy_for(
        self, purpose: Literal["fork", "export", "shell", "execution"], **changes: Any
    ) -> "Run":
        """A shallow copy with only the fields that `purpose` keeps."""
        kept = _COPIED.get(purpose) or Run.model_fields.keys() - {"segment"}
        return Run(**{name: getattr(self, name) for name in kept} | changes)

    def all_progress(self) -> Iterator[Progress]:
        yield self.run_task
        yield from self.undos[:1]
        if self.outbox is not None:
            yield self.outbox
        yield from (loc.visit for loc in all_visits(self.root))
