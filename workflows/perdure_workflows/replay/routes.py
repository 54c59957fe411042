"""Compares the edge that the new code takes from a recorded state with the one that was taken."""

from collections.abc import Awaitable, Callable

from perdure_protocol import limits
from perdure_protocol.manifest import END, START, Manifest, On, join, parent
from perdure_protocol.records import Json
from perdure_strategies.graph import nodes
from perdure_strategies.graph.program import Program
from perdure_workflows.replay.findings import Differs, Judge
from perdure_workflows.replay.options import Options
from perdure_workflows.replay.rerun import Rerun
from perdure_workflows.replay.translation import Translation
from perdure_workflows.replay.views import Difference

PassThrough = Callable[[str, Json], Awaitable[Json]]
"""Takes a state through a node that was added."""


class Routes:
    def __init__(
        self,
        program: Program,
        rerun: Rerun,
        translation: Translation,
        options: Options,
        judge: Judge,
        through: PassThrough,
    ) -> None:
        self._program, self._load, self._translation = program, rerun.load, translation
        self._added, self._through = options.added_nodes, through
        self._judge = judge.without_failure()

    async def compare(
        self,
        source: str,
        value: Json,
        recorded: str | None,
        on: On | None = None,
        otherwise: str | None = None,
    ) -> None:
        """`recorded` is None if no edge took that outcome. `otherwise` stands in for no edge."""
        goes = await self._judge.outcome(lambda: self._follow(source, value, on))
        if goes is ... or ((goes := goes or otherwise) is None and recorded is None):
            return
        if goes is None or recorded is None or goes != self._translation.node(recorded):
            went = "stopped there" if recorded is None else f"went to '{recorded}'"
            now = "stops there" if goes is None else f"goes to '{goes}'"
            difference = Difference(what="route", field="", recorded=recorded, replayed=goes)
            is_new = goes in self._program.nodes and goes not in self._translation.successors
            hint = f" To look past a new node, give --added-node {goes}." if is_new else ""
            raise Differs(f"The route differs: it {went}, and now {now}.{hint}", [difference])

    def compare_handler(self, old: str, new: str, *, edges: bool) -> None:
        """Compares the block that takes over the failure of a node inside it."""
        was = _handler(self._translation.old, old, edges=edges)
        now = _handler(self._program.manifest, new, edges=edges)
        if (was and (self._translation.node(was[0]), was[1])) != now:
            said = [f"'{e[0]}' {e[1]}" if e else "no block takes it over" for e in (was, now)]
            raise Differs(f"Its failure has another outcome. Then: {said[0]}. Now: {said[1]}.")

    async def _follow(self, source: str, value: Json, on: On | None) -> str | None:
        """Where the edges lead, past added nodes, and into and out of subgraphs that are new."""
        program, graph = self._program, parent(source)
        goes = program.choose(source, state := self._load(graph, value), on)
        for _ in range(limits.NODES):
            if goes is None:
                break
            if goes in self._added and goes not in self._translation.successors:
                value = await self._through(goes, value)
                goes = program.choose(goes, state := self._load(graph, value))
            elif goes == END and self._only_groups(graph):
                goes, graph = program.choose(graph, state), parent(graph)
            elif self._only_groups(goes):
                graph = goes
                goes = program.choose(join(graph, START), state)
            else:
                break
        return goes

    def _only_groups(self, name: str) -> bool:
        """Whether it is a new subgraph that works on the state around it."""
        node, successors = self._program.nodes.get(name), self._translation.successors
        plain = isinstance(node, nodes.Subgraph) and node.input is None
        return plain and name not in successors and not self._program.manifest.is_agent(name)


def _handler(manifest: Manifest, node: str, *, edges: bool) -> tuple[str, str] | None:
    """The nearest such block around a node, and what it does."""
    while node := parent(node):
        spec = manifest.nodes[node]
        if spec.tolerant:
            return node, "goes on without the item"
        if edges and any(edge.on == "error" for edge in spec.edges):
            return node, "takes its error edge"
    return None
