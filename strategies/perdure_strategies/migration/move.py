"""Rebuilds a run's tree of frames on a new graph, one line of frames at a time."""

from collections.abc import Iterable
from itertools import pairwise

from perdure_protocol.manifest import BLOCKS, END, Manifest, is_within, join, parent
from perdure_protocol.position import Block, Frame, Visit, all_visits, decisions_counted_on
from perdure_protocol.results import Moved
from perdure_protocol.supersteps import APPROVAL, is_branch
from perdure_strategies.migration import (
    approvals,
    branches,
    bypasses,
    catch_up_risks,
    kept_effects,
    lines,
)
from perdure_strategies.migration.blocks import Blocks, no_source
from perdure_strategies.migration.chain import Chain, Converted, Seen, Unmovable
from perdure_strategies.migration.landing import Landing
from perdure_strategies.migration.missed_nodes import MissedNodes
from perdure_strategies.migration.positions import Positions
from perdure_strategies.migration.repeats import Repeats
from perdure_strategies.migration.trail import Trail


def migrate(
    old: Manifest,
    chain: Chain,
    root: Frame | None,
    *,
    owed: Iterable[str],
    kept: Iterable[str] = (),
    load: lines.Load,
    save: lines.Save,
) -> Moved:
    """Moves a run to the chain's graph, or raises Unmovable. It changes none of its arguments."""
    mover = _Mover(old, chain, load, save)
    top = mover.line(root, "", Converted()) if root else None
    moved = top.frame if top else None
    for node in filter(chain.asks_again, decisions_counted_on(mover.new, moved)):
        raise Unmovable(
            f"it has gone on from the answer at '{node}', which cannot be asked again by itself. "
            "Roll the run back to that node"
        )
    seen = top.scope.seen if top else {}
    anywhere = MissedNodes(old, chain, [], seen)
    kept_effects.weigh(anywhere, kept, moved)
    names = {node: anywhere.lead(node).name for node in old.nodes}
    names |= {node: _undoer(old, chain, node, seen) for node in owed}
    return Moved(
        manifest=chain.program.manifest,
        root=moved,
        renames={node: new for node, new in names.items() if new not in (node, END)},
        notes=list(mover.notes),
    )


def _undoer(old: Manifest, chain: Chain, effect: str, seen: Seen) -> str | None:
    """The new effect whose undo reverses a done one. None if a migration gives up that undo."""
    new, (name, declared, _) = chain.program.manifest, chain.lead(effect, seen)
    undoes = name is not None and name in new.nodes and new.nodes[name].undo
    if name is None or (declared and name == effect and not undoes):
        return None
    if not undoes:
        fault = "nothing in the new graph could undo it"
    elif not chain.keeps_state(old, effect, name, seen):
        fault = f"the undo of '{name}' takes another state than the one that it left"
    else:
        return name
    stays = effect in new.nodes and not undoes
    raise Unmovable(
        f"effect '{effect}' is done, and {fault}. Map it with nodes= in {chain.where('')}: to an "
        f"effect with undo= on the same state, or to {'itself' if stays else 'None'} to let go of "
        "its undo"
    )


