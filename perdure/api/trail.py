"""Follows a run's log and position, to find the edges that it took and how each visit ended.

The log names nodes, and no edges. But a visit's `since` is the step that led to it, and that step's
summary tells which kind of edge it took. A visit that was given up has no step. It shows in the
attempts that it logged, and in how the block around it was left.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from math import inf
from typing import Literal

from perdure.api import conditions
from perdure.api.conditions import Condition, most_pressing
from perdure.api.sent_tasks import Items, Sent, numbers_in
from perdure_protocol import limits
from perdure_protocol.manifest import END, FAN_OUT, START, Manifest, On, join, parent
from perdure_protocol.position import Location, all_visits, item_numbers, node_at
from perdure_protocol.run import Entry, Run
from perdure_protocol.supersteps import APPROVAL

Ways = tuple[On | None, ...]
"""The values of `on` that the edge out of a step may have had."""
Move = tuple[str, Ways, str]
"""From a source to a target."""
Place = tuple[int, str, Items]
"""A node for one item. The number tells apart the items of a map that was entered twice."""
_Went = Literal["", "raised", "failed", "rejected", "expired"]

_PLAIN: Ways = (None,)
_FIRST = -1
"""Stands for the step before a block's child began, which is any step of another frame."""
_ROLLED_BACK = -1


@dataclass(slots=True)
class _Frame:
    items: Items
    entered: int
    """The step that entered the nearest map around it."""
    steps: dict[int, tuple[str, Ways]]
    led_to: dict[int, str] = field(default_factory=dict)
    """By step. A detour may share its `since` with the visit that it suspends, which ends later."""
    begun: dict[str, _Went] = field(default_factory=dict)
    """The visits that have no step yet, each with how it last went, if that was badly."""
    blocks: dict[str, "_Block"] = field(default_factory=dict)
    now: dict[str, Condition | None] = field(default_factory=dict)
    """The visits that are in the run's position."""
    suspended: str | None = None
    """The node that waited while the last step, a detour, was taken."""
    fanned_to: dict[int, set[str]] = field(default_factory=dict)
    """By the step that led to a fan-out, the nodes of its branches."""
    gathered: dict[int, set[str]] = field(default_factory=dict)
    """The same, by the step that ended it."""
    is_branch: bool = False


@dataclass(slots=True)
class _Block:
    entered: int
    logged: bool
    """False if it was entered in the run that this one is a copy of."""
    frames: dict[object, _Frame] = field(default_factory=dict)
    members: set[str] = field(default_factory=set)
    """Of a fan-out: the nodes that its branches have visited."""
    open: bool = False
    """It is in the run's position."""
    failing: bool = False
    dropped_some: bool = False


@dataclass(frozen=True, slots=True)
class _Fate:
    """What became of the visits that a frame did not finish."""

    rest: Condition
    raised: Condition
    reached_end: bool
    """Whether a frame with no such visit is known to have reached END."""


