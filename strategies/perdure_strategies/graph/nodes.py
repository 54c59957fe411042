"""The kinds of node, each holding the user's functions and options. `Graph` makes them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Protocol, TypeAlias, TypeVar

from perdure_protocol.manifest import Kind, On
from perdure_protocol.records import Json
from perdure_strategies.graph.queues import Queue
from perdure_strategies.state.model import StateModel

Function: TypeAlias = Callable[..., Any]
F = TypeVar("F", bound=Callable[..., dict[str, Any]])

DEFAULT_RETRIES = 3
DEFAULT_TIMEOUT = 600.0
DEFAULT_BACKOFF = 1.0
DEFAULT_SETTLE = 30.0

OPTIONAL_DURATIONS = ("expires", "escalate_after", "wait", "heartbeat_timeout")
DURATIONS = ("timeout", "backoff", "settle", "duration", *OPTIONAL_DURATIONS)
"""The fields that hold seconds."""


@dataclass(kw_only=True, eq=False)
class Node:
    """A node of a graph. Pass it to `edge` and `chain`."""

    kind: ClassVar[Kind]

    name: str
    retries: int = DEFAULT_RETRIES
    timeout: float = DEFAULT_TIMEOUT
    backoff: float = DEFAULT_BACKOFF
    outer: bool = False
    """Whether the node reads the enclosing graph's state, as `ctx.outer`."""
    arguments: StateModel[Any] | None = field(default=None, init=False)
    """On a tool's node: the types of the arguments that its state holds as JSON."""
    asks: bool = field(default=False, init=False)
    """Its function may open a request, with `questions.ask`."""
    asks_about: str | None = field(default=None, init=False)
    """The field that an edit of such a request is relative to."""
    # These three are for a graph that runs in supersteps, and are as in `NodeSpec`.
    deferred: bool = field(default=False, init=False)
    undeclared: bool = field(default=False, init=False)
    input_schema: Json = field(default=None, init=False)


@dataclass(kw_only=True, eq=False)
class Plain(Node):
    kind = "node"

    function: Function
    local: bool = False
    metered: bool = False
    """The node makes a model request, so it starts only while some budget is left."""
    queue: Queue | str | None = None
    built_in: bool = field(default=False, init=False)
    """Perdure wrote its function, which reaches models and memory only through its context."""
    writes: tuple[str, ...] = field(default=(), init=False)
    """Of a built-in node: the fields that a model's reply goes into, if the user chose them."""


@dataclass(kw_only=True, eq=False)
class Effect(Node):
    kind = "effect"

    function: Function
    idempotent: bool = False
    undo: Function | None = None
    reconcile: Function | None = None
    settle: float = DEFAULT_SETTLE
    queue: Queue | str | None = None


def _no_function(state: object) -> None:
    """Stands for the function of a node whose work is done elsewhere."""


@dataclass(kw_only=True, eq=False)
class Child(Effect):
    """Starts a run. Its id follows from the visit's key, so to start it again does no harm."""

    function: Function = field(default_factory=lambda: _no_function, init=False)
    idempotent: bool = field(default=True, init=False)
    strategy: object
    """Should be a `Graph` or a name."""
    input: Function
    output: Function | None = None
    waits: bool = True

    @property
    def strategy_name(self) -> str:
        return str(getattr(self.strategy, "name", self.strategy))


@dataclass(kw_only=True, eq=False)
class Activity(Node):
    """Calls an activity that someone else's worker serves."""

    function: Function = field(default_factory=lambda: _no_function, init=False)
    activity: str
    task_queue: str
    input: Function | None = None
    output: Function | None = None
    returns: Any = None
    heartbeat_timeout: float | None = None
    encrypt: bool = True


@dataclass(kw_only=True, eq=False)
class PlainActivity(Activity, Plain):
    local: bool = field(default=False, init=False)
    metered: bool = field(default=False, init=False)
    queue: Queue | str | None = field(default=None, init=False)


@dataclass(kw_only=True, eq=False)
class EffectActivity(Activity, Effect):
    not_done: list[str] = field(default_factory=list)
    """The types of error by which the activity says that it did nothing."""
    undo_input: Function | None = None
    undo_activity: str | None = field(default=None, init=False)
    """Takes the place of `undo`, if that was given as a name."""
    queue: Queue | str | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        given: object = self.undo
        if isinstance(given, str):
            self.undo, self.undo_activity = None, given


@dataclass(kw_only=True, eq=False)
class Approval(Node):
    kind = "approval"

    question: str | Function
    show: list[str] | None = None
    subject: str | None = None
    """A field that `show` and `editable` are relative to. With no `show`, all of it is shown."""
    editable: list[str] = field(default_factory=list)
    answer: Any = None
    into: str | None = None
    guards: list["NodeRef"] | None = None
    approvers: list[str] | None = None
    quorum: int = 1
    expires: float | None = None
    escalate_after: float | None = None
    escalate_to: list[str] = field(default_factory=list)
    notify: Function | None = None
    recheck: Function | None = None
    on_edit: Callable[[Any, Any], None] | None = field(default=None, init=False)
    """Given the state before and after an edit, it validates what the state's class cannot."""
    shows: Callable[[Json], dict[str, Json]] | None = field(default=None, init=False)
    """Gives the shown values from the state's JSON, in place of `show`."""


@dataclass(kw_only=True, eq=False)
class Receive(Node):
    kind = "receive"

    function: Function
    message: Any
    """A pydantic class, or a union of them."""
    wait: float | None = None
    key: Function | None = None


@dataclass(kw_only=True, eq=False)
class Sleep(Node):
    kind = "sleep"

    duration: float | Function


@dataclass(kw_only=True, eq=False)
class Subgraph(Node):
    kind = "subgraph"

    body: object
    """Should be a `Graph`. The compiler checks that."""
    input: Function | None = None
    """None if the body works on the enclosing graph's own state."""
    output: Function | None = None


@dataclass(kw_only=True, eq=False)
class Map(Node):
    kind = "map"

    body: object
    over: Function
    into: Function | None = None
    concurrency: int = 1
    on_error: Literal["block", "skip"] | Function = "block"
    of_calls: bool = field(default=False, init=False)
    """Its items are the tool calls of an agent, which may be dropped, and may write the state."""


@dataclass(kw_only=True, eq=False)
class Parallel(Node):
    kind = "parallel"

    branches: list["NodeRef"]


@dataclass(kw_only=True, eq=False)
class FanOut(Node):
    kind = "fan_out"

    concurrency: int


NodeRef: TypeAlias = Node | Function | str
"""A node, its decorated function or its name; or START or END."""


@dataclass(frozen=True)
class Edge:
    source: NodeRef
    target: NodeRef
    when: Function | None = None
    on: On | None = None
    handoff: bool = False
    join: tuple[str, ...] = ()
    """As in `EdgeSpec`, with names that are relative to the graph."""


class Conversation(Protocol):
    """What an interrupt and a migration need to know of the agent behind a graph."""

    stream: bool

    def has_finished(self, state: Any) -> bool:
        """Whether the messages end with an answer, or with a handoff that this agent has."""

    def break_off(self, state: Any, node: str, shown: str) -> None:
        """Closes a turn that was interrupted at that node, which had streamed `shown`."""


@dataclass(kw_only=True, eq=False)
class Migration:
    """How runs of one version become runs of a later one. As a decorator, it takes the function
    that converts their state."""

    from_version: int
    to_version: int
    nodes: dict[str, str | Function | None]
    catch_up: list[str]
    skip: list[str]
    ask_again: list[str]
    convert: Function | None = None

    def __call__(self, convert: F) -> F:
        self.convert = convert
        return convert
