"""What a job needs from the process that runs it. `perdure_worker` supplies it over Temporal."""

import math
from dataclasses import dataclass, field
from typing import Any, Protocol

from perdure_activities.live_output import Feeds
from perdure_activities.mcp import MCPGateway
from perdure_activities.models.gateway import ModelGateway
from perdure_activities.observer import Observer
from perdure_protocol import limits
from perdure_protocol.jobs import Plan
from perdure_protocol.manifest import Manifest
from perdure_protocol.records import Json
from perdure_protocol.results import Overtaken, Planned, Report
from perdure_protocol.values import Handle
from perdure_store.blob_store import BlobStore
from perdure_store.states import StateCache
from perdure_strategies.graph.builder import Graph
from perdure_strategies.graph.program import Program


class Superseded(BaseException):
    """The server has given up on this attempt, or cannot be asked. It must start nothing."""


@dataclass(frozen=True)
class PlannedRollback:
    """A rollback as the run's history alone has it, before any migration or `--set`."""

    plan: Planned
    manifest: Manifest
    """The run's. That of `plan.moved` is the one it had at the step it goes back to."""
    crosses: bool
    """The run has earlier segments, whose values may not outlast it."""


class Attempt(Protocol):
    """One execution of one job."""

    run_id: str
    execution: str

    @property
    def mark(self) -> str | Report | None:
        """What its last fence recorded."""

    async def fence(self, mark: str | Report) -> None:
        """Records on the server that user code is about to run, or else the answer that counts
        should no other come. Raises Superseded."""

    def expect(self, seconds: float) -> None:
        """Past this time the worker stops vouching for the attempt, even if its loop is stuck."""

    async def value(self, handle: Handle) -> Json: ...

    async def manifest(self, options: str) -> Manifest:
        """The one that the job names by the digest of its options."""

    async def has_left(self, program: Program) -> bool:
        """Whether the run has moved on from that graph to another of the same number."""

    async def rewind(self, task: Plan) -> PlannedRollback | Overtaken:
        """Raises InvalidValue for a rollback that must be refused."""

    async def archive(self, execution: str, events: int | None) -> Json:
        """The first events of one segment of the run."""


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
    searchable: bool = False
    segment_events: int = limits.SEGMENT_EVENTS
    local_batch_seconds: float = math.inf
    migration_timeout: float = limits.MIGRATION_SECONDS