class Trail:
    def __init__(self, run: Run, log: Sequence[Entry]) -> None:
        self.visits: Counter[str] = Counter()
        self.moves: set[Move] = set()
        self.outcomes: dict[Place, Condition] = {}
        """Of the latest visit to each place."""
        self.from_inside: set[Place] = set()
        """The blocks whose outcome is that of a node inside them."""
        self._run, self._nodes = run, run.graph.nodes
        self._parents = {name: parent(name) for name in self._nodes}
        self._kinds = {name: spec.kind for name, spec in self._nodes.items()}
        self._items: dict[str, Items] = {}
        self._root = _Frame((), 0, {0: (START, _PLAIN)})
        self._has_timeouts = "receive" in self._kinds.values()
        self._has_supersteps = "fan_out" in self._kinds.values()
        self._sent: Sent = {}
        """Of the entry or the visit that is being read."""
        self._times: dict[int, int] = {}
        self._removed: set[int] = set()
        """The steps of nodes that a migration removed."""
        self._overdue: dict[Place, int] = {}
        """The step of each wait that may have timed out. Where it led may yet tell."""
        self._current: set[Place] = set()
        self._effects: dict[tuple[str, Items], dict[str, Condition]] = {}
        """By key, the effects whose visits alone would not tell what became of them."""
        self._places: dict[str, Place] = {}
        self._keys: dict[str, str] = {}

        for entries, names, back_to in _stretches(log):
            for entry in entries:
                self._read(entry, names, back_to)
        for loc in all_visits(run.root):
            self._stand(loc)
        status = run.ending.status if run.ending else "completed"
        rest: Condition = "canceled" if status == "canceled" else "stopped"
        self._settle(self._root, _Fate(rest, rest, reached_end=status == "completed"))
        self._add_effects()
        self._add_sure_moves()

    def _read(self, entry: Entry, names: dict[str, str], back_to: float) -> None:
        effect, kind = entry.effect, entry.kind
        old = entry.node or (effect.node if effect else node_at(entry.path or ""))
        node = names.get(old, old)
        if self._has_timeouts and kind in ("start", "step"):
            self._times[entry.step] = entry.at_ms
        if node not in self._nodes:
            if kind == "step" and old:
                self._removed.add(entry.step)
            return
        items = self._locate(node, entry.path or "")
        if effect or kind == "undo":
            self._note_effect(entry, node, items)
        if kind == "step":
            if entry.step <= back_to:
                self._step(entry, node, self._frame(node, items), names)
        elif entry.node is None or entry.step >= back_to:  # It has the number of the step before.
            return
        elif effect and effect.status in ("intended", "done"):
            frame = self._frame(node, items)
            if effect.status == "intended":
                frame.begun[node] = ""
            self._places[effect.key] = frame.entered, node, items
        elif kind in ("try", "request", "decision", "blocked"):
            self._attempt(entry, node, self._frame(node, items))

    def _locate(self, node: str, path: str) -> Items:
        if self._has_supersteps and node in self._nodes:
            items, self._sent = numbers_in(self._run.graph, node, path)
            return items
        if (inside := path.rpartition("/")[0]) not in self._items:
            self._items[inside] = _items(inside)
        return self._items[inside]

    def _frame(self, node: str, items: Items) -> _Frame:
        """The node's branch, while its graph is fanned out."""
        frame = self._frame_of_graph(node, items)
        if not self._has_supersteps or self._kinds[node] == "fan_out":
            return frame
        if (fan := frame.blocks.get(join(self._parents[node], FAN_OUT))) is None:
            return frame
        fan.members.add(node)
        number = self._sent.get(node)
        if (key := (node.removesuffix(APPROVAL), number)) not in fan.frames:
            # Each task that was sent is a place of its own, as each item of a map is.
            own = frame.entered if number is None else fan.entered * limits.MAP_ITEMS + number
            fan.frames[key] = _Frame(items, own, {}, is_branch=True)
        return fan.frames[key]

    def _frame_of_graph(self, node: str, items: Items) -> _Frame:
        if not (name := self._parents[node]):
            return self._root
        kind = self._kinds[name]
        around = self._root
        if self._parents[name] or self._has_supersteps:
            around = self._frame(name, items[:-1] if kind == "map" else items)
        if (block := around.blocks.get(name)) is None:
            block = around.blocks[name] = _Block(around.entered, logged=False)
        key = node if kind == "parallel" else items
        if (frame := block.frames.get(key)) is None:
            steps = {_FIRST: (join(name, START), _PLAIN)} if block.logged else {}
            frame = block.frames[key] = _Frame(items, block.entered, steps)
        return frame

    def _attempt(self, entry: Entry, node: str, frame: _Frame) -> None:
        summary, begun = entry.summary, frame.begun
        if entry.kind == "request":
            if summary.startswith("asked"):
                begun[node] = ""
        elif entry.kind == "blocked":
            if begun.get(node) == "raised":
                begun[node] = ""
        elif entry.kind == "decision":
            if summary.endswith((" rejected", " expired")):
                begun[node] = "rejected" if summary.endswith("rejected") else "expired"
        elif summary.startswith("try failed"):
            begun[node] = begun.get(node) or "raised"
        elif summary == "failed":
            begun[node] = "failed"
        elif summary == "rejected":
            timed_out = self._kinds[node] == "receive" or begun.get(node) == "expired"
            begun[node] = "expired" if timed_out else "rejected"
        elif "calls dropped" in summary and node in frame.blocks:
            frame.blocks[node].dropped_some = True
        else:
            begun.setdefault(node, "")

    def _step(self, entry: Entry, node: str, frame: _Frame, names: dict[str, str]) -> None:
        self._arrive(frame, node, entry.since)
        if entry.enters:
            self._enter(entry, node, frame)
            return
        ways: Ways
        outcome: Condition
        if entry.summary == "finished":
            ways, outcome = self._finished(entry, node, frame)
        elif entry.summary == "was interrupted":
            ways, outcome = ("interrupted",), "interrupted"
        elif entry.summary.startswith("took its error edge"):
            ways, outcome = ("error",), "handled"
        else:  # An edit, a recheck and the start of a child all leave the run at its node.
            return
        frame.begun.pop(node, None)
        frame.suspended = self._turn_away(frame) if frame.begun else None
        if (block := frame.blocks.pop(node, None)) is not None:
            frame.gathered[entry.step] = block.members
            rest: Condition = "interrupted" if outcome == "interrupted" else "stopped"
            raised = "handled" if outcome == "handled" else rest
            self._settle_block(node, block, _Fate(rest, raised, reached_end=outcome == "done"))
        self._count(frame, node, outcome)
        for old in entry.also:
            following = names.get(old, old)
            self.moves.add((node, _PLAIN, following))
            if (node := following) in self._nodes:
                self._count(frame, node, "done")
        frame.steps[entry.step] = node, ways

    def _turn_away(self, frame: _Frame) -> str:
        """A detour or a migration has gone before the visit that had begun. Returns its node."""
        first = next(iter(frame.begun))
        if frame.steps and first != frame.suspended:
            frame.led_to[next(reversed(frame.steps))] = first
        for node in frame.begun:
            self._set((frame.entered, node, frame.items), "stopped")
        frame.begun.clear()
        return first

    def _finished(self, entry: Entry, node: str, frame: _Frame) -> tuple[Ways, Condition]:
        kind = self._kinds[node]
        if kind == "approval" and frame.begun.get(node) == "rejected":
            return ("rejected",), "rejected"
        if kind == "approval" and frame.begun.get(node) == "expired":
            return ("expired",), "expired"
        if kind == "receive" and (seconds := self._nodes[node].wait_seconds) is not None:
            # A timeout is logged as a message is. It is ruled out only if the wait was too short.
            began_ms = self._times.get(entry.since or 0, -inf)
            if entry.at_ms - began_ms >= seconds * 1000 - 1:
                self._overdue[frame.entered, node, frame.items] = entry.step
                return (None, "expired"), "done"
            self._overdue.pop((frame.entered, node, frame.items), None)
        return _PLAIN, "done"

    def _count(self, frame: _Frame, node: str, outcome: Condition) -> None:
        self.visits[node] += 1
        self._set((frame.entered, node, frame.items), outcome)
        if self._effects:
            self._effects.pop((node, frame.items), None)

    def _set(self, place: Place, outcome: Condition) -> None:
        self.outcomes[place] = outcome
        if self.from_inside:
            self.from_inside.discard(place)

    def _arrive(self, frame: _Frame, node: str, since: int | None) -> None:
        if since in frame.steps:
            frame.led_to[since] = node
        elif since is not None and _FIRST in frame.steps and since not in self._removed:
            steps = iter(frame.steps)
            next(steps)
            if since < next(steps, inf):
                frame.led_to[_FIRST] = node

    def _enter(self, entry: Entry, node: str, frame: _Frame) -> None:
        if (earlier := frame.blocks.get(node)) is not None:
            self._settle_block(node, earlier, _Fate("stopped", "stopped", reached_end=False))
        frame.begun.pop(node, None)
        kind = self._kinds[node]
        block = _Block(entry.step if kind in ("map", "fan_out") else frame.entered, logged=True)
        frame.blocks[node] = block
        if kind == "fan_out":
            frame.fanned_to[entry.since if entry.since in frame.steps else _FIRST] = block.members
        start = {_FIRST: (join(node, START), _PLAIN)}
        if kind == "subgraph":
            block.frames[frame.items] = _Frame(frame.items, block.entered, start)
        elif kind == "parallel":
            for edge in self._run.graph.graphs[node].entry:
                branch = _Frame(frame.items, block.entered, dict(start), begun={edge.to: ""})
                block.frames[edge.to] = branch

    def _stand(self, loc: Location) -> None:
        visit, node = loc.visit, loc.visit.node
        frame = self._frame(node, self._locate(node, loc.path))
        if visit.detour is None:
            self._arrive(frame, node, visit.since)
        if visit.block is not None:
            block = frame.blocks.setdefault(node, _Block(frame.entered, logged=False))
            block.open, block.failing = True, visit.block.error is not None
            if visit.block.started == 0:
                block.frames.clear()
            if any(child.stack for child in visit.block.frames.values()):
                frame.now[node] = None
                return
        frame.begun.setdefault(node, "")
        frame.now[node] = conditions.of_visit(self._run, loc)

    def _settle(self, frame: _Frame, fate: _Fate) -> list[Condition]:
        """Closes the account of a frame. Returns the conditions of its unfinished visits."""
        if frame.steps and not (frame.now or frame.is_branch):
            self._add_last_move(frame, fate)
        for step, target in frame.led_to.items():
            source, ways = frame.steps[step]
            sources, targets = frame.gathered.get(step), frame.fanned_to.get(step)
            self.moves.update(product(sources or [source], [ways], targets or [target]))
            if len(ways) > 1 and target not in _targets(self._run.graph, source, _PLAIN):
                place = frame.entered, source, frame.items
                if self._overdue.get(place) == step:
                    self._set(place, "expired")
        found: list[Condition] = []
        for node, block in frame.blocks.items():
            inner = replace(fate, reached_end=block.open and not block.failing)
            if block.failing:
                inner = replace(inner, raised="handled")
            inside = self._settle_block(node, block, inner)
            if node not in frame.begun:
                standing = [each for each in inside if each not in ("skipped", "handled")]
                found.append(most_pressing(fate.rest, *standing))
                self._set(place := (frame.entered, node, frame.items), found[-1])
                if found[-1] in standing:
                    self.from_inside.add(place)
        for node, went in frame.begun.items():
            place = frame.entered, node, frame.items
            if now := frame.now.get(node):
                self._current.add(place)
            found.append(now or _given_up(went, fate))
            self._set(place, found[-1])
        return found

    def _add_last_move(self, frame: _Frame, fate: _Fate) -> None:
        """For a frame that the run has left. Where it stood is known only if it logged as much, or
        if its last step had one way to go."""
        last = next(reversed(frame.steps))
        if last in frame.led_to:
            return
        if fate.reached_end and not frame.begun:
            frame.led_to[last] = END
        elif frame.begun:
            if (first := next(iter(frame.begun))) != frame.suspended:
                frame.led_to[last] = first
        elif frame.suspended:
            frame.begun[frame.suspended] = ""
        elif len(targets := _targets(self._run.graph, *frame.steps[last])) == 1:
            frame.led_to[last] = target = targets.pop()
            if target != END:
                frame.begun[target] = ""

    def _settle_block(self, node: str, block: _Block, fate: _Fate) -> list[Condition]:
        if self._nodes[node].tolerant:
            fate = replace(fate, raised="skipped")
        if block.dropped_some:
            fate = replace(fate, rest="interrupted", reached_end=False)
        return [*{each for frame in block.frames.values() for each in self._settle(frame, fate)}]

    def _note_effect(self, entry: Entry, node: str, items: Items) -> None:
        effect, path = entry.effect, entry.path or ""
        if effect is not None:
            self._keys[path] = effect.key
        key, status = self._keys.get(path, path), effect.status if effect else None
        known = self._effects.get((node, items), {}).get(key) if self._effects else None
        news: Condition
        if entry.kind == "undo":
            undone = status == "undone" and entry.summary != "not wholly undone"
            news = "undone" if undone else "undo_in_doubt" if status == "unknown" else "not_undone"
        elif status == "unknown":
            news = "in_doubt"
        elif status == "kept":
            news = "kept"
        elif status == "left":
            news = known if known in ("in_doubt", "undo_in_doubt") else "not_undone"
        elif status == "done" and known and entry.node is None:  # A late result.
            news = "done"
        else:
            if known:
                del self._effects[node, items][key]
            return
        self._effects.setdefault((node, items), {})[key] = news

    def _add_sure_moves(self) -> None:
        """In supersteps, a plain edge may lead past the next one, to a join or a deferred node."""
        reached = {node for _, node, _ in self.outcomes}
        for node in (node for node, count in self.visits.items() if count and self._has_supersteps):
            if self._run.graph.in_supersteps(self._parents[node]):
                plain = (edge.to for edge in self._nodes[node].edges if not edge.conditional)
                sure = reached if self._nodes[node].undeclared else reached | {END}
                self.moves.update((node, _PLAIN, to) for to in plain if to in sure)

    def _add_effects(self) -> None:
        for undo in self._run.undos:
            effect = undo.effect
            of_place = self._effects.setdefault(
                (effect.node, self._locate(effect.node, effect.path)), {}
            )
            of_place[effect.key] = conditions.of_undo(undo)
        found: dict[Place, Condition] = {}
        for (node, items), effects in self._effects.items():
            for key, news in effects.items():
                place = self._places.get(key)
                if place in self._current and news == "in_doubt":
                    continue  # The visit knows better: `resolve --retry` logs nothing.
                if place is None or place in self._current:
                    place = _ROLLED_BACK, node, items
                found[place] = most_pressing(news, found.get(place, news))
        self.outcomes |= found


