"""Defines `Context`, which tells a node about its run and gives it the worker's services."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Protocol, cast

from typing_extensions import TypeVar

from perdure_protocol.decisions import Answer, Decision
from perdure_protocol.errors import InvalidValue, PerdureError
from perdure_protocol.limits import NAME_CHARS
from perdure_protocol.position import NodeError
from perdure_protocol.records import Json
from perdure_protocol.usage import Usage
from perdure_strategies.memory import Memory

if TYPE_CHECKING:  # Reading a run imports this module, and should not import the agents.
    from perdure_strategies.agents.models import ModelReply, ModelRequest
    from perdure_strategies.agents.tools import MCPTools, RemoteTool
    from perdure_strategies.state.model import StateModel

D_co = TypeVar("D_co", covariant=True, default=object)


class World(Protocol):
    """The services that a worker gives to one attempt of one node."""

    offline: bool
    """It is a replay, so no model or MCP server may be asked."""

    def emit(self, data: Json) -> None: ...

    async def complete(
        self,
        request: "ModelRequest",
        on_text: Callable[[str], None] | None,
        on_usage: Callable[[Usage], None],
    ) -> "ModelReply": ...

    async def list_tools(self, server: "MCPTools") -> "list[RemoteTool]": ...

    async def call_tool(self, server: "MCPTools", name: str, arguments: dict[str, Any]) -> object:
        """Returns what a Python tool might: text, JSON, or a list of those and of images."""


@dataclass(kw_only=True)
class Context(Generic[D_co]):
    """A node's optional second argument. In a unit test, make one with the fields you need."""

    deps: D_co = field(default=cast(Any, None))
    run_id: str = ""
    subject: str | None = None
    """The person whom the run is about, if it was started with one."""
    node: str = ""
    """The node's path, such as `research[17]/fetch`."""
    key: str = ""
    """Identifies this visit of this node. Pass it to external services as the idempotency key."""
    attempt: int = 1
    visit: int = 1
    """Counts this node's visits since the run entered the graph that holds it."""
    decision: Decision | None = None
    """The latest decision in this graph."""
    error: NodeError | None = None
    """Set in the node that an error edge leads to."""
    last_error: NodeError | None = None
    """In a retry, what the node raised before."""
    outer: Any = None
    """A copy of the enclosing graph's state, in a node declared with `outer=True`."""
    _outer_source: "tuple[StateModel[Any], Json] | None" = field(
        default=None, init=False, repr=False
    )
    """The model and the JSON that `outer` was loaded from."""
    _usage: Usage = field(default_factory=Usage, init=False, repr=False)
    """What this attempt has spent so far."""
    _world: World | None = field(default=None, repr=False)
    _memory: Memory | None = field(default=None, repr=False)
    _checkpoint: str | None = field(default=None, init=False, repr=False)
    _answers: Sequence[Answer] = field(default=(), repr=False)
    _asked: int = field(default=0, init=False, repr=False)
    """How many of those answers the node has been given in this attempt."""

    @property
    def memory(self) -> Memory:
        """Facts that outlive the run. A Context made by hand recalls only its own writes."""
        if self._memory is None:
            self._memory = Memory(self.subject)
        return self._memory

    def checkpoint(self, name: str) -> None:
        """Names the checkpoint that this step ends with, for `rollback --to` and `fork --to`."""
        if not 0 < len(name) <= NAME_CHARS or name.isdecimal():
            raise InvalidValue(
                f"A checkpoint's name has 1 to {NAME_CHARS} characters, not all digits."
            )
        self._checkpoint = name

    def spend(self, usage: Usage) -> None:
        """Adds to the run's usage and counts against its budget, even if this attempt fails."""
        self._usage += usage

    def emit(self, data: Json) -> None:
        """Shows `data` to whoever watches the run. It does not go into history."""
        if self._world is not None:
            self._world.emit(data)


class Offline(BaseException):
    """Stops a node that a replay runs, before it reaches outside. It says why, in a sentence."""


running: ContextVar[Context[Any]] = ContextVar("perdure.context")


def current() -> Context[Any]:
    """The context of the node that is running, for code that is not handed `ctx`."""
    if (ctx := running.get(None)) is None:
        raise PerdureError(
            "perdure.current() was called outside a node. In a thread that a node starts, run "
            "the function with contextvars.copy_context().run."
        )
    return ctx


def world_of(ctx: Context[Any]) -> World:
    """The worker's services, for built-in nodes that call models and MCP servers."""
    if ctx._world is None:
        raise PerdureError("This Context was made by hand, so no worker stands behind it.")
    return ctx._world
