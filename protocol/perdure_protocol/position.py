"""A run's position: a tree of frames, one for each graph that the run is inside.

A frame's stay at one node is a visit. A visit to a block holds the frames of the block's children.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from perdure_protocol import limits
from perdure_protocol.causes import Cause
from perdure_protocol.decisions import Answer, Decision, Grant, Request
from perdure_protocol.manifest import END, Manifest, join, leaf, parent
from perdure_protocol.records import Json, Record, View, stored_as
from perdure_protocol.usage import Usage
from perdure_protocol.values import Handle


class NodeError(View):
    """The exception that sent a run along an error edge."""

    node: str
    type: str
    message: str

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


INTERRUPTED = NodeError(node="", type="Interrupted", message="")
"""The result of a tool call that an interrupt kept from running."""
DROPPED = NodeError(node="", type="Dropped", message="")
"""The result of a tool call that was given up, and of which no more can be said."""


class Doubt(Record):
    """Marks an effect as in doubt: an attempt began, and its outcome is unknown."""

    since_ms: int
    idempotent: bool = False
    """Whether the code that made that attempt declared it safe to repeat."""
    raised: bool = False
    """The attempt was at an undo, and ended in an exception. A client's `resume` retries it."""
    cause: NodeError | None = None
    """What the attempt raised, if anything."""


class Outcome(Record):
    """The states before and after an effect, with the step and the versions that they are of."""

    path: str
    before: Handle
    after: Handle
    base: Handle | None = None
    step: int
    versions: dict[str, int]


class Resolution(Record):
    """A confirmation that an effect in doubt did happen: a person's, or its own late result."""

    command: str
    set: dict[str, Json] = {}
    built: list[str] = []
    late: Outcome | None = None
    """What it did to a state that the run has since migrated."""


class Child(Record):
    """The run that a visit starts, or that an undo takes back."""

    id: str
    since_ms: int | None = None
    """When the wait for it began. None until it is known to have started."""
    counted: Usage = Usage()
    """How much of its usage the parent's has."""
    inherited: bool = False
    """As in `LedgerEntry`."""


class CallEnd(Record):
    """How a call of someone else's activity ended."""

    activity: str = ""
    value: Json = None
    unreadable: str | None = None
    """It completed, but its result cannot be used, for this reason."""
    error: NodeError | None = None
    final: bool = False
    """The error says that no retry can help."""
    doubted: bool = False
    """An earlier call was in doubt already."""


class Outage(Record):
    """A model's outage, through which a blocked visit is tried again at a slow pace."""

    since_ms: int
    until_ms: int


class Progress(Record):
    """Tracks the attempts at one piece of work: a visit, an undo or a run task."""

    job: int | None = None
    doing: str | None = None
    """The tag of the task that `job` was given."""
    attempts: int = 0
    failures: int = 0
    """The node's own exceptions, which count against `retries`."""
    crashes: int = 0
    """How many workers died while running this work."""
    losses: int = 0
    """How many attempts passed their heartbeat timeout, whether or not they had begun."""
    delays: int = 0
    """How many attempts failed without counting against `retries`. Includes the crashes."""
    stalls: int = 0
    """How many attempts in a row were stalled, interrupted or turned away. See `limits.STALLS`."""
    not_before_ms: int | None = None
    lease_ms: int | None = None
    """Until then, an attempt that Temporal has given up on counts as still at work."""
    trouble: str | None = None
    """Why the last attempt failed, or why the work is blocked."""
    last_error: NodeError | None = None
    traceback: str | None = None
    """Of the exception that `trouble` tells of, or that left the doubt."""
    blocked: bool = False
    cause: Cause | None = None
    """Why it was last blocked."""
    outage: Outage | None = None
    stalled: bool = False
    """The last attempt lacked the store or a key. It is retried automatically, with backoff."""
    key: str | None = None
    intended: bool = False
    """The ledger has an entry under `key`."""
    doubt: Doubt | None = None
    resolution: Resolution | None = None
    queue: str | None = None
    """The task queue of its latest job, if that is not the strategy's own."""
    recalled: bool = False
    """The run has asked whether that job still lies in its queue."""
    child: Child | None = None
    call_end: CallEnd | None = None
    """Kept until a job has turned it into a step or a failure."""

    @property
    def did_happen(self) -> bool:
        """Its effect's activity has completed. The doubt only holds it until that is recorded."""
        return bool(self.doubt and self.call_end and self.call_end.error is None)

    def start_afresh(self) -> None:
        self.failures = self.crashes = self.losses = self.delays = self.stalls = 0
        self.not_before_ms = self.trouble = self.last_error = None
        self.cause = self.outage = None
        self.traceback = self.traceback if self.doubt else None
        self.blocked = self.stalled = False


