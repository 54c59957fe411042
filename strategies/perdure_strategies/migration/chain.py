"""Applies a strategy's migrations in sequence: renames nodes and converts states."""

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Literal, NamedTuple

from perdure_protocol.errors import Fail, InvalidValue, PerdureError
from perdure_protocol.manifest import END, START, Manifest, is_within, join, parent
from perdure_protocol.patches import same
from perdure_protocol.records import Json
from perdure_protocol.supersteps import PLAN, plan_of, rebased, values_of, with_plan
from perdure_strategies.graph import nodes
from perdure_strategies.graph.checks import accepts
from perdure_strategies.graph.nodes import Function, Migration
from perdure_strategies.graph.program import Program
from perdure_strategies.migration.alternatives import Alternatives
from perdure_strategies.migration.conversions import Conversion
from perdure_strategies.migration.meaning import Harm, Shift, shifts
from perdure_strategies.migration.plans import PlanMove, retyped_fields

Seen = Mapping[Migration, Json]
"""The state that each migration was given. A function in its `nodes=` is called with that state."""


class Unmovable(PerdureError):
    """A run cannot migrate. The message gives the cause and the fix."""


class Backward(Unmovable):
    """The run is on a newer version than this graph, so it needs a newer worker."""


@dataclass
class Converted:
    """A state before and after its migrations."""

    old: Json = None
    new: Json = None
    seen: Seen = field(default_factory=dict)
    conversion: Conversion | None = field(default=None, compare=False)
    """In supersteps, once a plan has needed it."""


class Lead(NamedTuple):
    """What the migrations map an old node to."""

    name: str | None
    """It may be END, or a name that the new graph lacks. None if the node is declared gone."""
    declared: bool = False
    """A migration names this exact node, which allows its kind to change."""
    undecided: bool = False
    """The mapping is a function of a state that was not available."""


