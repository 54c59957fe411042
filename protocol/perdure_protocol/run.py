"""All that the machine remembers. It is plain data, so that it can cross into a new history."""

import copy
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from perdure_protocol.decisions import Decision
from perdure_protocol.jobs import Bind, Probe, RollbackOrder
from perdure_protocol.ledger import LedgerEntry, Undoing
from perdure_protocol.limits import SEGMENT_EVENTS
from perdure_protocol.manifest import Manifest
from perdure_protocol.position import Frame, Progress, all_visits
from perdure_protocol.records import Record, View, stored_as
from perdure_protocol.results import Link
from perdure_protocol.statuses import Closed
from perdure_protocol.usage import Budget, Usage
from perdure_protocol.values import Handle, StoredValue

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
    """A line of the log. The machine derives these from events; they are not stored."""

    kind: EntryKind
    at_ms: int
    step: int
    summary: str
    """Perdure's own words and the names of nodes, so it is safe to share."""
    detail: str | None = None
    """May hold the words and values of users and models."""
    node: str | None = None
    path: str | None = None
    by: str | None = None
    usage: Usage | None = None
    since: int | None = None
    """For a step, the step before its visit began. For a rollback, the step that it went to."""
    enters: bool = False
    """The step went into a block. Any other step at a block comes out of it."""
    also: list[str] = []
    checkpoint: str | None = None
    before: Handle | None = None
    after: Handle | None = None
    effect: LedgerEntry | None = None
    renames: dict[str, str | None] = {}


class Verdict(View):
    """What became of a command. It is `pending` where only a worker can settle it."""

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
    """Its undos have yet to be planned."""
    logged: bool = False


class Rollback(Record):
    command: str
    order: RollbackOrder
    by: str | None = None
    reopens: bool = False
    canceled: bool = False


class Message(Record):
    id: str
    body: StoredValue
    size: int


class Past(Record):
    """A request that is no longer open. With no decision, it was superseded or withdrawn."""

    decision: Decision | None = None


class Segment(Record):
    """What belongs to one Temporal execution, and starts anew with the next."""

    events: int = 0
    size: int = 0
    postponed: int = 0
    """No seal is tried before this many events."""
    timers: list[int] = []
    heavy: dict[int, int] = {}
    """The sizes of the large jobs in flight, by their numbers."""
    eager: bool = True
    published: str | None = None
    late: list[Entry] = []
    """Logged since the seal began, and so missing from the archive."""
    upgrade: int = 0
    """The newest format that a worker has asked the run to rise to."""


# What a copy of a run keeps. A new execution, after a continue-as-new or a reopening, keeps all.
_FORKED = {"format", "pinned", "subject", "budget", "segment_events"}
_EXPORTED = {"uid", "origin", "manifest", "past_graphs", "step", "usage", "reroute_warning"}
_EXPORTED |= {"ending", "epoch", "intents", "owed", "kept", "undos", "inbox"}
_COPIED = {"fork": _FORKED, "export": _FORKED | _EXPORTED}


class Run(Record):
    format: int = 1
    """It picks the machine's rules. See `format1`."""
    uid: str = ""
    """Tells it from any other run that ever had its id. An import shares its source's."""
    origin: str = ""
    """A digest of what it was started with."""
    opened_ms: int = 0
    """When it began, or was last reopened."""
    reopened: bool = False
    """It had closed, and a rollback opened it again."""
    subject: str | None = None
    """The person whom it is about."""
    bind: Bind | None = None
    manifest: Manifest | None = None
    past_graphs: Annotated[list[str], stored_as("left")] = []
    """The fingerprints that it has moved on from under its present version number."""
    pinned: bool = False
    root: Frame | None = None
    step: int = 0
    usage: Usage = Usage()
    budget: Budget | None = None
    spent: str | None = None
    paused: bool = False
    reroute_warning: Annotated[str | None, stored_as("held")] = None
    """Why a person must agree to the route that a catch-up chose."""
    ending: Ending | None = None
    closed: bool = False

    epoch: int = 0
    """Counts rollbacks. It is part of each key, so an effect done again has a new one."""
    intents: int = 0
    """Counts effects and rollbacks. A rollback names the count at which it was checked."""
    owed: list[str] = []
    kept: list[LedgerEntry] = []
    undos: list[Undoing] = []
    rollback: Rollback | None = None

    inbox: list[Message] = []
    verdicts: dict[str, Verdict] = {}
    requests: int = 0
    past: dict[str, Past] = {}
    withdrawn: dict[str, str] = {}
    """By node, the binding of a request that a rollback took from whoever was reading it."""

    jobs: int = 0
    run_task: Annotated[Progress, stored_as("chore")] = Progress()
    """The work on the run as a whole, of which there is one piece at a time."""
    outdated: bool = False
    target: tuple[int, str] | None = None
    handed_back: int = 0
    probe: Probe | None = None
    stall: str | None = None

    searchable: bool = False
    segment_events: int = SEGMENT_EVENTS
    segment: Segment = Segment()
    previous: Link | None = None

    @property
    def graph(self) -> Manifest:
        """The manifest of a run that is bound."""
        assert self.manifest is not None
        return self.manifest

    @property
    def newest_format(self) -> int:
        """What it takes to replay its history. It is above `format` while an upgrade is due."""
        return max(self.format, self.segment.upgrade)

    def clone(self) -> "Run":
        """A copy that can be changed. It shares the manifest, which never is."""
        return copy.deepcopy(self, {id(self.manifest): self.manifest})

    def copy_for(self, purpose: Literal["fork", "export", "execution"], **changes: Any) -> "Run":
        """A run with the fields that such a copy keeps. It shares their parts with this one."""
        kept = _COPIED.get(purpose) or Run.model_fields.keys() - {"segment"}
        return Run(**{name: getattr(self, name) for name in kept} | changes)

    def all_progress(self) -> Iterator[Progress]:
        yield self.run_task
        yield from self.undos[:1]
        yield from (loc.visit for loc in all_visits(self.root))