class Visit(Progress):
    node: str
    since: int = 0
    """The step after which the visit began."""
    detour: Annotated[Literal["catch_up", "ask_again"] | None, stored_as("errand")] = None
    abandons: list[str] = []
    """For a catch-up: the finished effects that switching to a new route would leave behind."""
    new_routes: list[str] | None = None
    """For a catch-up: the nodes that count as a new route, as they were passed before its place."""
    request: Request | None = None
    reasked: bool = False
    """An earlier request for this visit was superseded."""
    verify: bool = False
    """The state may have changed since the request opened, so its terms must be checked again."""
    twin: str | None = None
    """The key of an effect kept for another item. A person must say if this is the same effect."""
    wake_ms: int | None = None
    message: str | None = None
    block: "Block | None" = None
    acted: bool = False
    """This visit, or one nested in it, did an effect."""
    answers: list[Answer] | None = None
    """To the questions that its node has asked from inside, in order."""
    decided: list[str] | None = None
    """As in `Frame`, taken over from the children that have ended."""

    @property
    def awaited(self) -> Child | None:
        """The child that it has started, and now waits for."""
        return self.child if self.child and self.child.since_ms is not None else None

    @property
    def has_outcome(self) -> bool:
        """Whether its effect has ended, and only has to be recorded."""
        return bool(self.resolution or (self.call_end and self.doubt))

    @property
    def yet_to_happen(self) -> bool:
        """Its effect is in the ledger, and no attempt at it is in doubt."""
        return self.intended and self.doubt is None

    @property
    def unsettled(self) -> bool:
        """Whether the visit may need `perdure resolve`."""
        return self.doubt is not None or self.twin is not None


class ChildResult(Record):
    state: Handle | None = None
    error: NodeError | None = None


class Block(Record):
    """The progress of a block, whose children are numbered from 0.

    A fan-out's children are branches in the very graph that it stands in. Each visits one node.
    """

    kind: Literal["subgraph", "map", "parallel", "fan_out"]
    source: Handle | None = None
    """The children's first states, or the one that all branches copy. None if state is shared."""
    count: int = 1
    firsts: list[str]
    """Each child's first node, or a single one for all."""
    marks: list[str] = []
    """In a map with effects, a short digest of each item, to recognise it if the order changes.
    In a fan-out, that of each branch's own input, or "" if it has none."""
    started: int = 0
    frames: dict[int, "Frame"] = {}
    results: dict[int, ChildResult] = {}
    failing: dict[int, NodeError] = {}
    """Children that have failed for good, but whose other branches have not stopped yet."""
    error: NodeError | None = None
    """Set once the block as a whole is to take its error edge."""

    def first(self, index: int) -> str:
        return self.firsts[index % len(self.firsts)]

    def mark(self, index: int) -> str:
        return self.marks[index] if self.marks else str(index)

    def state(self, index: int) -> Handle | None:
        if self.source is None or self.kind == "parallel":
            return self.source
        return self.source.item(index)


class Frame(Record):
    graph: str = ""
    state: Handle | None = None
    """None if the frame shares the enclosing frame's state."""
    stack: list[Visit] = []
    """The current visit, with any detours on top of it, which run first. Empty at END."""
    key_seed: Annotated[str, stored_as("trail")] = ""
    """Goes into each visit's key, so that keys differ between frames."""
    keyed: dict[str, int] = {}
    """How many keys each node has had. Migrations do not rename these, so no key is repeated."""
    passed: dict[str, int] = {}
    """How often each node was passed. The latest comes last."""
    acted: list[str] = []
    """The nodes in `passed` that did an effect."""
    steps: int = 0
    """Steps taken since the last message or decision."""
    short_waits: int = 0
    """How many waits in a row took no time to speak of."""
    grants: list[Grant] = []
    decision: Decision | None = None
    error: NodeError | None = None
    decided: list[str] | None = None
    """The nodes whose latest visit took a person's word, and for which no grant would ask again."""


