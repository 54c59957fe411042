"""What the declared migrations say, taken together, about a run of some earlier versions."""

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from perdure_protocol.errors import Fail, InvalidValue, PerdureError
from perdure_protocol.manifest import END, START, Manifest, is_within, join, parent
from perdure_protocol.records import Json
from perdure_strategies.graph import nodes
from perdure_strategies.graph.checks import accepts
from perdure_strategies.graph.nodes import Function, Migration
from perdure_strategies.graph.program import Program
from perdure_strategies.state.model import strays

Seen = Mapping[Migration, Json]
"""The state that each migration was given, on which its mapping of a node may depend."""


class Unmovable(PerdureError):
    """Why a run cannot move, and the mend."""


class Backward(Unmovable):
    """The run is ahead of this graph, so it is a matter for a newer worker."""


@dataclass(frozen=True)
class Converted:
    """A state before and after its migrations."""

    old: Json = None
    new: Json = None
    seen: Seen = field(default_factory=dict)


class Lead(NamedTuple):
    """Where the migrations lead an old node."""

    name: str | None
    """It may be END, or a name that the new graph lacks. None if the node is declared gone."""
    declared: bool = False
    """A migration names this very node, and so allows its kind to change."""
    undecided: bool = False
    """It depends on a state that was not at hand."""


@dataclass
class Chain:
    versions: Mapping[str, int]
    """The run's, as `Manifest.versions` gives them."""
    program: Program

    @cached_property
    def steps(self) -> dict[str, list[Migration]]:
        """By graph, the migrations that lead to its version. One not declared changes nothing."""
        return {graph: self._steps(graph) for graph in self.program.graphs}

    def _steps(self, graph: str) -> list[Migration]:
        if not self._versioned(graph):
            return []
        strategy, version = self.program.graphs[graph], self.old_version(graph)
        if version > strategy.version:
            raise Backward(
                f"it is on version {version} of '{strategy.name}', and no run moves backward. "
                f"Deploy that graph again as version {version + 1}"
            )
        found = []
        for migration in sorted(strategy._migrations, key=lambda each: each.from_version):
            if migration.from_version >= version:
                found.append(migration)
                version = migration.to_version
        return found

    def _versioned(self, graph: str) -> bool:
        """Whether it is a strategy that the user wrote, and so could declare a migration on."""
        parallel = isinstance(self.program.nodes.get(graph), nodes.Parallel)
        return not (parallel or self.generated(graph))

    def old_version(self, graph: str) -> int:
        strategy = self.program.graphs[graph]
        return self.versions.get(strategy.name if graph else "", strategy.version)

    def generated(self, graph: str) -> bool:
        """Whether Perdure built it, as it does an agent's, and not the user."""
        return self.program.graphs[graph]._generated

    def raised(self, graph: str) -> str:
        """The nearest graph, from this one outwards, whose version rose. Or else the outermost."""
        while graph and not (
            self._versioned(graph) and self.old_version(graph) < self.program.graphs[graph].version
        ):
            graph = parent(graph)
        return graph

    def where(self, graph: str, *, state: bool = False) -> str:
        """Names the place in which to mend this graph's nodes, or else its state."""
        # Any migration around a graph may rename its nodes, but only its own sees its state.
        graph = graph if state and self._versioned(graph) else self.raised(graph)
        strategy, version = self.program.graphs[graph], self.old_version(graph)
        last = max([version, *(step.from_version for step in self.steps[graph])])
        place = f"@{strategy.name}.migration(from_version={last})"
        if version == strategy.version:
            return f"{place}, with version={version + 1}"
        return f"{place}, where names are relative to '{graph}'" if graph and not state else place

    # Nodes

    def lead(self, node: str, seen: Seen) -> Lead:
        """Asks the migrations of each graph around the node, outermost first."""
        lead, graph = Lead(node), ""
        while lead.name and graph in self.steps and lead.name != graph:
            lead = lead._replace(name=lead.name.removeprefix(f"{graph}/"))
            written = ""
            for migration in self.steps[graph]:
                lead, target = _renamed(migration, lead, seen)
                written = (
                    target if migration.to_version == self.program.graphs[graph].version else ""
                )
            if lead.name is None or lead.name == END:
                break
            # What the last migration wrote out is in the newest names already.
            inner = join(graph, written or lead.name.partition("/")[0])
            lead, graph = lead._replace(name=join(graph, lead.name)), inner
        return lead

    def rename(self, node: str, seen: Seen) -> str | None:
        return self.lead(node, seen).name

    def listed(self, option: Literal["catch_up", "skip", "ask_again"]) -> set[str]:
        """The nodes under that ruling, by their newest names."""
        found = set()
        for graph, steps in self.steps.items():
            names: list[str] = []
            for migration in steps:
                later = (_renamed(migration, Lead(name), {})[0].name for name in names)
                names = [*filter(None, later), *getattr(migration, option)]
            found |= {join(graph, name) for name in names}
        return found

    def asks_again(self, approval: str) -> bool:
        return any(is_within(approval, name) for name in self.listed("ask_again"))

    # States

    def home(self, graph: str) -> str:
        """The graph that declares the state which this one works on, or on a copy of."""
        return self.program.manifest.home(graph)

    def keeps_state(self, old: Manifest, node: str, successor: str, seen: Seen) -> bool:
        """Whether an old node's successor works on what converters make of that node's state."""
        home, new_home = old.home(parent(node)), self.home(parent(successor))
        if not home:
            return not new_home
        # Of several nested graphs that become one, the outermost gives it its state.
        around = (graph for graph in old.graphs if graph and is_within(home, graph))
        return [graph for graph in around if self.rename(graph, seen) == new_home] == [home]

    def converters(self, graph: str) -> list[Function]:
        return [step.convert for step in self._over(graph) if step.convert]

    def takes_inner(self, graph: str) -> bool:
        return any(map(_takes_inner, self.converters(graph)))

    def _over(self, graph: str) -> list[Migration]:
        """The migrations of all the graphs that work on this one's state, outermost first."""
        home = self.home(graph)
        found = (s for g, steps in self.steps.items() for s in steps if self.home(g) == home)
        return list(dict.fromkeys(found))

    def convert(self, graph: str, old: Json, seen: Seen, inner: Json = None) -> Converted:
        """Runs the converters, then makes sure that the result is valid and nothing is lost."""
        value, seen = old, dict(seen)
        for migration in self._over(graph):
            seen[migration] = value
            if migration.convert is not None:
                arguments = (value, inner) if _takes_inner(migration.convert) else (value,)
                value = _call(migration, migration.convert, *arguments)
                if not isinstance(value, dict):
                    raise Unmovable(
                        f"the migration from version {migration.from_version} returned "
                        f"{type(value).__name__}. It must return the new state as a dict"
                    )
        model = self.program.models[graph]
        try:
            state = model.load(value)
            lost = [name for name, held in strays(value, state) if held is not None]
            new, _ = model.save(state)
        except (InvalidValue, ValueError) as error:
            fault = f"its state does not fit {model.cls.__name__}: {error}"
        else:
            if not lost:
                return Converted(old, new, seen)
            version = self.program.graphs[graph].version
            fault = f"field '{lost[0]}' holds a value and version {version} has no such field"
        raise Unmovable(f"{fault}. Convert it in {self.where(self.home(graph), state=True)}")

    def enter(self, block: str, around: Converted) -> Converted:
        """The state of a subgraph that the run now finds itself inside."""
        node = self.program.nodes[block]
        assert isinstance(node, nodes.Subgraph) and node.input is not None
        made = node.input(self.program.model_at(block).load(around.new))
        return Converted(around.old, self.program.models[block].save(made)[0], around.seen)

    def first(self, graph: str, state: Converted) -> str:
        """Where the new graph begins for that state."""
        loaded = self.program.models[graph].load(state.new)
        return self.program.choose(join(graph, START), loaded) or END


