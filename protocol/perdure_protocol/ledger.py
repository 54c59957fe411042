"""The entries of the ledger, which records a run's effects and what became of each."""

from typing import Literal

from perdure_protocol.position import Progress
from perdure_protocol.records import Record, digest
from perdure_protocol.usage import Usage
from perdure_protocol.values import Handle


class LedgerEntry(Record):
    """One intended effect, and what is known of it.

    intended   its attempt may begin at any moment
    done       it happened
    not_done   it certainly did not
    unknown    an attempt began, and its end was not seen
    undone     its undo has run
    kept       a rollback did not undo it; the run reuses its outcome when it comes there again
    left       a rollback did not undo it, and its outcome is not reused
    """

    key: str
    node: str
    path: str
    items: list[str] = []
    status: Literal["intended", "done", "not_done", "unknown", "undone", "kept", "left"]
    step: int
    """The step that recorded the effect, or the upcoming step if none has yet."""
    before: Handle | None = None
    after: Handle | None = None
    base: Handle | None = None
    """In a branch of a fan-out: the state whose values `before` and `after` go with."""
    versions: dict[str, int] = {}
    """The strategy versions under which `before` and `after` were written."""
    began_after: int | None = None
    """For a late result: the run's step when the attempt began. `step` may be of a later graph."""
    inherited: bool = False
    """The effect belongs to the run that this one was forked from, so this run never undoes it."""
    repeat: bool = False
    """It is a second call under another entry's key. It has no state, and is never undone."""
    child: str | None = None
    """The run that it starts."""
    awaiting: bool = False
    """`after` lacks that run's outcome, so whoever reuses the entry must wait for it."""
    counted: Usage = Usage()
    """With `awaiting`: as in `Child`."""

    @property
    def undo_key(self) -> str:
        return digest(self.key, "undo")

    @property
    def written_at(self) -> int:
        """A step at which the run had the graph that wrote `before` and `after`."""
        return self.step if self.began_after is None else self.began_after

    def with_status(self, status: str) -> "LedgerEntry":
        return self.model_copy(update={"status": status})

    def renamed(self, renames: dict[str, str | None]) -> "LedgerEntry":
        return self.model_copy(update={"node": renames.get(self.node) or self.node})


class Undoing(Progress):
    """A pending undo, and the attempts at it."""

    effect: LedgerEntry
    canceled: bool = False
    """A cancel came while its job was in flight, so it is given up unless that job does it."""


class LostAttempt(Record):
    """An attempt at an effect or an undo that had begun when its worker was taken for dead.

    That worker may be alive, and report later. This is what the run needs to place that report.
    """

    job: int
    key: str
    undo: bool = False
    effect: LedgerEntry
    """With the status and step that the ledger last gave it, and no states."""
    step: int
    graph: tuple[int, str]
    """The run's step, version and fingerprint at the time."""
    idempotent: bool = False
    first: bool = True
    """No earlier attempt was in doubt."""
    others: Literal["unknown", "found", "done"] | None = None
    """The most that other attempts have told since. `found`, by `reconcile`, is the least."""