def _given_up(went: _Went, fate: _Fate) -> Condition:
    match went:
        case "raised":
            return fate.raised
        case "failed":
            return "skipped" if fate.raised == "skipped" else "failed"
        case "rejected":
            return "rejected"
        case "expired":
            return "expired"
    return fate.rest


def _items(path: str) -> Items:
    return tuple(map(int, item_numbers(path)))


def _targets(manifest: Manifest, source: str, ways: Ways) -> set[str]:
    spec = manifest.nodes.get(source)
    graph = manifest.graphs[parent(source)]
    edges = spec.edges if spec else graph.entry if source.endswith(START) else []
    return {edge.to for edge in edges if edge.on in ways}


def _stretches(log: Sequence[Entry]) -> list[tuple[Sequence[Entry], dict[str, str], float]]:
    """Cuts the log at each migration and rollback.

    Each part comes with what its nodes are called now, which is "" for one that was removed, and
    with the earliest step that a later rollback went to.
    """
    found = []
    names: dict[str, str] = {}
    end, back_to = len(log), inf
    cuts = [index for index, entry in enumerate(log) if entry.kind in ("migration", "rollback")]
    for index in reversed(cuts):
        found.append((log[index:end], names, back_to))
        end, cut = index, log[index]
        renamed = {old: names.get(new, new) if new else "" for old, new in cut.renames.items()}
        names = names | renamed
        if cut.kind == "rollback" and cut.since is not None:
            back_to = min(back_to, cut.since)
    return [(log[:end], names, back_to), *reversed(found)]