def _takes_inner(function: Function) -> bool:
    return not accepts(function, 1)


def _renamed(migration: Migration, lead: Lead, seen: Seen) -> tuple[Lead, str]:
    """Also returns the name that the migration wrote, if it had one for the node.

    The longest match counts, so a renamed block takes the nodes inside it along, and a renamed
    tool those that are named after it.
    """
    if (name := lead.name) is None or name == END or not migration.nodes:
        return lead, ""
    stem = re.sub(r"\.(approval|effect)$", "", name)
    matches = [old for old in migration.nodes if is_within(name, old) or old == stem]
    if not matches:
        return lead, ""
    old = max(matches, key=len)
    new = migration.nodes[old]
    if callable(new):
        if migration not in seen:
            return lead._replace(undecided=True), ""
        new = _call(migration, new, seen[migration])
        if not isinstance(new, str | None):
            raise Unmovable(
                f"the migration from version {migration.from_version} maps '{old}' to "
                f"{type(new).__name__}. Its function must return a node's name, END or None"
            )
    lead = lead._replace(declared=lead.declared or old in (name, stem))
    if new is None or new == END:
        return lead._replace(name=new), ""
    return lead._replace(name=new + name.removeprefix(old)), new


def _call(migration: Migration, function: Function, *arguments: Json) -> Json:
    try:
        return function(*copy.deepcopy(arguments))
    except (Exception, Fail, SystemExit) as error:
        raise Unmovable(
            f"the migration from version {migration.from_version} raised "
            f"{type(error).__name__}: {error}. Mend it and deploy again"
        ) from error
