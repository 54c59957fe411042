"""Finds what a run would miss in a graph of supersteps, where it may have several positions.

A node can be missed in two more ways there. It may lie beside the run's way, on a new edge out of
a node that the run has passed. Or a route that is not declared may lead to it.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property

from perdure_protocol.manifest import (
    END,
    START,
    NodeSpec,
    closure,
    join,
    leaf,
    parent,
)
from perdure_protocol.position import Block, Frame, Visit, decisions_counted_on
from perdure_protocol.supersteps import (
    APPROVAL,
    Arrivals,
    CatchUp,
    Plan,
    Task,
    plan_of,
    task_name,
    values_of,
    with_plan,
)
from perdure_strategies.graph.rehearsal import Rehearsal
from perdure_strategies.migration import lines
from perdure_strategies.migration.chain import Unmovable
from perdure_strategies.migration.missed_nodes import MissedNodes
from perdure_strategies.migration.trail import Trail

_DECLARE = "Declare its routes, with a path map or destinations="


class Positions:
    """One frame of a line, once it has its visits on the new graph. Names are the new ones."""

    def __init__(self, level: lines.Level, line: MissedNodes, load: lines.Load) -> None:
        self._level, self._chain, self._load = level, line.chain, load
        self._old, self._new, self._graph = line.old, line.new, level.frame.graph
        self._planner = line.chain.program.supersteps[self._graph]
        self._plan = plan_of(level.scope.new) if level.scope.new else Plan()
        self._active, self.tasks = self._superstep()
        self._finished = [task for task in self.tasks if task.writes]
        self._pending = {*map(self._planner.first, self._plan.pending(self._finished))}
        self._ran = {join(self._graph, task.node) for task in self._finished} & {*self._new.nodes}
        self.here = self._active | self._pending | self._ran
        self.missed = MissedNodes(self._old, self._chain, self._old_frames(line), line.seen)
        self.trail = Trail(level, self.missed, self.here)

    def _superstep(self) -> tuple[set[str], list[Task]]:
        """The nodes that this superstep has yet to finish, and all its tasks."""
        if (visit := lines.own_visit(self._level.frame)) is None:
            return set(), []
        if self._new.nodes[visit.node].kind != "fan_out":
            return {visit.node}, [_at(visit, self._plan)]
        branches: list[tuple[str | None, Task]]
        if visit.block is None:
            tasks = self._plan.tasks or (self._planner.entry if self._plan.step == 1 else [])
            branches = [(None, task) for task in tasks]
        else:
            branches = [*self._branches(visit.block)]
        active = {at or self._planner.first(task) for at, task in branches if not task.writes}
        return active & {*self._new.nodes}, [task for _, task in branches]

    def _branches(self, block: Block) -> Iterator[tuple[str | None, Task]]:
        """Each task, with the node at which its branch stands, if it does."""
        for index in range(block.count):
            child = block.frames.get(index) or block.results.get(index)
            state = child.state if child else block.state(index)
            plan = plan_of(self._load(state)) if state else Plan()
            if isinstance(child, Frame) and (visit := lines.own_visit(child)):
                yield visit.node, _at(visit, plan)
            else:
                yield from ((None, task) for task in plan.tasks if task.writes or not child)

    def _old_frames(self, line: MissedNodes) -> list[Frame]:
        """The line's frames, and one more for each position and each branch."""
        own = self._level.old and lines.own_visit(self._level.old)
        branches = own.block.frames.values() if own and own.block else ()
        past = [(f.passed, f.acted) for f in branches if own and f.graph == parent(own.node)]
        names = {*map(task_name, self.here)}
        stood = (n for n in self._old.nodes if parent(line.successor(n) or "/") == self._graph)
        frames = [
            Frame(graph=parent(node), stack=[Visit(node=node)])
            for node in stood
            if task_name(line.successor(node) or "") in names
        ]
        for frame in frames[:1]:
            frame.passed = {node: 1 for passed, _ in past for node in passed}
            frame.acted = [node for _, acted in past for node in acted]
        return [*line.frames, *frames]

    @cached_property
    def _passed(self) -> set[str]:
        return {node for node in self.missed.passed if parent(node) == self._graph} & self._members

    @cached_property
    def _members(self) -> set[str]:
        return {*self._new.members(self._graph)}

    # What it has missed

    def catch_ups(self) -> tuple[list[str], list[str]]:
        """The missed nodes: those to catch up on, and those to skip."""
        chosen = {join(self._graph, t.node) for t in self._finished if t.writes and t.writes.goto}
        still_route = (self._active | self._ran) - chosen
        way: dict[str, bool] = {}
        for position in sorted(self.here) or [END]:
            for name in self._new.before(position, self._graph):
                if name not in self.here and self._new.avoids(still_route, name, self._graph):
                    way[name] = way.get(name) or self.missed.is_insisted(name, position)
        beside = dict.fromkeys([*self._beside(), *self.trail.came_round_by()], True)
        way |= beside
        way |= dict.fromkeys(self._by_undeclared_routes(way), True)
        way = {n: way[n] for n in way if n in beside or not self._is_on_an_untaken_branch(n)}
        way |= dict.fromkeys(self._beyond_skipped(way), True)
        if self._plan.fanned:  # Each branch is asked about its own input.
            way = {n: way[n] for n in way if n.removesuffix(APPROVAL) not in self._active}
        detours, skipped = self.missed.rule_on(self._graph, way)
        for node in filter(self._may_be_sent, detours):
            raise Unmovable(
                f"'{node}' may be meant to run for each of several inputs that it is sent, and a "
                f"catch-up runs once, on the state. List it under skip in "
                f"{self._chain.where(self._graph)}, or let the run finish on its own version"
            )
        return detours, skipped

    def _is_on_an_untaken_branch(self, node: str) -> bool:
        """By a route that is not declared, the run may have come to any that leads to its way."""
        if self._is_blind and node in self._fresh:
            exits, is_open = self._exits(node, self._fresh)
            if is_open or not exits or exits & (self._passed | self.here):
                return False
        return self.trail.is_untaken(node)

    def _leads(self, source: str, node: str) -> bool:
        return any(edge.to == node for edge in self._new.edges_from(source, self._graph))

    @cached_property
    def _olds(self) -> dict[str, NodeSpec]:
        olds = self.missed.predecessors
        return {name: self._old.nodes[olds[name][-1]] for name in olds if name != END}

    @cached_property
    def _fresh(self) -> set[str]:
        return self._members - self._olds.keys() - self._passed

    @cached_property
    def _is_blind(self) -> bool:
        """Whether the run may have come here by a route that is not declared."""
        new, olds = self._new, self._olds
        specs = (spec for n in self._passed for spec in (new.nodes[n], olds.get(n, new.nodes[n])))
        declared = new.reachable(edge.to for edge in new.graphs[self._graph].entry)
        return (
            any(spec.undeclared for spec in specs)
            or self._plan.strayed
            or bool(self.here - declared)
        )

    def _may_be_sent(self, node: str) -> bool:
        if self._new.nodes[node].kind == "approval" or any(
            task_name(edge.to) == leaf(node) and not edge.conditional
            for source in (START, *self._members)
            if not source.endswith(APPROVAL)
            for edge in self._new.edges_from(source, self._graph)
        ):
            return False
        return self._planner.framework.may_send_to(leaf(node))

    def _beside(self) -> Iterator[str]:
        """The targets of edges that a passed node did not have, and would have taken."""
        detours = {visit.node for visit in self._level.frame.stack if visit.detour}
        for source in [START, *sorted(self._of_this_lap() - self.here - detours)]:
            edges = self._new.edges_from(source, self._graph)
            if (olds := self.trail.old_edges(source)) is None:
                continue
            had = {(self.missed.lead(e.to).name, e.conditional) for e in olds if not e.join}
            plain = any(not edge.conditional and edge.to != END for edge in edges)
            gained_a_router = plain and not any(conditional for _, conditional in had)
            for edge in edges:
                is_new = (edge.to, edge.conditional) not in had and not edge.join
                taken = gained_a_router or not edge.conditional
                if is_new and taken and self._is_unvisited(edge.to):
                    yield edge.to

    def _beyond_skipped(self, missed: Iterable[str]) -> set[str]:
        """The rest of a branch is missed too, if the node that leads there is skipped."""
        skip = self._chain.listed("skip") - self._chain.listed("catch_up")
        ahead = self._new.reachable(self.here)

        def onward(node: str) -> Iterator[str]:
            for edge in self._new.edges(node) if node in skip else ():
                sure = not (edge.conditional or edge.join)
                if sure and edge.to not in ahead and self._is_unvisited(edge.to):
                    yield edge.to

        return closure((to for node in missed for to in onward(node)), onward)

    def _of_this_lap(self) -> set[str]:
        """The nodes that the run has passed, without those of a loop's earlier laps."""
        order = [node for node in self._level.frame.passed if node in self._passed]
        ahead = self._new.reachable(self.here)
        before = {name for node in self.here for name in self._new.before(node, self._graph)}
        start = next((i for i, node in enumerate(order) if node in before & ahead), len(order))
        moved_ahead = (self.missed.came_before & ahead) - before  # It will route anew.
        return ({*order[max(0, start - 1) :]} - moved_ahead) | (self._passed - ahead)

    def _waits_for_the_run(self, node: str) -> bool:
        """A deferred node runs once, however many lead to it."""
        task = self._new.nodes[join(self._graph, task_name(node))]
        return task.deferred and node in self._new.reachable(self.here)

    def _is_unvisited(self, node: str) -> bool:
        visited = {*map(task_name, self._passed | self.here)}
        return node != END and task_name(node) not in visited and not self._waits_for_the_run(node)

    def _by_undeclared_routes(self, known: Iterable[str]) -> Iterator[str]:
        """The new nodes that lead to where the run has been. Refuses any that it cannot place."""
        new, fresh, blind = self._new, self._fresh, self._is_blind
        ahead = new.reachable(self.here)
        for node in sorted(name for name in self._passed | ahead if new.nodes[name].undeclared)[:1]:
            self._chain.warnings[undeclared(node)] = None
        led_to = {edge.to for node in self._passed for edge in new.edges(node)}
        for node in sorted(fresh - {*known}):
            if not (blind or (node in led_to and new.nodes[node].undeclared)):
                continue
            exits, is_open = self._exits(node, fresh)
            if node in ahead and not (node in led_to and is_open):
                continue
            if not exits.isdisjoint(self._passed | self.here):
                yield node
            elif is_open or not exits:
                if node not in self._chain.listed("skip"):
                    raise Unmovable(
                        f"'{node}' is new, and it cannot be told whether the run has gone past it, "
                        f"as the routes to it or from it are not declared. {_DECLARE}, or list it "
                        f"under skip in {self._chain.where(self._graph)}"
                    )
                yield node

    def _exits(self, node: str, fresh: set[str]) -> tuple[set[str], bool]:
        """The older nodes to which a new one leads, and whether it may lead elsewhere too."""
        inside = [node]
        for name in inside:
            inside += {e.to for e in self._new.edges(name) if e.to in fresh} - {*inside}
        exits = {edge.to for name in inside for edge in self._new.edges(name)} - fresh - {END}
        return exits, any(self._new.nodes[name].undeclared for name in inside)

    # What follows

    def ahead(self, detours: Iterable[str]) -> set[str]:
        """The nodes that the run may yet come to by declared edges."""
        on_the_way = {n for node in self.here or [END] for n in self._new.before(node, self._graph)}
        sources = self.here | ({*detours} - on_the_way)
        return {name for node in sources for name in self._new.after(node)}

    def acted(self) -> list[str]:
        """The blocks and effects of this superstep that have acted, or may have."""
        own = lines.own_visit(self._level.frame)
        inside = own.block.frames.values() if own and own.block else ()
        frames = [frame for frame in inside if frame.graph == self._graph]
        begun = (visit.node for f in frames for visit in f.stack if lines.has_begun(visit))
        return [*(node for frame in frames for node in frame.acted), *begun]

    def done_and_gone(self) -> list[str]:
        """The effects that have ended in this superstep, and that the new graph lacks."""
        old_graph = self._level.old_graph or ""
        gone = (t.node for t in self._finished if join(self._graph, t.node) not in self._new.nodes)
        return [*filter(self._old.acts, (join(old_graph, name) for name in gone))]

    def save_plan(self, skipped: list[str], save: lines.Save) -> None:
        """Call it once the frame has its catch-ups."""
        frame, plan = self._level.frame, self._plan
        if not self._level.scope.new:  # A forecast has no state.
            return
        plan.joins = [each for each in self._joins(skipped) if each.arrived]
        due = [visit.node for visit in frame.stack if visit.detour == "catch_up"]
        if due := [leaf(node) for node in due if self._new.nodes[node].kind != "approval"]:
            plan.catch_up = CatchUp(
                due={name: self._passed_since(join(self._graph, name)) for name in due},
                passed=sorted({*map(task_name, frame.passed)}),
                tasks=self.tasks if plan.fanned else [],
                decided=decisions_counted_on(self._new, frame),
            )
            plan.tasks = [] if plan.fanned else self.tasks
        frame.state = save(with_plan(values_of(self._level.scope.new), plan), frame.state)

    def rehearsal(self) -> Rehearsal:
        """Call it once the plan is saved."""
        acted = {*map(leaf, (self._members & {*self._level.frame.acted}) - self._ran)}
        passed = {*map(leaf, self._passed - self._ran)}
        return Rehearsal(self._planner.lap, self._plan, self.tasks, passed, acted)

    def _passed_since(self, node: str) -> list[str]:
        """The nodes that the run has passed since it was last at the place where `node` now is."""
        order, way, start = [*self._level.frame.passed], [node], 0
        later = self._new.after(node) - {*self._new.before(node, self._graph)}
        if self.trail.is_untaken(node):  # Only an undeclared route leads there, from anywhere.
            return sorted({*map(task_name, order)})
        for name in way:
            if name != node and name in order and name in self._passed:
                start = max(start, order.index(name) + 1)
                continue
            sources = {each for each in self._members if self._leads(each, name)}
            way += sources - later - {*way}
            if sources & later:
                start = max(start, self._start_of_the_lap(node, order))
        new_routes = {*map(task_name, self.trail.new_routes(node))}
        return sorted({*map(task_name, order[start:])} - new_routes)

    def _start_of_the_lap(self, head: str, order: list[str]) -> int:
        """Where in `order` this lap began, for a new node to which a loop comes round."""
        exits, _ = self._exits(head, self._members - self._olds.keys())
        on_the_way = {name for at in self.here for name in self._new.before(at, self._graph)}
        begun = (order.index(name) for name in exits & on_the_way if name in order)
        return min(begun, default=len(order) if exits & self.here else 0)

    def _joins(self, skipped: list[str]) -> Iterator[Arrivals]:
        """A source that has joined only now has arrived, if it ran after its target last did."""
        order = [*(node for node in self._level.frame.passed if node not in skipped), *skipped]
        edges = (edge for node in sorted(self._members) for edge in self._new.edges(node))
        for to, *sources in dict.fromkeys((e.to, *e.join) for e in edges if e.join):
            target = join(self._graph, task_name(to))
            arrived = {n for e in self._plan.joins if e.target == leaf(target) for n in e.arrived}
            if self.here.isdisjoint((to, target)):
                since = order[order.index(target) + 1 :] if target in order else order
                arrived |= {leaf(node) for node in {*since} - self._joined_before(to)}
            names = [*map(leaf, sources)]
            yield Arrivals(target=leaf(target), sources=names, arrived=sorted(arrived & {*names}))

    def _joined_before(self, target: str) -> set[str | None]:
        lead = self.missed.successor
        edges = ((n, e) for n, spec in self._old.nodes.items() for e in spec.edges if e.join)
        name = task_name(target)
        return {lead(node) for node, edge in edges if task_name(lead(edge.to) or "") == name}


def _at(visit: Visit, plan: Plan) -> Task:
    """The task that a visit is for. A migration may have moved it to another node."""
    task = plan.tasks[0] if plan.tasks else Task(node="")
    return task.model_copy(update={"node": task_name(visit.node)})


def undeclared(node: str) -> str:
    return (
        f"the routes out of '{node}' are not declared, so it cannot be told whether the new code "
        f"would have led through another node, or will lead to a done effect again. {_DECLARE}"
    )
