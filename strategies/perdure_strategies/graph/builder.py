"""Defines `Graph`, the builder. It only collects nodes and edges, which `compiler` checks."""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from datetime import datetime, timedelta
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Generic, Literal, Unpack, overload

from pydantic import BaseModel
from typing_extensions import TypeForm, TypeVar

from perdure_protocol.decisions import ApprovalRequest
from perdure_protocol.labels import LabelValues
from perdure_protocol.manifest import On
from perdure_protocol.position import NodeError
from perdure_protocol.records import Duration, seconds
from perdure_protocol.usage import Budget
from perdure_protocol.waitlists import Key
from perdure_strategies.context import Context
from perdure_strategies.graph import nodes
from perdure_strategies.graph.framework import Framework
from perdure_strategies.graph.nodes import Edge, Function, Migration, Node, NodeRef
from perdure_strategies.graph.signatures import (
    ActivityOptions,
    Hook,
    NodeDecorator,
    NodeOptions,
    R,
    ReceiveDecorator,
    TryOptions,
)

if TYPE_CHECKING:
    from perdure_strategies.agents.models import Model

S = TypeVar("S", bound=BaseModel)
D = TypeVar("D", default=None)
T = TypeVar("T", bound=BaseModel)

_FOR_EFFECTS = {"not_done", "idempotent", "undo", "undo_input", "reconcile", "settle"}


