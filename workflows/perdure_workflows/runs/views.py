"""The models that the client returns about runs. The CLI's `--json` prints them unchanged."""

from collections import Counter
from datetime import datetime
from typing import Literal

from pydantic import Field

from perdure_protocol.decisions import ApprovalRequest, moment
from perdure_protocol.ledger import LedgerEntry
from perdure_protocol.patches import Patch
from perdure_protocol.records import Json, View
from perdure_protocol.run import Entry, EntryKind, Message
from perdure_protocol.statuses import OPEN, State
from perdure_protocol.usage import Usage


class Unresolved(View):
    """Something that waits for `resolve`."""

    kind: Literal["effect", "kept", "undo"]
    """An effect in doubt, one that may be the same as a kept one, or an undo that failed."""
    node: str
    key: str
    """Its `ctx.key`. An undo's is not its effect's."""
    attempt: str
    """An opaque token, which binds a `resolve` to this attempt."""

    def _is(self, effect: str | None, attempt: str | None) -> bool:
        """Whether a `resolve` with these arguments may mean this one."""
        return effect in (None, self.node, self.key) and attempt in (None, self.attempt)


class QueuedMessage(View):
    """A message that no receive node has taken yet. Format 1 records no `by`, `at` or `takers`."""

    id: str
    by: str | None
    at: datetime | None
    message: Json
    """None if it is so large that it is kept in the store."""
    takers: list[str] | None
    """The receive nodes that it waits for. None until it has met one that does not take it."""
    interrupts: bool = False

    @classmethod
    def of(cls, queued: Message) -> "QueuedMessage":
        at = None if queued.at_ms is None else moment(queued.at_ms)
        return cls(
            id=queued.id,
            by=queued.by,
            at=at,
            message=queued.body.value,
            takers=queued.takers,
            interrupts=queued.interrupts,
        )


class Status(View):
    id: str
    strategy: str
    version: int | None
    """None until a worker has taken the run."""
    status: State
    at: list[str]
    step: int
    reason: str | None
    usage: Usage
    approvals: list[ApprovalRequest]
    pinned: bool = False
    unresolved: list[Unresolved] = []
    queued: list[QueuedMessage] = []
    warnings: list[str] = []
    """What turned out otherwise than the run had been told, such as an effect done twice."""
    parent: str | None = None
    children: list[str] = []
    """The latest hundred. The ledger has them all."""
    labels: dict[str, str] = {}
    traceback: str | None = None
    """The user's frames of the exception that `reason` tells of."""

    @property
    def closed(self) -> bool:
        return self.status not in OPEN


class RunSummary(View):
    """A run as a worker last described it. `Run.status` also reflects later events."""

    id: str
    strategy: str
    version: int | None
    status: State
    at: list[str]
    reason: str | None
    started_at: datetime
    labels: dict[str, str] = {}
    cause: str | None = None
    """If it is blocked: the id under which `causes` lists it."""


class Effect(View):
    node: str
    key: str
    step: int
    status: Literal["intended", "done", "not_done", "unknown", "undone", "kept", "left"]
    child: str | None = Field(default=None, exclude_if=lambda child: child is None)
    """The run that it starts."""

    @classmethod
    def of(cls, entry: LedgerEntry) -> "Effect":
        return cls(
            node=entry.path, key=entry.key, step=entry.step, status=entry.status, child=entry.child
        )


class StandingEffect(Effect):
    """An effect that stands, or may, in a run or in one of its descendants."""

    run: str
    has_undo: bool


class InDoubt(View):
    """An effect, or the undo of one, that began and was not seen to end."""

    kind: Literal["effect", "undo"]
    node: str
    key: str
    """The key to look up. An undo's is not its effect's."""
    effect_key: str


class RollbackPlan(View):
    """What a rollback would do with each effect on its way, newest first."""

    to: int
    undo: list[Effect]
    keep: list[Effect]
    repeat: list[Effect]
    undecided: list[Effect]
    """These have no undo or are in doubt, so the rollback is refused until each is decided."""
    in_doubt: list[InDoubt] = []
    again: list[Effect] = []
    """Those to undo, to repeat or already undone that the run can come to, and would do again."""
    in_children: list[StandingEffect] = []
    """What stands in the runs that those effects started, and in their descendants."""
    token: str = ""
    """An opaque token, which binds a rollback to this preview."""


class LogEntry(View):
    step: int
    at: datetime
    kind: EntryKind
    node: str | None
    summary: str
    """Perdure's own words and the names of nodes."""
    detail: str | None
    """May hold values, comments and the text of errors."""
    by: str | None
    usage: Usage | None
    checkpoint: str | None
    abandoned: bool
    """A rollback went back past this entry."""
    changes: Patch | None = None
    traceback: str | None = None

    @classmethod
    def of(cls, entry: Entry, *, abandoned: bool) -> "LogEntry":
        counts = Counter(entry.also).items()
        names = ", ".join(name if count == 1 else f"{name} {count} times" for name, count in counts)
        also = f", then {names}" if names else ""
        return cls(
            step=entry.step,
            at=moment(entry.at_ms),
            kind=entry.kind,
            node=entry.path,
            summary=entry.summary + also,
            detail=entry.detail,
            traceback=entry.traceback,
            by=entry.by,
            usage=entry.usage,
            checkpoint=entry.checkpoint,
            abandoned=abandoned,
        )

    def redacted(self) -> "LogEntry":
        """A copy without anything that came from the state, a prompt, a comment or an error."""
        return self.model_copy(
            update=dict.fromkeys(["detail", "checkpoint", "changes", "traceback"])
        )


class Receipt(View):
    """Says that an event is kept, or has been taken already."""

    id: str
    duplicate: bool
    """An event of this id had been published for this key, so this one changed nothing."""
    expires_at: datetime


class UntakenEvent(View):
    id: str
    strategy: str
    key: str
    message: Json
    type: str | None
    """The name of its class, if it was published as an instance."""
    by: str | None
    at: datetime
    expires_at: datetime
    status: Literal["kept", "offered", "expired"]
    run: str | None
    """The run to which it is offered, which has yet to take it or let it go."""
