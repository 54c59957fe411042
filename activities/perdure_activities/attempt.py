"""Defines what a job needs from its worker. `perdure_worker` implements it on Temporal."""

import math
from dataclasses import dataclass, field
from typing import Any, Protocol

from perdure_activities.live_output import Feeds
from perdure_activities.mcp import MCPGateway
from perdure_activities.models.gateway import ModelGateway
from perdure_activities.observer import Observer
from perdure_activities.peers import Peers
from perdure_protocol import limits
from perdure_protocol.jobs import Plan
from perdure_protocol.ledger import LedgerEntry
from perdure_protocol.manifest import Manifest
from perdure_protocol.records import Json
from perdure_protocol.results import Link, Overtaken, Planned, Report
from perdure_protocol.values import Handle
from perdure_store.blob_store import BlobStore
from perdure_store.states import StateCache
from perdure_strategies.graph.builder import Graph
from perdure_strategies.graph.program import Program
from perdure_strategies.migration.held import Queued


class Superseded(BaseException):
    """The server gave up on this attempt, or is unreachable. The attempt must start nothing."""


@dataclass(frozen=True)
class PlannedRollback:
    """A rollback planned from the run's history, before any migration or `--set` is applied."""

    plan: Planned
    manifest: Manifest
    """The run's current manifest. `plan.moved` holds the one it had at the target step."""
    crosses: bool
    """The run has earlier segments, whose values may be deleted while it still needs them."""


class Attempt(Protocol):
    """One attempt at one job."""

    run_id: str
    execution: str

    @property
    def peers(self) -> Peers: ...

    @property
    def mark(self) -> str | Report | None:
        """What the last call of `fence` recorded."""

    async def fence(self, mark: str | Report) -> None:
        """Records on the server that user code is about to run, or a partial result to use if
        the worker is lost. Raises Superseded."""

    def expect(self, seconds: float) -> None:
        """Sets a deadline after which heartbeats stop, even if the event loop is stuck."""

    async def value(self, handle: Handle) -> Json: ...

    async def manifest(self, options: str) -> Manifest:
        """The run's manifest whose options have this digest."""

    async def manifest_at(self, step: int) -> Manifest | None:
        """The manifest that the run had at a step. None if its past no longer reaches that far."""

    async def undoing(self) -> LedgerEntry:
        """The effect that this job undoes."""

    async def inbox(self) -> list[Queued]: ...

    async def has_left(self, program: Program) -> bool:
        """Whether the run has moved from `program` to another graph of the same version."""

    async def plan_rollback(self, task: Plan) -> PlannedRollback | Overtaken:
        """Plans a rollback from history. Raises InvalidValue if it must be refused."""

    async def predecessor(self) -> Overtaken:
        """The run as the execution before this one left it."""

    async def log_length(self, events: int) -> int | None:
        """After so many events of this segment. None if that is not cheap to find out."""

    async def archive(self, link: Link) -> Json:
        """One segment of the run, as an archive."""


@dataclass
class Services:
    """What the jobs of one worker share."""

    blobs: BlobStore | None = None
    deps: dict[Graph[Any, Any], object] = field(default_factory=dict)
    models: ModelGateway = field(default_factory=ModelGateway)
    mcp: MCPGateway = field(default_factory=MCPGateway)
    cache: StateCache = field(default_factory=StateCache)
    feeds: Feeds = field(default_factory=Feeds)
    observer: Observer = field(default_factory=Observer)
    offline: bool = False
    """No MCP server may be asked for its tools, as in a replay."""
    searchable: bool = False
    segment_events: int = limits.SEGMENT_EVENTS
    local_batch_seconds: float = math.inf
    migration_timeout: float = limits.MIGRATION_SECONDS