class Graph(Generic[S, D]):
    """Nodes and edges over a state of type S, with dependencies of type D.

    `max_steps` limits the steps since the last message or decision. A row of `local` nodes saves a
    partial result after every `checkpoint_every` nodes. `exclusive` gives a run's key: runs of one
    key take turns, in order of arrival. Only the outermost graph may set that, `budget` and
    `undo_on_failure`.

    `labels` gives the names and values by which a run is found. `record_prompts` keeps each request
    to a model in the store. Both count only on the outermost graph.
    """

    def __init__(
        self,
        name: str,
        state: type[S],
        *,
        version: int = 1,
        deps: type[D] | None = None,
        max_steps: int = 1_000,
        checkpoint_every: int = 10,
        budget: Budget | None = None,
        undo_on_failure: bool = False,
        exclusive: Callable[[S], Key] | None = None,
        labels: Callable[[S], LabelValues] | None = None,
        record_prompts: bool = False,
    ) -> None:
        self.name = name
        self.state = state
        self.version = version
        self._deps = deps
        self._max_steps = max_steps
        self._checkpoint_every = checkpoint_every
        self._budget = budget
        self._undo_on_failure = undo_on_failure
        self._exclusive = exclusive
        self._labels = labels
        self._record_prompts = record_prompts
        self._nodes: list[Node] = []
        self._edges: list[Edge] = []
        self._migrations: list[Migration] = []
        self._lifespan: Callable[[], AsyncIterator[D]] | None = None
        self._generated = False  # True if Perdure built the graph, as for an agent.
        self._conversation: nodes.Conversation | None = None  # Set in an agent's graph.
        self._framework: Framework | None = None  # Set in a graph that runs in supersteps.
        self._called = name  # How the user's code gets at it, for messages.
        self._models: list[Model] = []  # Those that its blocks name, for `perdure doctor`.
        self._problems: list[str] = []  # Found while building, and reported with the rest.

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} version {self.version}>"

    @overload
    def node(self, function: Callable[[S], R], /) -> Callable[[S], R]: ...
    @overload
    def node(self, function: Callable[[S, Context[D]], R], /) -> Callable[[S, Context[D]], R]: ...
    @overload
    def node(
        self, *, local: bool = ..., metered: bool = ..., **options: Unpack[NodeOptions]
    ) -> NodeDecorator[S, D]: ...
    def node(self, function: Function | None = None, **options: Any) -> Any:
        """Decorates a function that changes the state in place. It is retried if it raises."""
        return self._decorate(nodes.Plain, function, options)

    @overload
    def effect(self, function: Callable[[S], R], /) -> Callable[[S], R]: ...
    @overload
    def effect(self, function: Callable[[S, Context[D]], R], /) -> Callable[[S, Context[D]], R]: ...
    @overload
    def effect(
        self,
        *,
        idempotent: bool = ...,
        undo: Hook[S, None, D] | None = ...,
        reconcile: Hook[S, bool, D] | None = ...,
        settle: Duration = ...,
        **options: Unpack[NodeOptions],
    ) -> NodeDecorator[S, D]: ...
    def effect(self, function: Function | None = None, **options: Any) -> Any:
        """Decorates a function that acts on the world, and is never silently repeated.

        An `idempotent` one is retried with the same `ctx.key`. Any other gets one attempt; if its
        outcome is unknown, `reconcile` looks it up, or else a person must resolve it.
        """
        return self._decorate(nodes.Effect, function, options)

    def approval(
        self,
        name: str,
        *,
        question: str | Callable[[S], str],
        show: Sequence[str] | None = None,
        subject: str | None = None,
        editable: Sequence[str] = (),
        answer: Any = None,
        into: str | None = None,
        guards: Sequence[NodeRef] | None = None,
        approvers: Sequence[str] | None = None,
        quorum: int = 1,
        expires: Duration | None = None,
        escalate_after: Duration | None = None,
        escalate_to: Sequence[str] = (),
        notify: Hook[ApprovalRequest, None, D] | None = None,
        recheck: Hook[S, bool, D] | None = None,
        **options: Unpack[TryOptions],
    ) -> Node:
        """Waits for a person. Their yes holds only for the question and the values they saw.

        `answer` is the type of a value that a yes must carry, and `into` a field to put it in.
        """
        return self._add(
            nodes.Approval,
            name=name,
            question=question,
            show=_listed(show),
            subject=subject,
            editable=_listed(editable),
            answer=answer,
            into=into,
            guards=_listed(guards),
            approvers=_listed(approvers),
            quorum=quorum,
            expires=expires,
            escalate_after=escalate_after,
            escalate_to=_listed(escalate_to),
            notify=notify,
            recheck=recheck,
            **options,
        )

    @overload
    def receive(
        self,
        message: type[T],
        *,
        name: str | None = ...,
        key: Callable[[S], Key] | None = ...,
        timeout: Duration | None = ...,
        retries: int = ...,
    ) -> ReceiveDecorator[S, T, D]: ...
    @overload
    def receive(
        self,
        message: TypeForm[T],
        *,
        name: str | None = ...,
        key: Callable[[S], Key] | None = ...,
        timeout: Duration | None = ...,
        retries: int = ...,
    ) -> ReceiveDecorator[S, T, D]: ...
    def receive(
        self,
        message: Any,
        *,
        name: str | None = None,
        key: Callable[[S], Key] | None = None,
        timeout: Duration | None = None,
        retries: int = nodes.DEFAULT_RETRIES,
    ) -> Any:
        """Decorates `(state, message)`, which waits for the next message of that class or union.

        Messages for other receive nodes stay queued. After `timeout` with none for this one, the
        run takes the node's "expired" edge. With `key`, it also takes an event that was published
        for that key.
        """
        options = {"name": name, "message": message, "wait": timeout, "retries": retries}
        return self._decorate(nodes.Receive, None, options | {"key": key})

    def sleep(self, name: str, duration: Duration | Callable[[S], Duration | datetime]) -> Node:
        """Waits on a durable timer. A function of the state may give a length or an end."""
        return self._add(nodes.Sleep, name=name, duration=duration)

    @overload
    def subgraph(self, name: str, body: "Graph[S, D] | Graph[S, None]") -> Node: ...
    @overload
    def subgraph(
        self,
        name: str,
        body: "Graph[T, D] | Graph[T, None]",
        *,
        input: Callable[[S], T],
        output: Callable[[S, T], object] | None = ...,
    ) -> Node: ...
    def subgraph(self, name: str, body: Any, **functions: Any) -> Node:
        """Runs another graph: on this one's state, or on a state of its own made by `input`."""
        return self._add(nodes.Subgraph, name=name, body=body, **functions)

    @overload
    def child(
        self,
        name: str,
        strategy: "Graph[T, Any]",
        *,
        input: Callable[[S], T],
        output: Callable[[S, T], object] | None = ...,
        wait: bool = ...,
    ) -> Node: ...
    @overload
    def child(
        self,
        name: str,
        strategy: str,
        *,
        input: Callable[[S], BaseModel | Mapping[str, Any]],
        output: Callable[[S, dict[str, Any]], object] | None = ...,
        wait: bool = ...,
    ) -> Node: ...
    def child(
        self, name: str, strategy: Any, *, input: Any, output: Any = None, wait: bool = True
    ) -> Node:
        """Starts a run of another strategy, once. With `wait`, `output` gets its final state.

        It is an effect, whose undo cancels the child and undoes the child's own effects.
        """
        options = {"strategy": strategy, "input": input, "output": output, "waits": wait}
        return self._add(nodes.Child, name=name, **options)

    def activity(
        self,
        name: str,
        activity: str,
        *,
        task_queue: str,
        input: Hook[S, object, D] | None = None,
        output: Callable[[S, Any], object] | None = None,
        returns: Any = None,
        effect: bool = False,
        **options: Unpack[ActivityOptions],
    ) -> Node:
        """Calls a Temporal activity that another worker serves, in any language.

        `input` gives its argument, or a tuple of several. `output` gets its result, as JSON or as
        the type `returns`. With `effect`, it has the promises and the options of an effect.
        """
        given: dict[str, Any] = {"input": input, "output": output, "returns": returns, **options}
        if isinstance(given.get("not_done"), Iterable):
            given["not_done"] = _listed(given["not_done"])
        if not effect and (unfit := sorted(given.keys() & _FOR_EFFECTS)):
            self._problems.append(f"'{name}' takes {', '.join(unfit)} only with effect=True")
            given = {key: value for key, value in given.items() if key not in unfit}
        kind = nodes.EffectActivity if effect else nodes.PlainActivity
        return self._add(kind, name=name, activity=activity, task_queue=task_queue, **given)

    def map(
        self,
        name: str,
        body: "Graph[T, D] | Graph[T, None]",
        *,
        over: Callable[[S], Iterable[T]],
        into: Callable[[S, list[T]], object] | None = None,
        concurrency: int = 8,
        on_error: Literal["block", "skip"] | Callable[[T, NodeError], T | None] = "block",
    ) -> Node:
        """Runs `body` once for each item. `into` gets their final states, in input order.

        An item that is out of retries blocks the run, unless `on_error` skips it or is a function
        that gives a result in its place.
        """
        options = {"over": over, "into": into, "concurrency": concurrency, "on_error": on_error}
        return self._add(nodes.Map, name=name, body=body, **options)

    def parallel(self, name: str, *branches: NodeRef) -> Node:
        """Runs nodes of this graph at once, each on a copy of the state, and merges the copies."""
        return self._add(nodes.Parallel, name=name, branches=list(branches))

    def edge(
        self,
        source: NodeRef,
        target: NodeRef,
        *,
        when: Callable[[S], object] | None = None,
        on: On | None = None,
    ) -> None:
        """Edges with `when` are tried in order, and the plain edge is the fallback."""
        self._edges.append(Edge(source, target, when, on))

    def chain(self, *steps: NodeRef) -> None:
        """Adds a plain edge from each node to the next."""
        self._edges += [Edge(source, target) for source, target in pairwise(steps)]

    def lifespan(self, function: Callable[[], AsyncIterator[D]]) -> Callable[[], AsyncIterator[D]]:
        """Decorates an async generator that yields `ctx.deps`. A worker opens and closes it."""
        self._lifespan = function
        return function

    def migration(
        self,
        *,
        from_version: int,
        to_version: int | None = None,
        nodes: Mapping[str, str | Callable[[dict[str, Any]], str | None] | None] | None = None,
        catch_up: Sequence[str] = (),
        skip: Sequence[str] = (),
        ask_again: Sequence[str] = (),
    ) -> Migration:
        """Declares how runs move on from a version. It may decorate a converter of their state.

        `nodes` maps old names to new ones. A new node that a run has already gone past must be
        listed in `catch_up` or `skip`.
        """
        migration = Migration(
            from_version=from_version,
            to_version=from_version + 1 if to_version is None else to_version,
            nodes=dict(nodes or {}),
            catch_up=_listed(catch_up),
            skip=_listed(skip),
            ask_again=_listed(ask_again),
        )
        self._migrations.append(migration)
        return migration

    def _built_in(self, *writes: str) -> nodes.Node:
        """Marks the node that was added last as one of Perdure's own."""
        node = self._nodes[-1]
        assert isinstance(node, nodes.Plain)
        node.built_in, node.writes = True, writes
        return node

    def _decorate(self, kind: type[Node], function: Function | None, options: Any) -> Any:
        def add(function: Function) -> Function:
            name = options.get("name") or getattr(function, "__name__", repr(function))
            self._add(kind, **{**options, "name": name, "function": function})
            return function

        return add if function is None else add(function)

    def _add(self, kind: type[Node], **options: Any) -> Node:
        known = [field.name for field in fields(kind) if field.init and field.name != "function"]
        for key, value in list(options.items()):
            if key not in known and key != "function":
                self._problems.append(
                    f"'{options['name']}' cannot take {key}=. It takes: {', '.join(known)}"
                )
                del options[key]
            elif key in nodes.DURATIONS and isinstance(value, int | float | timedelta):
                options[key] = seconds(value)
        self._nodes.append(kind(**options))
        return self._nodes[-1]


def _listed(values: Sequence[Any] | None) -> Any:
    """A bare string is one name, not a sequence of letters."""
    if values is None:
        return None
    return [values] if isinstance(values, str) else list(values)
