"""The records that the store keeps beside large values: remembered facts, and live output."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from perdure_protocol.records import Duration, Json, Record, View, digest

Scope = Literal["user", "strategy", "application"]


@dataclass(frozen=True)
class Topic:
    """One concept about one subject."""

    subject: str | None
    scope: Scope
    concept: str


@dataclass
class Edit:
    """One attempt's changes to a topic. Facts are identified by their digests."""

    keep: int
    expires: Duration | None
    added: dict[str, Json]
    removed: set[str]
    cleared: bool = False

    def copy(self) -> "Edit":
        return Edit(self.keep, self.expires, dict(self.added), set(self.removed), self.cleared)

    def drops(self, value: Json) -> bool:
        return self.cleared or digest(value) in self.removed


class Fact(View):
    id: str
    concept: str
    subject: str | None
    scope: Scope
    strategy: str | None
    """The strategy that can see the fact, if `scope` is "strategy"."""
    value: Json
    run: str
    at: datetime
    expires_at: datetime | None


class StoredFact(Record):
    fact: Fact
    origin: str
    """The key of the visit that first wrote the fact."""


class OutputBatch(Record):
    """An entry of a feed: what one attempt emitted in a tenth of a second."""

    uid: str
    key: str
    """The visit's key. Of its attempts, only the one with the highest `job` counts."""
    job: int
    at_ms: int
    """When the job was scheduled, which places its output in the log."""
    number: int
    """Numbers the attempt's batches, to detect duplicates: an uncertain write is repeated."""
    items: list[tuple[str, Json]] = []
    """Each is a node's path and what it emitted."""
    failed: bool = False
    cut: bool = False
    """The visit was interrupted. What it has shown stands, and nothing more of it counts."""


@dataclass
class Showing:
    """How far a reader of a feed has come in the output of one visit."""

    job: int = 0
    number: int = 0

    def take(self, batch: OutputBatch) -> Literal["ignore", "append", "replace"]:
        """What the visit's next batch does to what has been shown of it."""
        if (batch.job, batch.number) <= (self.job, self.number):
            return "ignore"
        replaces = not batch.cut and (batch.failed or batch.job > self.job)
        self.job, self.number = batch.job, batch.number
        return "replace" if replaces else "append"
