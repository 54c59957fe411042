"""The cause of a blocked run, in a form that is the same for all the runs that it blocks."""

from typing import Literal

from perdure_protocol.records import Record, digest

CauseKind = Literal[
    "failed",
    "undo_failed",
    "in_doubt",
    "lookup_failed",
    "kept",
    "lost_workers",
    "loop",
    "budget",
    "migration",
    "stalled",
    "held",
]


class Cause(Record):
    kind: CauseKind
    node: str | None = None
    error: str | None = None
    """The type of the exception, if there was one."""
    message: str | None = None
    """The start of that exception's text, which may differ from run to run."""
    retrying: bool = False
    """The run waits out a model's outage."""

    def id(self, strategy: str) -> str:
        return digest(strategy, self.node, self.kind, self.error)[:8]
