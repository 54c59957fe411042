"""What a user may ask of a replay."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from perdure_activities.observer import Observer
from perdure_protocol.errors import InvalidValue
from perdure_protocol.manifest import is_within, leaf
from perdure_protocol.position import node_at
from perdure_protocol.records import Json
from perdure_strategies.graph import nodes
from perdure_strategies.graph.program import Program
from perdure_workflows.replay.rerun import is_built_in, is_tool

_NAMES_SHOWN = 30


@dataclass(frozen=True)
class Options:
    node: str | None = None
    """Only this node or path is rerun."""
    at: int | None = None
    recorded_nodes: Sequence[str] = ()
    recorded_fields: Sequence[str] = ()
    added_nodes: Sequence[str] = ()
    deps: object = None
    debugger: Observer | None = None
    """Is told when a node's function is called. Only the last visit is then rerun."""

    def checked(self, programs: Sequence[Program]) -> "Options":
        """With each node's whole name. Raises InvalidValue for a name that the code lacks."""
        if self.node is None and (self.at is not None or self.debugger):
            raise InvalidValue("--at and --pdb go with --node.")
        known = {name: node for each in programs for name, node in each.nodes.items()}
        node = self.node and _whole_name(self.node, known)
        if node and isinstance(known[node_at(node)], nodes.Effect):
            raise InvalidValue(f"'{node}' is an effect, and a replay never runs one.")
        schemas = (graph.state for each in programs for graph in each.manifest.graphs.values())
        fields = {name for schema in schemas for name in _fields_in(schema)}
        for name in _listed(self.recorded_fields):
            if fields.isdisjoint(name.split(".")):
                raise InvalidValue(f"No state has a field '{name}'. {_choices(fields)}")
        return replace(
            self,
            node=node,
            recorded_nodes=[_whole_name(name, known) for name in _listed(self.recorded_nodes)],
            recorded_fields=_listed(self.recorded_fields),
            added_nodes=[_whole_name(name, known) for name in _listed(self.added_nodes)],
        )

    def is_recorded(self, node: str) -> bool:
        return any(is_within(node, name) for name in self.recorded_nodes)

    def runs(self, program: Program, name: str) -> bool:
        """Whether a replay calls a function that the user wrote as this node."""
        node = program.nodes[name]
        if self.is_recorded(name) or isinstance(node, nodes.Activity) or is_built_in(program, name):
            return False
        if is_tool(program, name):
            return name == node_at(self.node or "")
        return isinstance(node, nodes.Receive) or (
            isinstance(node, nodes.Plain) and not node.metered
        )


def _listed(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _whole_name(name: str, known: Iterable[str]) -> str:
    """A nested node may be given by its own name alone."""
    if node_at(name) in known:
        return name
    if len(found := [each for each in known if leaf(each) == name]) == 1:
        return found[0]
    problem = "Several nodes are named" if found else "The new code has no node"
    raise InvalidValue(f"{problem} '{name}'. {_choices(found or known)}")


def _fields_in(schema: Json) -> Iterator[str]:
    if isinstance(schema, dict):
        yield from schema["properties"] if isinstance(schema.get("properties"), dict) else ()
    inner = schema.values() if isinstance(schema, dict) else schema
    for each in inner if isinstance(schema, dict | list) else ():
        yield from _fields_in(each)


def _choices(names: Iterable[str]) -> str:
    return f"There are: {', '.join(sorted(names)[:_NAMES_SHOWN])}."
