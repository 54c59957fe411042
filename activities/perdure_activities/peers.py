"""Defines what a job may ask of other workflows: waitlists, child runs and its run's parent."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from perdure_protocol.errors import Unavailable
from perdure_protocol.events import Opening
from perdure_protocol.manifest import Manifest
from perdure_protocol.outbox import Errand
from perdure_protocol.records import Json
from perdure_protocol.results import NotYet
from perdure_protocol.statuses import State
from perdure_protocol.usage import Usage
from perdure_strategies.graph.program import Program


class PeerTrouble(Unavailable):
    """Another workflow cannot be reached or read. The run waits, and the node uses up no retry."""


@dataclass(frozen=True)
class ChildView:
    status: State
    reason: str | None
    usage: Usage
    closing: bool
    """It has told its parent that it ends, or is about to."""
    manifest: Manifest | None
    final: Json = None


class Peers(Protocol):
    """Each method raises PeerTrouble, and may be called again with no harm."""

    async def waitlist(self, strategy: Manifest, key: str, *, exclusive: bool) -> str:
        """The id of a key's waitlist."""

    async def is_full(self, waitlist: str) -> bool: ...

    async def is_offered(self, waitlist: str, ticket: str) -> bool: ...

    async def run_errands(self, errands: Sequence[Errand]) -> list[int]:
        """Returns the run's jobs that no worker has taken, if an errand asks for those."""

    async def start_child(
        self, strategy: Program | str, id: str, input: Json, opening: Opening
    ) -> None: ...

    async def child(self, id: str) -> ChildView | None:
        """None if Temporal has no such run."""

    async def undo_child(self, id: str, key: str) -> list[str] | NotYet:
        """Has a run undo its effects. Once it has closed, returns those that still stand."""
