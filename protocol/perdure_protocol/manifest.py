"""The manifest: a strategy as plain data. A run carries its own, so old code need not be kept.

The manifest is flat. A node is named by its path without indexes (`research/fetch`). A nested graph
has the name of the block that contains it, and the outermost graph is named "".
"""

from collections.abc import Callable, Container, Iterable, Iterator
from typing import Final, Literal, TypeAlias

from perdure_protocol.records import Json, Record, digest
from perdure_protocol.state_schema import names_in
from perdure_protocol.usage import Budget

START: Final = "START"
END: Final = "END"
FAN_OUT: Final = "__superstep__"
"""The node at which a graph that runs in supersteps has several positions. See `supersteps`."""

Kind: TypeAlias = Literal[
    "node", "effect", "approval", "receive", "sleep", "subgraph", "map", "parallel", "fan_out"
]
On: TypeAlias = Literal["rejected", "expired", "error", "interrupted"]

BLOCKS: Final = ("subgraph", "map", "parallel")
READY_MADE_STEPS: Final = 10**9
"""The `max_steps` of the graphs that Perdure builds."""


class EdgeSpec(Record):
    to: str
    on: On | None = None
    conditional: bool = False
    handoff: bool = False
    """An agent's model takes this edge. The fingerprint ignores that."""
    join: list[str] | None = None
    """In supersteps: the edge is taken once each of these nodes, its own source too, has run."""


class ActivitySpec(Record):
    """An activity that someone else's worker serves."""

    name: str
    task_queue: str
    timeout_seconds: float
    heartbeat_seconds: float | None = None
    encrypt: bool = True
    undo: str | None = None
    """The activity that undoes it."""


class NodeSpec(Record):
    kind: Kind
    edges: list[EdgeSpec] = []
    child: str | None = None
    """For an effect that starts a run: the name of that run's strategy."""
    deferred: bool = False
    """In supersteps: it waits until no other node is due."""
    # The rest are options, which the fingerprint ignores.
    local: bool = False
    metered: bool = False
    outer: bool = False
    idempotent: bool = False
    undo: bool = False
    concurrency: int = 1
    tolerant: bool = False
    wait_seconds: float | None = None
    show: list[str] | None = None
    subject: str | None = None
    accepts: Json = None
    """The JSON schema of a message or a typed answer."""
    arguments: Json = None
    """The JSON schema of a tool's arguments, or of a task's own input. Format 1 leaves it out."""
    # An approval's rule, as in `Terms`. A manifest of format 1 leaves it out.
    editable: list[str] = []
    approvers: list[str] | None = None
    quorum: int = 1
    escalate_seconds: float | None = None
    escalate_to: list[str] = []
    # Where its work is done or found. No manifest of format 1 has these, nor `child`.
    keyed: bool = False
    key_code: str | None = None
    """A digest of its key function, so that a run notices most changes to that."""
    queue: str | None = None
    activity: ActivitySpec | None = None
    detached: bool = False
    """It does not wait for its child."""
    asks: bool = False
    """It may open a request from inside."""
    undeclared: bool = False
    """In supersteps: its code may lead to any node of its graph, whatever its edges."""

    @property
    def routing(self) -> list[Json]:
        return [
            self.child,
            self.keyed,
            self.key_code,
            self.queue,
            self.activity and self.activity.to_json(),
            self.asks or self.kind == "fan_out",
        ]


class GraphSpec(Record):
    name: str
    version: int
    entry: list[EdgeSpec]
    max_steps: int
    state: Json = None
    """The JSON schema of the graph's state. None if it shares the enclosing graph's state."""