class _Mover:
    def __init__(self, old: Manifest, chain: Chain, load: lines.Load, save: lines.Save) -> None:
        self.old, self.chain, self.new = old, chain, chain.program.manifest
        self.landing = Landing(old, chain, load, save)
        self.approvals = approvals.Approvals(old, chain)
        self.blocks = Blocks(old, chain, load, save, lambda *line: self.line(*line).frame)
        self.notes: dict[str, None] = {}

    def note(self, what: str, nodes: Iterable[str]) -> None:
        self.notes |= dict.fromkeys(f"{what} {node}" for node in nodes)

    def line(self, top: Frame, graph: str, around: Converted) -> lines.Level:
        frames = lines.line_from(top, self.old)
        levels, missed = self.landing.land(frames, graph, around)
        tip, last = lines.own_visit(frames[-1]), levels[-1]
        if last.position == END and self._lost_its_handoff(last):
            last.position = join(last.frame.graph, "model")
            self.note("has lost its handoff, and asks the model again at", [last.position])
        if tip is None and last.position != END:  # It had finished a graph, and has more to do.
            last.frame.stack = [Visit(node=last.position, since=lines.THIS_STEP)]
        elif tip is not None and last.position != END:
            last.frame.stack = [self._visit(tip, last.position, last.scope, missed)]
        self._carry_past(levels, missed)
        for level, below in reversed(list(pairwise(levels))):
            level.frame.stack = [self._holder(level, below)]
        self.note("asks again at", self.approvals.carry_grants(levels, missed))
        self._carry_detours(levels, missed)
        self._rule(levels, missed)
        return levels[0]

    def _lost_its_handoff(self, level: lines.Level) -> bool:
        """Whether an agent has ended by a handoff that it no longer has, so no edge would fit."""
        program, graph = self.chain.program, level.frame.graph
        agent = program.graphs[graph]._conversation
        if agent is None or level.old is None or lines.own_visit(level.old):
            return False
        if level.scope.new is None:  # A forecast has no state.
            return False
        return not agent.has_finished(program.models[graph].load(level.scope.new))

    def _visit(self, old: Visit, node: str, scope: Converted, missed: MissedNodes) -> Visit:
        was, now = self.old.nodes[old.node].kind, self.new.nodes[node].kind
        if was != now:
            if not missed.lead(old.node).declared:
                raise Unmovable(
                    f"it stands at '{old.node}', whose kind changed from {was} to {now}. If that "
                    f"is meant, map the node to itself with nodes= in "
                    f"{self.chain.where(parent(node))}"
                )
            lines.refuse_to_drop(old, f"the {now} '{node}'")
            return Visit(node=node, since=old.since, detour=old.detour)
        visit = old.model_copy(update={"node": node})
        if (child := self.new.nodes[node].child) != self.old.nodes[old.node].child:
            lines.refuse_to_drop(
                old, f"'{node}', which starts {repr(child) if child else 'no run'}"
            )
            visit.child = None
        visit.decided = missed.renamed(old.decided)
        if now != "approval":
            self.note("asks again at", self.approvals.carry_questions(visit))
        elif old.request is not None:
            visit.request = self.approvals.request(old.request, old.node, node, scope)
            if visit.request is None:
                visit.reasked = True
                visit.start_afresh()
                self.note("asks again at", [node])
        if old.resolution and old.resolution.set and self.chain.converters(parent(node)):
            visit.resolution = None  # Its values refer to the old state's fields.
        if old.block is not None:
            visit.block = self.blocks.carry(old, old.block, node, scope)
        return visit

    def _holder(self, level: lines.Level, below: lines.Level) -> Visit:
        """Builds the visit to the subgraph that holds the next frame of the line."""
        old = lines.own_visit(level.old) if level.old and below.old else None
        visit = old or Visit(node=level.position, since=lines.THIS_STEP, key=below.frame.key_seed)
        block = Block(kind="subgraph", firsts=[below.position], started=1, frames={0: below.frame})
        block.source = no_source() if below.frame.state else None
        acted = bool(below.frame.acted) or any(each.acted for each in below.frame.stack)
        return visit.model_copy(
            update={"node": level.position, "block": block, "acted": visit.acted or acted}
        )

    def _carry_past(self, levels: list[lines.Level], missed: MissedNodes) -> None:
        def lifted(node: str) -> Iterable[tuple[Frame, str]]:
            """Yields each new frame, and its node, that corresponds to an old node."""
            name = missed.successor(node)
            whole = name is not None and self.new.nodes[name].kind in BLOCKS
            parts = [node] if whole or node not in self.old.nodes else self.old.within(node)
            for part in filter(None, map(missed.successor, parts)):
                for level in reversed(levels):
                    graph = level.frame.graph
                    if part != graph and is_within(part, graph):
                        yield level.frame, join(graph, part.removeprefix(f"{graph}/").split("/")[0])
                        break

        stood, stands = (
            set(map(lines.position, missed.frames)),
            {level.position for level in levels},
        )
        for old in missed.frames:
            for node, count in old.passed.items():
                for frame, name in lifted(node):
                    if name in stands and node not in stood:
                        continue  # Passing a node that was merged into this one is not a visit.
                    frame.passed[name] = max(count, frame.passed.get(name, 0))
            for frame, name in (each for node in old.acted for each in lifted(node)):
                if name not in frame.acted and self.new.acts(name):
                    frame.acted.append(name)
                    frame.passed.setdefault(name, 1)
        beside = lines.acted_beside(missed.frames[-1], self.old)
        levels[0].frame.acted += Repeats(missed).to_remember([*missed.acted, *beside])
        for level in levels:
            source = missed.frames[-1] if level is levels[-1] else level.old
            if source is not None:
                level.frame.decision = approvals.renamed(source.decision, missed)
                level.frame.error = source.error
                level.frame.decided = missed.renamed(source.decided)

    def _carry_detours(self, levels: list[lines.Level], missed: MissedNodes) -> None:
        """Keeps detours: catch-ups from an earlier migration, and approvals being asked again."""
        for old in missed.frames:
            for detour in (visit for visit in old.stack if visit.detour):
                node = missed.successor(detour.node)
                if detour.detour == "ask_again":
                    level = next((each for each in levels if each.old is old), levels[-1])
                elif homes := [e for e in levels if node and e.frame.graph == parent(node)]:
                    level = homes[0]
                    graph = level.frame.graph
                    beside = self.new.in_supersteps(graph)  # A catch-up may lie beside its way.
                    if not beside and node not in self.new.before(level.position, graph):
                        node = None  # The node no longer comes before the run's position.
                elif node is not None:
                    raise Unmovable(
                        f"it has yet to catch up on '{detour.node}', which has moved to another "
                        "graph. Let a worker of its own version finish that first"
                    )
                if node is None:
                    lines.refuse_to_drop(detour, "nothing")
                else:
                    level.frame.stack.append(self._visit(detour, node, level.scope, missed))

    def _rule(self, levels: list[lines.Level], missed: MissedNodes) -> None:
        """Adds the line's catch-up detours, and refuses if an effect would be repeated."""
        later: set[str] = set()
        for level in levels:
            graph = level.frame.graph
            finished_call = level.position == END and self.chain.generated(graph)
            if not finished_call:
                later |= self._catch_up(level, missed)
                later |= self.new.after(level.position) if level.position != END else set()
        repeats = Repeats(missed)
        repeats.weigh(missed.acted, later | ({levels[-1].position} - {END}))
        if (tip := lines.own_visit(missed.frames[-1])) and tip.acted:
            repeats.weigh([tip.node], later)

    def _catch_up(self, level: lines.Level, missed: MissedNodes) -> set[str]:
        graph = level.frame.graph
        if graph in self.chain.program.supersteps:
            return self._catch_up_in_supersteps(level, missed)
        trail = Trail(level, missed, {level.position})
        way = dict.fromkeys(trail.came_round_by(), True) | missed.way_to(level.position, graph)
        taken = {name: way[name] for name in way if not trail.is_untaken(name)}
        detours, skipped = missed.rule_on(graph, taken)
        order = [*dict.fromkeys([*way, *self.new.before(level.position, graph)])]
        self._weigh(trail, detours, skipped)
        self._add_detours(level.frame, detours, skipped, order)
        for visit in (visit for visit in level.frame.stack if visit.detour == "catch_up"):
            visit.new_routes = sorted(trail.new_routes(visit.node)) or None
        missed.warn_of_new_routers(detours, level.position)
        return set(detours)

    def _catch_up_in_supersteps(self, level: lines.Level, line: MissedNodes) -> set[str]:
        if is_branch(level.scope.new):  # The frame around it catches up on the rest.
            if (approval := level.position + APPROVAL) in self.new.nodes:
                way = {approval: line.is_insisted(approval, level.position)}
                self._add_detours(level.frame, *line.rule_on(level.frame.graph, way), [approval])
            return set()
        positions = Positions(level, line, self.landing.load)
        stood = lines.own_visit(level.old) if level.old else None
        branches.refuse_overlaps(stood, positions.tasks, level.frame.graph, line)
        detours, skipped = positions.catch_ups()
        self._weigh(positions.trail, detours, skipped)
        order = self.new.in_order(level.frame.graph)
        self._add_detours(level.frame, detours, skipped, order, positions.acted())
        for position in sorted(positions.here):
            positions.missed.warn_of_new_routers(detours, position)
        positions.save_plan(skipped, self.landing.save)
        repeats, gone = Repeats(positions.missed), positions.done_and_gone()
        repeats.weigh([*positions.missed.acted, *gone], positions.ahead(detours))
        level.frame.acted += (n for n in repeats.to_remember(gone) if n not in level.frame.acted)
        branches.refuse_out_of_step(positions.rehearsal(), level.old_graph, line)
        return set(detours)

    def _weigh(self, trail: Trail, detours: list[str], skipped: list[str]) -> None:
        self.note("did not take the route of", trail.left_out([*detours, *skipped]))
        bypasses.weigh(trail, detours)
        catch_up_risks.weigh(trail, detours, skipped)

    def _add_detours(
        self,
        frame: Frame,
        detours: list[str],
        skipped: list[str],
        order: list[str],
        acted: Iterable[str] = (),
    ) -> None:
        own = lines.own_visit(frame)
        self.note("catches up on", detours)
        self.note("skips", skipped)
        frame.passed |= {name: 1 for name in skipped if parent(name) == frame.graph}
        visits = [visit for visit in frame.stack if visit.detour == "catch_up"]
        visits += [Visit(node=name, since=lines.THIS_STEP, detour="catch_up") for name in detours]
        if visits:
            for doubted in (loc.path for loc in all_visits(frame) if loc.visit.doubt):
                mend = "Resolve it before a catch-up changes its input"
                self.chain.warnings[f"effect '{doubted}' is in doubt. {mend}"] = None
            done = [*frame.acted, *([own.node] if own and lines.has_begun(own) else []), *acted]
            for visit in visits:
                later = self.new.after(visit.node)
                if self.new.nodes[visit.node].undeclared:  # It may lead to any of them.
                    later = {*filter(self.new.acts, done)}
                visit.abandons = [node for node in done if node in later]
            ranks = {name: rank for rank, name in enumerate(order)}
            visits.sort(key=lambda visit: ranks.get(visit.node, -1), reverse=True)
            frame.stack = [visit for visit in frame.stack if visit.detour != "catch_up"] + visits