@dataclass(frozen=True, slots=True)
class Location:
    """A visit, and its place in the tree."""

    visit: Visit
    frame: Frame
    above: "Location | None" = None
    index: int = 0

    def outwards(self) -> Iterator["Location"]:
        loc: Location | None = self
        while loc is not None:
            yield loc
            loc = loc.above

    def detours(self) -> Iterator["Location"]:
        """The detours that suspend this visit or a block around it, and the visits inside them."""
        for loc in self.outwards():
            for each in all_visits(loc.frame, loc.above, loc.index):
                if each.visit is loc.visit:
                    break
                yield each

    @property
    def owner(self) -> "Location":
        """The nearest location, looking outwards, whose frame has a state of its own."""
        return next(loc for loc in self.outwards() if loc.frame.state is not None)

    @property
    def state(self) -> Handle:
        state = self.owner.frame.state
        assert state is not None
        return state

    @property
    def home(self) -> "Location":
        """Like `owner`, but looks past parallel branches, whose states are only copies."""
        owners = (loc for loc in self.outwards() if loc.frame.state is not None)
        return next(loc for loc in owners if not (loc.block and loc.block.kind == "parallel"))

    @property
    def block(self) -> Block | None:
        """The block that contains this location's frame."""
        return self.above.visit.block if self.above else None

    @property
    def in_map(self) -> bool:
        return self.block is not None and self.block.kind == "map"

    @property
    def is_branch(self) -> bool:
        return self.block is not None and self.block.kind == "fan_out"

    @property
    def is_item(self) -> bool:
        """Whether its frame is one of several that may visit the same node."""
        block = self.block
        return self.in_map or bool(block and self.is_branch and block.mark(self.index))

    @property
    def base(self) -> Handle | None:
        """In a branch of a fan-out: the state whose values it works on."""
        return self.above.state if self.above and self.is_branch else None

    @property
    def number(self) -> int:
        """Which visit to its node this is, in its graph."""
        frames = (self.frame, self.above.frame) if self.above and self.is_branch else (self.frame,)
        return sum(frame.passed.get(self.visit.node, 0) for frame in frames) + 1

    @property
    def lean(self) -> bool:
        """Whether it is inside a block with so many children that their states go by reference."""
        return any(s.block and s.block.count > limits.INLINE_ITEMS for s in self.outwards())

    @property
    def is_failing(self) -> bool:
        """Whether a block around it has failed, or has failed in this child."""
        return any(
            e.block and (e.block.error or e.index in e.block.failing) for e in self.outwards()
        )

    @property
    def guarded(self) -> bool:
        """Whether a yes that is not used up may guard effects here."""
        return any(grant.shown is not None for grant in self.home.frame.grants)

    @property
    def items(self) -> list[str]:
        """The mark of the current item in each enclosing map, innermost first."""
        return [s.block.mark(s.index) for s in self.outwards() if s.block and s.is_item]

    @property
    def path(self) -> str:
        if self.above is None or parent(self.visit.node) != self.frame.graph:
            return self.visit.node
        index = f"[{self.index}]" if self.is_item else ""
        if self.is_branch:
            return join(parent(self.above.path), leaf(self.visit.node)) + index
        return f"{self.above.path}{index}/{leaf(self.visit.node)}"


def decisions_counted_on(manifest: Manifest, root: Frame | None) -> list[str]:
    """The nodes in `decided` after which the run may come to an effect without being asked."""
    found: list[str] = []
    for loc in all_visits(root):
        here, *around = (each.visit.node for each in loc.outwards())
        later = any(manifest.may_act_after(node) for node in around)
        for node in loc.frame.decided or ():
            after = manifest.may_come_to([node]) - {END} if node in manifest.nodes else ()
            deferred = (name for name in after if manifest.nodes[name].deferred)
            ahead = manifest.may_come_to([here, *deferred], without=node)
            if any(map(manifest.acts, ahead - {END})) or (later and END in ahead):
                found.append(node)
        if loc.visit.decided and (later or manifest.acts(here) or manifest.may_act_after(here)):
            found += loc.visit.decided
    return [*dict.fromkeys(found)]


def item_numbers(path: str) -> list[str]:
    """Which item a path is at in each map on it, outermost first."""
    return re.findall(r"\[(\d+)\]", path)


def node_at(path: str) -> str:
    return re.sub(r"\[\d+\]", "", path)


def active_visits(frame: Frame | None) -> Iterator[Location]:
    """The visits that may have work now, outermost first."""
    return _visits(frame, None, 0, slice(-1, None))


def all_visits(
    frame: Frame | None, above: Location | None = None, index: int = 0
) -> Iterator[Location]:
    """Every visit, including those that are suspended under a detour."""
    return _visits(frame, above, index, slice(None, None, -1))


def _visits(
    frame: Frame | None, above: Location | None, index: int, part: slice
) -> Iterator[Location]:
    if frame is not None:
        for visit in frame.stack[part]:
            yield (loc := Location(visit, frame, above, index))
            for number, child in list(visit.block.frames.items()) if visit.block else ():
                yield from _visits(child, loc, number, part)
