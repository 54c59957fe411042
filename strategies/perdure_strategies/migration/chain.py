"""What the declared migrations say, taken together, about a run of some earlier versions."""

import copy
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from perdure_strategies import nodes
from perdure_strategies.errors import Fail, InvalidValue, PerdureError
from perdure_strategies.manifest import END, is_within, join, parent
from perdure_strategies.nodes import Function, Migration
from perdure_strategies.program import Program
from perdure_strategies.records import Json
from perdure_strategies.rules import accepts
from perdure_strategies.state import strays


class Unmovable(PerdureError):
    """Why a run cannot move, and the mend."""


@dataclass(frozen=True)
class Converted:
    """A state before and after, and what each migration so far was given."""

    old: Json = None
    new: Json = None
    seen: Mapping[Migration, Json] = field(default_factory=dict)


@dataclass
class Chain:
    versions: Mapping[str, int]
    """The run's, as `Manifest.versions` gives them."""
    program: Program

    def steps(self, graph: str) -> list[Migration]:
        """The migrations that lead to this graph's version. One not declared changes nothing."""
        if isinstance(self.program.nodes.get(graph), nodes.Parallel):
            return []
        strategy = self.program.graphs[graph]
        version = self._version(graph)
        if version > strategy.version:
            raise Unmovable(
                f"it is on version {version} of '{strategy.name}', and no run moves backward. "
                f"Deploy that graph again as version {version + 1}"
            )
        found = []
        for migration in sorted(strategy._migrations, key=lambda each: each.from_version):
            if migration.from_version >= version:
                found.append(migration)
                version = migration.to_version
        return found

    def _version(self, graph: str) -> int:
        strategy = self.program.graphs[graph]
        return self.versions.get(strategy.name if graph else "", strategy.version)

    def where(self, graph: str) -> str:
        """Names the place in which to mend a fault of this graph."""
        while graph and (
            self.program.graphs[graph]._generated
            or isinstance(self.program.nodes[graph], nodes.Parallel)
            or not self._version(graph) < self.program.graphs[graph].version
        ):
            graph = parent(graph)
        strategy, version = self.program.graphs[graph], self._version(graph)
        place = f"@{strategy.name}.migration(from_version={max(version, strategy.version - 1)})"
        if version == strategy.version:
            return f"{place}, with version={version + 1}"
        return f"{place}, where names are relative to '{graph}'" if graph else place

    def rename(self, node: str, seen: Mapping[Migration, Json]) -> str | None:
        """A node's new name, which may be END or may not exist. None if it is declared gone."""
        graph = ""
        while graph in self.program.graphs:
            name: str | None = node.removeprefix(f"{graph}/")
            for migration in self.steps(graph):
                name = name and _renamed(migration, name, seen)
            if name is None or name == END:
                return name
            node = join(graph, name)
            if "/" not in name:
                break
            graph = join(graph, name.partition("/")[0])
        return node

    def mapped(self, node: str) -> bool:
        """Whether a migration names this new node as where an old one leads."""
        return any(
            callable(to) or (to is not None and join(graph, to) == node)
            for graph, migration in self._all()
            for to in migration.nodes.values()
        )

    def listed(self, ruling: Literal["catch_up", "skip", "ask_again"]) -> set[str]:
        """The nodes under that ruling, by their newest names."""
        found = set()
        for graph in self.program.graphs:
            names: list[str] = []
            for migration in self.steps(graph):
                later = (_renamed(migration, name, {}) for name in names)
                names = [*filter(None, later), *getattr(migration, ruling)]
            found |= {join(graph, name) for name in names}
        return found

    def vouches(self, approval: str) -> bool:
        """Whether a declared migration stands behind the meaning of what this approval shows."""
        home = self.home(parent(approval))
        declared = any(is_within(approval, g) or self.home(g) == home for g, _ in self._all())
        return declared and not self.asks_again(approval)

    def asks_again(self, approval: str) -> bool:
        return any(is_within(approval, name) for name in self.listed("ask_again"))

    def _all(self) -> Iterator[tuple[str, Migration]]:
        return ((graph, step) for graph in self.program.graphs for step in self.steps(graph))

    def home(self, graph: str) -> str:
        """The graph that declares the state which this one works on, or on a copy of."""
        manifest = self.program.manifest
        while graph and (
            manifest.graphs[graph].state is None or manifest.nodes[graph].kind == "parallel"
        ):
            graph = parent(graph)
        return graph

    def takes_inner(self, graph: str) -> bool:
        return any(m.convert and _takes_inner(m.convert) for m in self._converters(graph))

    def _converters(self, graph: str) -> list[Migration]:
        home = self.home(graph)
        return list(dict.fromkeys(step for g, step in self._all() if self.home(g) == home))

    def convert(
        self, graph: str, old: Json, seen: Mapping[Migration, Json], inner: Json = None
    ) -> Converted:
        """Runs the converters, then makes sure that the result is valid and nothing is lost."""
        value, seen = old, dict(seen)
        for migration in self._converters(graph):
            seen[migration] = value
            if migration.convert is not None:
                arguments = (value, inner) if _takes_inner(migration.convert) else (value,)
                value = _call(migration, migration.convert, *arguments)
                if not isinstance(value, dict):
                    raise Unmovable(
                        f"the migration from version {migration.from_version} returned "
                        f"{type(value).__name__}. It must return the new state as a dict"
                    )
        model, mend = self.program.models[graph], f"Convert it in {self.where(self.home(graph))}"
        try:
            state = model.load(value)
            lost = [name for name, held in strays(value, state) if held is not None]
            new, _ = model.save(state)
        except (InvalidValue, ValueError) as error:
            raise Unmovable(
                f"its state does not fit {model.cls.__name__}: {error}. {mend}"
            ) from None
        if lost:
            raise Unmovable(
                f"field '{lost[0]}' holds a value and version "
                f"{self.program.graphs[graph].version} has no such field. {mend}"
            )
        return Converted(old, new, seen)


def _takes_inner(function: Function) -> bool:
    return not accepts(function, 1)


def _renamed(migration: Migration, name: str, seen: Mapping[Migration, Json]) -> str | None:
    """The longest match counts, so a renamed block takes the nodes inside it along, and a renamed
    tool those that are named after it."""
    stem = re.sub(r"\.(approval|effect)$", "", name)
    matches = [old for old in migration.nodes if is_within(name, old) or old == stem]
    if not matches or name == END:
        return name
    old = max(matches, key=len)
    new = migration.nodes[old]
    if callable(new):
        if migration not in seen:
            return name
        new = str(_call(migration, new, seen[migration]))
    return new if new is None or new == END else new + name.removeprefix(old)


def _call(migration: Migration, function: Function, *arguments: Json) -> Json:
    try:
        return function(*copy.deepcopy(arguments))
    except (Exception, Fail, SystemExit) as error:
        raise Unmovable(
            f"the migration from version {migration.from_version} raised "
            f"{type(error).__name__}: {error}. Mend it and deploy again"
        ) from error
