"""Rebuilds a run's tree of frames on a new graph.

The unit is a line: a frame, and the frames of the subgraphs that it is inside, one within the
next. A line has one position, which may move up or down the line. Each child of a map or parallel
block starts a line of its own, which nothing can leave or enter.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from perdure_strategies import nodes
from perdure_strategies.answers import Moved
from perdure_strategies.decisions import Grant, Request, shown_values
from perdure_strategies.manifest import END, START, Manifest, is_within, join, parent
from perdure_strategies.migration.chain import Chain, Converted, Unmovable
from perdure_strategies.migration.rulings import Rulings
from perdure_strategies.position import Block, Frame, Result, Visit
from perdure_strategies.program import Program
from perdure_strategies.records import Json, digest
from perdure_strategies.values import Handle

_THIS_STEP = -1  # The machine fills in the number.


def migrate(
    old: Manifest,
    program: Program,
    root: Frame | None,
    *,
    owed: Iterable[str],
    load: Callable[[Handle], Json],
    save: Callable[[Json, Handle | None], Handle],
) -> Moved:
    """Raises Unmovable. `save` takes a new value, and the handle of the one it replaces."""
    mover = _Mover(old, Chain(old.versions, program), load, save)
    moved, scope = mover.line(root, "", Converted()) if root else (None, Converted())
    names = {node: mover.chain.rename(node, scope.seen) for node in old.nodes}
    for node in owed:
        new = program.nodes.get(names[node] or "")
        if names[node] is not None and not (isinstance(new, nodes.Effect) and new.undo):
            raise Unmovable(
                f"effect '{node}' is done, and nothing in the new graph could undo it. Map it "
                f"with nodes= in {mover.chain.where('')}: to an effect with undo=, or to None"
            )
    renames = {node: new for node, new in names.items() if new not in (node, END)}
    return Moved(manifest=program.manifest, root=moved, renames=renames, notes=list(mover.notes))


@dataclass
class _Level:
    """One frame of a line on the new graph."""

    frame: Frame
    scope: Converted
    position: str
    old: Frame | None = None


@dataclass
class _Mover:
    old: Manifest
    chain: Chain
    load: Callable[[Handle], Json]
    save: Callable[[Json, Handle | None], Handle]
    notes: dict[str, None] = field(default_factory=dict)

    @property
    def program(self) -> Program:
        return self.chain.program

    @property
    def new(self) -> Manifest:
        return self.chain.program.manifest

    def line(self, top: Frame, graph: str, around: Converted) -> tuple[Frame, Converted]:
        frames = _line_from(top)
        by_graph, scopes = self._convert(frames, graph, around)
        seen = {migration: v for scope in scopes.values() for migration, v in scope.seen.items()}
        tip = _base(frames[-1])
        spots = [(f.graph, visit.node if (visit := _base(f)) else END) for f in frames]
        passed = [node for frame in frames for node in frame.passed if node in self.old.nodes]
        rulings = Rulings(self.old, self.chain, spots, passed, seen)

        levels = self._levels(graph, self._target(frames[-1], graph, rulings), by_graph, scopes)
        self._refuse_lost_states(frames, levels)
        for level, below in zip(levels, [*levels[1:], None], strict=True):
            if below is not None:
                level.frame.stack = [self._holder(level, below)]
            elif tip is not None and level.position != END:
                level.frame.stack = [self._visit(tip, level.position, level.scope)]
        self._carry_past(frames, levels, rulings)
        self._carry_errands(frames, levels, rulings)
        self._rule(frames, levels, rulings)
        return levels[0].frame, Converted(seen=seen, new=levels[0].scope.new, old=scopes[graph].old)

    def _convert(
        self, frames: list[Frame], graph: str, scope: Converted
    ) -> tuple[dict[str, Frame], dict[str, Converted]]:
        """The frames whose graph lives on, and their converted states, by the graph's new name."""
        by_graph, scopes = {}, {}
        for depth, frame in enumerate(frames):
            name = self.chain.rename(frame.graph, scope.seen) if depth else graph
            if name is None or (
                depth and not isinstance(self.program.nodes.get(name), nodes.Subgraph)
            ):
                continue
            by_graph[name] = frame
            if frame.state is not None and self.new.graphs[name].state is not None:
                below = next((f.state for f in frames[depth + 1 :] if f.state is not None), None)
                inner = self.load(below) if below else None
                scope = self.chain.convert(name, self.load(frame.state), scope.seen, inner)
                scopes[name] = scope
            elif not depth:
                scopes[name] = scope
        return by_graph, scopes

    def _target(self, last: Frame, graph: str, rulings: Rulings) -> tuple[str, str]:
        """The graph and the node at which the line will stand."""
        tip = _base(last)
        name = self.chain.rename(tip.node, rulings.seen) if tip else END
        if name is None and self.program.graphs[graph]._generated and len(rulings.spots) == 1:
            name = END  # A call of a tool that is declared gone. Its agent tells the model.
        if name == END:
            if tip is not None:
                self._refuse_to_drop(tip, END)
            inside = self.chain.rename(last.graph, rulings.seen) if last.graph else ""
            target = (inside or "", END)
        else:
            assert tip is not None
            target = (parent(name or ""), name or "")
        if target[0] not in self.new.graphs or target[1] not in (END, *self.new.nodes):
            node = tip.node if tip else last.graph
            raise Unmovable(
                f"it stands at '{node}', and version {self.new.version} has no such node. Map it "
                f"with nodes= in {self.chain.where('')}"
            )
        way = _way(graph, target[0]) if is_within(target[0], graph) else None
        if way is None or any(self.new.nodes[block].kind != "subgraph" for block in way[1:]):
            raise Unmovable(
                f"it cannot go from '{tip.node if tip else last.graph}' to '{target[1]}', into or "
                "out of a map or parallel block. Map the position to the block itself, or keep "
                "the block until its runs have left it"
            )
        return target

    def _levels(
        self,
        graph: str,
        target: tuple[str, str],
        by_graph: dict[str, Frame],
        scopes: dict[str, Converted],
    ) -> list[_Level]:
        way = _way(graph, target[0])
        levels: list[_Level] = []
        for name, position in zip(way, [*way[1:], target[1]], strict=True):
            old = by_graph.get(name)
            frame = Frame(graph=name)
            if old is not None:
                frame.trail, frame.keyed, frame.steps = old.trail, dict(old.keyed), old.steps
            else:
                frame.trail = digest(levels[-1].frame.trail, name, self.new.fingerprint)
            if name in scopes:
                scope = scopes[name]
                frame.state = old.state and self.save(scope.new, old.state) if old else None
            elif self.new.graphs[name].state is None:
                scope = levels[-1].scope
            else:
                scope = self._enter(name, levels[-1].scope)
                frame.state = self.save(scope.new, None)
            levels.append(_Level(frame, scope, position, old))
        return levels

    def _enter(self, block: str, around: Converted) -> Converted:
        """The state of a subgraph that the run now finds itself inside."""
        node = self.program.nodes[block]
        assert isinstance(node, nodes.Subgraph) and node.input is not None
        made = node.input(self.program.model_at(block).load(around.new))
        return Converted(around.old, self.program.models[block].save(made)[0], around.seen)

    def _refuse_lost_states(self, frames: list[Frame], levels: list[_Level]) -> None:
        carried = [level.old for level in levels if level.frame.state is not None]
        for frame in frames[1:]:
            lost = frame.state is not None and not any(frame is each for each in carried)
            if lost and not any(self.chain.takes_inner(level.frame.graph) for level in levels):
                raise Unmovable(
                    f"it leaves '{frame.graph}', whose state would be lost. Take that state as a "
                    f"second argument, (old, inner), in {self.chain.where(levels[0].frame.graph)}"
                )

    def _holder(self, level: _Level, below: _Level) -> Visit:
        """The visit to a subgraph that the line goes on into."""
        old = _base(level.old) if level.old and below.old else None
        block = Block(kind="subgraph", firsts=[below.position], started=1, frames={0: below.frame})
        if old is None:
            return Visit(node=level.position, since=_THIS_STEP, key=below.frame.trail, block=block)
        return old.model_copy(update={"node": level.position, "block": block})

    def _carry_past(self, frames: list[Frame], levels: list[_Level], rulings: Rulings) -> None:
        def lift(node: str) -> tuple[Frame, str] | None:
            """The deepest frame that holds a node's successor, and its own node that does."""
            name = rulings.successor(node) if node in self.old.nodes else None
            for level in reversed(levels):
                graph = level.frame.graph
                if name and name != graph and is_within(name, graph):
                    return level.frame, join(graph, name.removeprefix(f"{graph}/").split("/")[0])
            return None

        for frame in frames:
            for node, count in frame.passed.items():
                if found := lift(node):
                    found[0].passed[found[1]] = max(count, found[0].passed.get(found[1], 0))
            for node in frame.acted:
                if (found := lift(node)) and found[1] not in found[0].acted:
                    found[0].acted.append(found[1])
            for grant in frame.grants:
                self._carry_grant(grant, levels, rulings)
        for level in levels:
            source = frames[-1] if level is levels[-1] else level.old
            if source is not None:
                level.frame.decision, level.frame.error = source.decision, source.error

    def _carry_grant(self, grant: Grant, levels: list[_Level], rulings: Rulings) -> None:
        node = rulings.successor(grant.node)
        if node is None or self.new.nodes[node].kind != "approval":
            return
        owner = self.new.owner(parent(node))
        level = next((each for each in levels if each.frame.graph == owner), None)
        if level is None:
            return
        guards = self.program.guards.get(node)
        if guards is not None and grant.guards is not None:
            # Of the effects that it named before, it now names only those it had not yet served.
            had = {rulings.successor(name) for name in grant.guards}
            guards = [name for name in guards if name in had or name not in level.frame.acted]
        terms = self.program.terms(node, level.scope.new)
        holds = self._holds(grant.node, node, grant.question, grant.shown, level.scope)
        shown = digest(terms.shown) if holds else None
        level.frame.grants.append(
            Grant(node=node, question=grant.question, shown=shown, guards=guards)
        )

    def _holds(
        self, old: str, new: str, question: str, shown: str | None, scope: Converted
    ) -> bool:
        """Whether what a person saw at the old approval is what the new one would show."""
        terms, spec = self.program.terms(new, scope.new), self.old.nodes[old]
        if terms.question != question or self.chain.asks_again(new):
            return False
        still_true = shown == digest(shown_values(scope.old, spec.show, spec.subject))
        return shown == digest(terms.shown) or (still_true and self.chain.vouches(new))

    def _carry_errands(self, frames: list[Frame], levels: list[_Level], rulings: Rulings) -> None:
        for errand in (visit for frame in frames for visit in frame.stack if visit.errand):
            node = rulings.successor(errand.node)
            if node is None:
                self._refuse_to_drop(errand, "nothing")
                continue
            found = (level for level in levels if level.frame.graph == parent(node))
            level = levels[-1] if errand.errand == "ask_again" else next(found, None)
            if level is None:
                raise Unmovable(
                    f"it has yet to catch up on '{errand.node}', which has moved to another "
                    "graph. Let a worker of its own version finish that first"
                )
            level.frame.stack.append(self._visit(errand, node, level.scope))

    def _rule(self, frames: list[Frame], levels: list[_Level], rulings: Rulings) -> None:
        to_run = {levels[-1].position} - {END}
        tip = _base(frames[-1])
        for level in levels:
            frame = level.frame
            finished_call = level.position == END and self.program.graphs[frame.graph]._generated
            if finished_call or (frame.graph and self.new.nodes[frame.graph].kind == "parallel"):
                continue
            errands, skipped = rulings.catch_ups(frame.graph, level.position)
            self.notes |= dict.fromkeys(f"catches up on {name}" for name in errands)
            self.notes |= dict.fromkeys(f"skips {name}" for name in skipped)
            frame.passed |= {name: 1 for name in skipped if parent(name) == frame.graph}
            frame.stack += [
                Visit(node=name, since=_THIS_STEP, errand="catch_up") for name in reversed(errands)
            ]
            at_work = any(f.acted for f in frames[1:]) and level is not levels[-1]
            begun = at_work or (tip is not None and (tip.acted or tip.doubt is not None))
            done = [*frame.acted, *([level.position] if begun else [])]
            for visit in frame.stack:
                if visit.errand == "catch_up":
                    visit.abandons = [n for n in done if n in self.new.after(visit.node)]
            to_run |= {*errands, *(self.new.after(level.position) if level.position != END else ())}
        rulings.refuse_repeats((node for frame in frames for node in frame.acted), to_run)

    def _refuse_to_drop(self, visit: Visit, successor: str) -> None:
        decision = visit.request.decision if visit.request else None
        if visit.doubt:
            cause = "its outcome is unknown. Settle that with `perdure resolve` first"
        elif visit.block is not None:
            cause = "the work done inside it would be lost. Keep it until its runs have left it"
        elif decision is not None and not decision.approved:
            cause = f"it was {decision.outcome}, and that would be forgotten. Keep the approval"
        else:
            return
        raise Unmovable(f"it cannot go from '{visit.node}' to {successor}: {cause}")

    def _visit(self, old: Visit, node: str, scope: Converted) -> Visit:
        was, now = self.old.nodes[old.node].kind, self.new.nodes[node].kind
        if was != now:
            if not self.chain.mapped(node):
                raise Unmovable(
                    f"it stands at '{old.node}', whose kind changed from {was} to {now}. If that "
                    f"is meant, map the node to itself with nodes= in {self.chain.where('')}"
                )
            self._refuse_to_drop(old, f"the {now} '{node}'")
            return Visit(node=node, since=old.since, errand=old.errand)
        visit = old.model_copy(update={"node": node})
        if old.request is not None:
            visit.request = self._request(old.request, old.node, node, scope)
            visit.reasked = old.reasked or visit.request is None
        if old.block is not None:
            visit.block = self._block(old, old.block, node, scope)
        return visit

    def _request(self, request: Request, old: str, new: str, scope: Converted) -> Request | None:
        if request.decision is not None and not request.decision.approved:
            return request  # A no stays a no, whatever the question has become.
        before, terms = request.terms, self.program.terms(new, scope.new)
        rules = {"approvers", "quorum", "answer_schema"}
        same_rules = terms.model_dump(include=rules) == before.model_dump(include=rules)
        if same_rules and self._holds(old, new, before.question, digest(before.shown), scope):
            return request.model_copy(update={"terms": terms})
        self.notes[f"asks again at {new}"] = None
        return None

    def _block(self, visit: Visit, old: Block, node: str, scope: Converted) -> Block:
        shared = self.old.graphs[visit.node].state is None
        if shared != (self.new.graphs[node].state is None):
            self._refuse_to_drop(visit, f"'{node}', which works on another state")
        block = Block(kind=old.kind, count=old.count, firsts=[END], started=old.started)
        if shared and not old.started:
            block.firsts = [self._first(old.first(0), node, scope)]
        block.error, slots = old.error, {index: index for index in range(old.count)}
        if old.kind == "parallel":
            slots = self._branches(visit, old, block, node, scope)
        elif old.source is not None:
            self._items(old, block, node, scope)
        block.failing = {
            slots[index]: error for index, error in old.failing.items() if index in slots
        }
        walked = (
            dict.fromkeys(self.old.before(END, visit.node), 1) if old.kind != "parallel" else {}
        )
        for index, slot in slots.items():
            result, frame = old.results.get(index), old.frames.get(index)
            if result is not None and result.error is not None:
                block.results[slot] = result
                continue
            if result is not None:  # It may have to catch up, so it is a frame again, at END.
                trail = digest(visit.key, index)
                frame = Frame(graph=visit.node, state=result.state, trail=trail, passed=walked)
            if frame is not None:
                moved, _ = self.line(frame, node, scope)
                if moved.stack or result is None:
                    block.frames[slot] = moved
                else:
                    block.results[slot] = Result(state=moved.state)
        return block

    def _items(self, old: Block, block: Block, node: str, scope: Converted) -> None:
        assert old.source is not None
        items = [self.chain.convert(node, item, scope.seen) for item in self.load(old.source)]
        block.source = self.save([item.new for item in items], old.source)
        firsts = [
            self._first(old.first(index), node, item)
            for index, item in enumerate(items[old.started :], old.started)
        ]
        if firsts:
            block.firsts = firsts[:1] if len(set(firsts)) == 1 else [END] * old.started + firsts

    def _first(self, old: str, graph: str, item: Converted) -> str:
        """An item that has not started keeps its first node if that is still a way in."""
        name = self.chain.rename(old, item.seen) if old != END else None
        if name and any(
            edge.to == name and edge.conditional for edge in self.new.graphs[graph].entry
        ):
            return name
        return (
            self.program.choose(join(graph, START), self.program.models[graph].load(item.new))
            or END
        )

    def _branches(
        self, visit: Visit, old: Block, block: Block, node: str, scope: Converted
    ) -> dict[int, int]:
        """Starts the branches that are new. Returns the new index of each old one."""
        assert old.source is not None
        base = self.chain.convert(node, self.load(old.source), scope.seen)
        block.source = self.save(base.new, old.source)
        block.firsts = [edge.to for edge in self.new.graphs[node].entry]
        block.count = block.started = len(block.firsts)
        slots: dict[int, int] = {}
        for index, branch in enumerate(old.firsts):
            name = self.chain.rename(branch, scope.seen)
            if name in block.firsts and block.firsts.index(name) not in slots.values():
                slots[index] = block.firsts.index(name)
            elif name is not None:
                raise Unmovable(
                    f"the work of branch '{branch}' would be lost. Map it with nodes= in "
                    f"{self.chain.where(node)}: to a branch of its own, or to None"
                )
            elif index in old.frames and (dropped := _base(old.frames[index])):
                self._refuse_to_drop(dropped, "nothing")
        for slot, branch in enumerate(block.firsts):
            if slot not in slots.values():
                stack = [Visit(node=branch, since=_THIS_STEP)]
                trail = digest(visit.key, branch)
                block.frames[slot] = Frame(graph=node, state=block.source, stack=stack, trail=trail)
        return slots


def _base(frame: Frame) -> Visit | None:
    """The visit at a frame's position. None at END."""
    return frame.stack[0] if frame.stack and frame.stack[0].errand is None else None


def _line_from(top: Frame) -> list[Frame]:
    frames = [top]
    while (visit := _base(frames[-1])) and (block := visit.block):
        if block.kind != "subgraph" or not block.frames or block.failing or block.error:
            break
        frames.append(block.frames[0])
    return frames


def _way(outer: str, inner: str) -> list[str]:
    """The graphs from one down to another inside it."""
    return [outer] if inner == outer else [*_way(outer, parent(inner)), inner]