class Manifest(Record):
    graphs: dict[str, GraphSpec]
    nodes: dict[str, NodeSpec]
    fingerprint: str
    """A digest of the nodes, edges, nested graphs and state shapes. Releases compute it in
    different ways, so one graph may have two fingerprints: `Program.matches` decides.
    """
    options: str
    """A digest of the whole manifest."""
    budget: Budget | None = None
    undo_on_failure: bool = False
    exclusive: bool = False
    key_code: str | None = None
    """As in `NodeSpec`, for `exclusive=`."""
    format: int = 1

    def named(self, fingerprint: str) -> "Manifest":
        """A copy with that fingerprint, and with the `options` digest recomputed."""
        named = self.model_copy(update={"fingerprint": fingerprint, "options": ""})
        named.options = digest(named.to_json())[:12]
        return named

    @property
    def name(self) -> str:
        return self.graphs[""].name

    @property
    def version(self) -> int:
        return self.graphs[""].version

    @property
    def identity(self) -> tuple[int, str]:
        return self.version, self.fingerprint

    @property
    def versions(self) -> dict[str, int]:
        """Each nested strategy's version, by name. The outermost version is under the key ""."""
        # A ready-made block's graph is always version 1, and must not hide a strategy of its name.
        nested = {g.name: g.version for g in sorted(self.graphs.values(), key=lambda g: g.version)}
        return nested | {"": self.version}

    @property
    def inputs(self) -> dict[str, Json]:
        """What says how the values that nodes are given are read, beyond the states' shapes."""
        nodes = {name: [s.accepts, s.arguments, s.outer] for name, s in self.nodes.items()}
        return {"nodes": nodes, "states": [names_in(graph.state) for graph in self.graphs.values()]}

    @property
    def routing(self) -> dict[str, Json]:
        """The options that a run must know before its next step. Format 1 has none of them."""
        nodes = {name: spec.routing for name, spec in self.nodes.items() if any(spec.routing)}
        return nodes | ({"": self.key_code} if self.exclusive else {})

    @property
    def has_keys(self) -> bool:
        return self.exclusive or any(spec.keyed for spec in self.nodes.values())

    def edges(self, node: str) -> list[EdgeSpec]:
        return self.nodes[node].edges

    def edges_from(self, source: str, graph: str) -> list[EdgeSpec]:
        """Like `edges`, for a source that may be the START of `graph`."""
        return self.graphs[graph].entry if source == START else self.edges(source)

    def in_supersteps(self, graph: str) -> bool:
        return join(graph, FAN_OUT) in self.nodes

    def members(self, graph: str) -> list[str]:
        """The nodes of a graph itself that a user wrote."""
        return [name for name in self.nodes if parent(name) == graph and leaf(name) != FAN_OUT]

    def may_lead_to(self, node: str) -> list[str]:
        """Where the edges out of a node lead, and wherever else its code may."""
        if (spec := self.nodes[node]).undeclared or spec.kind == "fan_out":
            return [*self.members(parent(node)), END]
        return [edge.to for edge in spec.edges]

    def owner(self, graph: str) -> str:
        """The graph whose state `graph` works on: itself, or one around it."""
        while self.graphs[graph].state is None:
            graph = parent(graph)
        return graph

    def home(self, graph: str) -> str:
        """Like `owner`, but looks past parallel blocks, whose branches only copy the state."""
        while graph and (self.graphs[graph].state is None or self.nodes[graph].kind == "parallel"):
            graph = parent(graph)
        return graph

    def within(self, block: str) -> Iterator[str]:
        """The node `block` and every node nested in it."""
        if block in self.nodes and self.nodes[block].kind not in BLOCKS:
            return iter([block])
        return (name for name in self.nodes if is_within(name, block))

    def effects(self, node: str) -> list[str]:
        """The node itself if it is an effect, or those inside it."""
        return [name for name in self.within(node) if self.nodes[name].kind == "effect"]

    def is_agent(self, node: str) -> bool:
        """Whether `node` is an agent or a planner. Manifests of format 1 have no mark for that."""
        graph = self.graphs.get(node)
        ready_made = graph is not None and graph.max_steps == READY_MADE_STEPS
        return bool(node and ready_made and self.graphs[node].name in ("agent", "planner"))

    def is_open_to_grants(self, node: str) -> bool:
        """Whether `node` is a block that works on the approved state, so each effect is checked."""
        kind = self.nodes[node].kind
        return kind == "parallel" or (kind == "subgraph" and self.graphs[node].state is None)

    def checks_on_entry(self, node: str) -> bool:
        """Whether the grants that guard `node` must be checked when a visit to it begins."""
        return self.acts(node) and not self.is_open_to_grants(node)

    def acts(self, node: str) -> bool:
        return bool(self.effects(node))

    def may_act_after(self, node: str) -> bool:
        """Whether a run that leaves `node` may yet come to an effect in that graph."""
        return any(map(self.acts, self.may_come_to(self.may_lead_to(node)) - {END}))

    def may_come_to(self, starts: Iterable[str], *, without: str | None = None) -> set[str]:
        """Like `reachable`, with END, and by routes that are not declared too."""
        return closure(starts, lambda n: () if n == END else self.may_lead_to(n), without={without})

    def may_come_back_to(self, node: str) -> bool:
        return node in self.may_come_to(self.may_lead_to(node))

    def is_in_a_loop(self, node: str) -> bool:
        """Whether a run may come back to a node, or to a block around it."""
        return bool(node) and (self.may_come_back_to(node) or self.is_in_a_loop(parent(node)))

    def reachable(self, starts: Iterable[str], *, without: Iterable[str] = ()) -> set[str]:
        """`starts` and the nodes of their graph that edges lead to, not entering `without`."""
        return closure(starts, lambda n: (e.to for e in self.edges(n)), without={END, *without})

    def avoids(self, nodes: set[str], node: str, graph: str) -> bool:
        """Whether some way from START to `node`, which may be END, avoids all of `nodes`."""
        seen, pending = set[str](), [edge.to for edge in self.graphs[graph].entry]
        while pending:
            if (name := pending.pop()) == node:
                return True
            if name != END and name not in seen and name not in nodes:
                seen.add(name)
                spec = self.nodes[name]
                taken = (edge.to for edge in spec.edges if seen.issuperset(edge.join or ()))
                pending += self.may_lead_to(name) if spec.undeclared else taken
        return False

    def in_order(self, graph: str) -> list[str]:
        """A graph's nodes, each before those that it leads to, as far as loops allow."""
        starts = [*reversed(self.members(graph)), *(edge.to for edge in self.graphs[graph].entry)]
        return self._postorder(starts, without=END)[::-1]

    def _postorder(self, starts: Iterable[str], *, without: str) -> list[str]:
        order: list[str] = []
        seen = {END, without}
        pending = [(name, False) for name in starts]
        while pending:
            name, finished = pending.pop()
            if finished:
                order.append(name)
            elif name not in seen:
                seen.add(name)
                pending += [(name, True), *((edge.to, False) for edge in self.edges(name))]
        return order

    def after(self, node: str, *, without: Iterable[str] = ()) -> set[str]:
        """The nodes that a run may still come to once it has left `node`, not by `without`."""
        return self.reachable((edge.to for edge in self.edges(node)), without=without)

    def before(self, node: str, graph: str) -> list[str]:
        """The nodes on any path from START to the first visit of `node`, in path order."""
        order = self._postorder((edge.to for edge in self.graphs[graph].entry), without=node)
        leading, known = {node}, 0
        while len(leading) > known:  # Successors come first, so only a cycle takes another round.
            known = len(leading)
            for name in order:
                if any(edge.to in leading for edge in self.edges(name)):
                    leading.add(name)
        return [name for name in reversed(order) if name in leading]


def closure(
    starts: Iterable[str],
    onward: Callable[[str], Iterable[str]],
    *,
    without: Container[object] = (),
) -> set[str]:
    """`starts` and all that `onward` leads to from them, not entering `without`."""
    found, pending = set[str](), [*starts]
    while pending:
        if (name := pending.pop()) not in found and name not in without:
            found.add(name)
            pending += onward(name)
    return found


def join(block: str, name: str) -> str:
    return f"{block}/{name}" if block and name != END else name


def parent(node: str) -> str:
    return node.rpartition("/")[0]


def leaf(node: str) -> str:
    return node.rpartition("/")[2]


def is_within(node: str, block: str) -> bool:
    return not block or node == block or node.startswith(f"{block}/")