@dataclass
class Chain:
    versions: Mapping[str, int]
    program: Program
    warnings: dict[str, None] = field(default_factory=dict)
    """Changes that may or may not be meant, in the order found."""

    @cached_property
    def steps(self) -> dict[str, list[Migration]]:
        """The migrations to apply, by graph. A version with no migration changes nothing."""
        return {graph: self._steps(graph) for graph in self.program.graphs}

    @cached_property
    def alternatives(self) -> dict[str, Alternatives]:
        """By graph. They are kept here, as a forecast asks at each position."""
        return {graph: Alternatives(self.program.manifest, graph) for graph in self.program.graphs}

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
        """Whether the graph is a strategy that the user wrote, and so can declare migrations."""
        parallel = isinstance(self.program.nodes.get(graph), nodes.Parallel)
        return not (parallel or self.generated(graph))

    def old_version(self, graph: str) -> int:
        strategy = self.program.graphs[graph]
        return self.versions.get(strategy.name if graph else "", strategy.version)

    def generated(self, graph: str) -> bool:
        """Whether Perdure built the graph, as it does for an agent."""
        return self.program.graphs[graph]._generated

    def raised(self, graph: str) -> str:
        """The nearest graph, from this one outwards, whose version rose; or else the outermost."""
        while graph and not (
            self._versioned(graph) and self.old_version(graph) < self.program.graphs[graph].version
        ):
            graph = parent(graph)
        return graph

    def where(self, graph: str, *, state: bool = False) -> str:
        """For error messages: the migration in which to fix this graph's nodes, or its state."""
        # Any enclosing graph's migration may rename nodes, but only its own sees the state.
        graph = graph if state and self._versioned(graph) else self.raised(graph)
        strategy, version = self.program.graphs[graph], self.old_version(graph)
        last = max([version, *(step.from_version for step in self.steps[graph])])
        place = f"@{strategy._called}.migration(from_version={last})"
        if version == strategy.version:
            return f"{place}, with version={version + 1}"
        return f"{place}, where names are relative to '{graph}'" if graph and not state else place

    # Nodes

    def lead(self, node: str, seen: Seen) -> Lead:
        """Maps an old node through the migrations of each enclosing graph, outermost first."""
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
            # A name written by the last migration is already final, so it is not renamed again.
            inner = join(graph, written or lead.name.partition("/")[0])
            lead, graph = lead._replace(name=join(graph, lead.name)), inner
        return lead

    def rename(self, node: str, seen: Seen) -> str | None:
        return self.lead(node, seen).name

    def listed(self, option: Literal["catch_up", "skip", "ask_again"]) -> set[str]:
        """The nodes that the migrations list under `option`, by their newest names."""
        found = set()
        for graph, steps in self.steps.items():
            names: list[str] = []
            for migration in steps:
                later = (_renamed(migration, Lead(name), {})[0].name for name in names)
                names = [*filter(None, later), *getattr(migration, option)]
            found |= {join(graph, name) for name in names}
        return found

    def skipped_earlier(self, graph: str) -> set[str]:
        """The nodes under `skip` in the migrations that a run has been through, or began after."""
        return {join(graph, name) for each in self._earlier(graph) for name in each.skip}

    def was_dropped(self, node: str) -> bool:
        """Whether one of those migrations maps the node, or a block around it, to None."""
        return any(
            to is None and is_within(node, join(graph, name))
            for graph in self.steps
            for migration in self._earlier(graph)
            for name, to in migration.nodes.items()
        )

    def _earlier(self, graph: str) -> list[Migration]:
        declared = self.program.graphs[graph]._migrations
        return [each for each in declared if each not in self.steps[graph]]

    def asks_again(self, approval: str) -> bool:
        return any(is_within(approval, name) for name in self.listed("ask_again"))

    # States

    def home(self, graph: str) -> str:
        """The graph that declares the state that `graph` works on, directly or on a copy."""
        return self.program.manifest.home(graph)

    def keeps_state(self, old: Manifest, node: str, successor: str, seen: Seen) -> bool:
        """Whether `successor` works on the converted form of the state that `node` worked on."""
        home, new_home = old.home(parent(node)), self.home(parent(successor))
        if not home:
            return not new_home
        # When several nested graphs merge into one, the outermost supplies the state.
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

    def convert(
        self, graph: str, old: Json, seen: Seen, inner: Json = None, *, schema: Json = None
    ) -> Converted:
        """Runs the converters, then makes sure that the result is valid and means the same.

        `schema` describes `old`, if that is known.
        """
        if graph not in self.program.supersteps and not (isinstance(old, dict) and PLAN in old):
            return self._convert_values(graph, old, seen, inner, schema)
        inner = values_of(inner) if isinstance(inner, dict) else inner
        values = self._convert_values(graph, values_of(old), seen, inner, schema)
        return self._with_plan(graph, old, values, schema)

    def convert_branch(self, graph: str, own: Json, base: Converted, schema: Json) -> Converted:
        """Converts the state of a fan-out's branch, with the values of its base."""
        base.conversion = base.conversion or self._conversion(graph, base, schema)
        values = Converted(values_of(base.old), values_of(base.new), base.seen, base.conversion)
        moved = self._with_plan(graph, rebased(own, base.old), values, schema)
        for task in moved.new[PLAN].get("tasks", ()):  # The new routers are to choose.
            task.get("writes", {}).pop("routed", None)
        return moved

    def _with_plan(self, graph: str, old: Json, values: Converted, schema: Json) -> Converted:
        plan = plan_of(old)
        if (supersteps := self.program.supersteps.get(graph)) is None:
            if plan.joins or plan.deferred or plan.carried or any(t.sent for t in plan.tasks):
                raise Unmovable(
                    "it has work planned that only a graph of supersteps can do. Let it finish on "
                    "its own version"
                )
            return Converted(old, values.new, values.seen)
        if plan.to_json().keys() <= {"context"}:  # It has yet to start, or it has ended.
            new = with_plan(values.new, plan) if PLAN in old else values.new
            return Converted(old, new, values.seen)
        values.conversion = values.conversion or self._conversion(graph, values, schema)
        rename = partial(self.rename, seen=values.seen)
        move = PlanMove(supersteps, rename, values.conversion, self.where(graph))
        try:
            return Converted(old, with_plan(values.new, move(plan)), values.seen)
        except InvalidValue as fault:
            raise Unmovable(str(fault)) from None

    def _conversion(self, graph: str, state: Converted, schema: Json) -> Conversion:
        return Conversion(
            values_of(state.old),
            values_of(state.new),
            (schema, self.program.manifest.graphs[graph].state),
            lambda each: self._through_converters(graph, each)[0],
            lambda each: self._convert_values(graph, each, {}, None, schema).new,
        )

    def _through_converters(self, graph: str, old: Json, inner: Json = None) -> tuple[Json, Seen]:
        value, seen = old, {}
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
        return value, seen

    def _convert_values(
        self, graph: str, old: Json, seen: Seen, inner: Json, schema: Json
    ) -> Converted:
        value, its_own = self._through_converters(graph, old, inner)
        try:
            return Converted(old, self._adopted(graph, old, value, schema), {**seen, **its_own})
        except InvalidValue as fault:
            where = self.where(self.home(graph), state=True)
            raise Unmovable(f"{fault}. Convert it in {where}") from None

    def _adopted(self, graph: str, old: Json, value: Json, schema: Json) -> Json:
        """The converted `value` as the new class stores it. Raises InvalidValue."""
        model, original = self.program.models[graph], old if self.converters(graph) else None
        try:
            state = model.recheck(value)
            new = values_of(model.store(state))
            found = shifts(value, schema, model, model.schema, converted_from=original)
        except (InvalidValue, ValueError) as error:
            raise InvalidValue(f"its state does not fit {model.cls.__name__}: {error}") from None
        for name in (name for name, held in model.strays(value, state) if held is not None):
            version = self.program.graphs[graph].version
            raise InvalidValue(
                f"field '{name}' holds a value and version {version} has no such field"
            )
        if graph in self.program.supersteps:
            for name in retyped_fields(old, new, schema, model.schema):
                raise InvalidValue(f"field '{name}' holds a value that is not of its new type")
        self.judge(found)
        if model.has_validators and not found:
            self.warnings |= dict.fromkeys(
                f"a validator changes field '{name}'"
                for name, held in model.store(model.load(value)).items()
                if name in value and not same(held, new.get(name))
            )
        return new

    def judge(self, found: list[Shift], within: str = "") -> None:
        """Raises InvalidValue for a certain change of meaning, and notes the others."""
        for shift in found:
            if shift.harm > Harm.POSSIBLE:
                raise InvalidValue(f"{within}{shift}")
            self.warnings[f"{within}{shift}"] = None

    def enter(self, block: str, around: Converted) -> Converted:
        """Builds the state of a subgraph that the migration has put the run inside."""
        node = self.program.nodes[block]
        assert isinstance(node, nodes.Subgraph) and node.input is not None
        made = node.input(self.program.model_at(block).load(around.new))
        return Converted(around.old, self.program.models[block].save(made)[0], around.seen)

    def first(self, graph: str, state: Converted) -> str:
        loaded = self.program.models[graph].load(state.new)
        return self.program.choose(join(graph, START), loaded) or END


def _takes_inner(function: Function) -> bool:
    return not accepts(function, 1)


def _renamed(migration: Migration, lead: Lead, seen: Seen) -> tuple[Lead, str]:
    """Applies one migration's `nodes=`. Also returns the target as written there, or "".

    The longest match wins. Renaming a block also renames the nodes inside it, and renaming a tool
    also renames its `.approval` and `.effect` nodes.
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
