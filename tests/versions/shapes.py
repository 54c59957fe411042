"""Random graphs, and random edits to them with the migration that a careless user might write.

Each part has an id that no edit changes. A node signs the state with it, and also a list outside.
"""

import copy
import itertools
import random
from dataclasses import dataclass, field

from pydantic import BaseModel

from perdure import END, START, Strategy

LEAVES = ("node", "node", "effect", "effect", "approval")
SUBGRAPHS = ("shared", "own")
ITEMS = 2


class Old(BaseModel):
    trail: list[str] = []


class Renamed(BaseModel):
    signed: list[str] = []

    @property
    def trail(self):
        return self.signed


@dataclass(eq=False)
class Part:
    id: str
    kind: str
    inside: list["Part"] = field(default_factory=list)
    name: str = ""
    question: str = "Go on?"
    bypassed: bool = False
    """It lies on a branch that no run takes."""

    def walk(self, path="", times=1):
        """Each part inside, with its path and how often a run comes to it."""
        for part in self.inside:
            count = 0 if part.bypassed else times * (ITEMS if self.kind == "map" else 1)
            yield part, path + (part.name or part.id), count
            yield from part.walk(f"{path}{part.name or part.id}/", count)


class Case:
    def __init__(self, seed):
        self.rng, self.ids = random.Random(seed), itertools.count()
        self.old = Part("root", "own", self._line(0, 3))
        self.new = copy.deepcopy(self.old)
        self.rulings, self.removed, self.swapped, self.edits = {}, {}, set(), []
        self.state, self.converts = Old, self.rng.random() < 0.85
        edits = [self.rename, self.insert, self.insert, self.remove, self.wrap, self.inline]
        edits += [self.inline, self.rename_field, self.reword]
        chosen = [self.swap] if self.rng.random() < 0.1 else self.rng.sample(edits, 3)
        for edit in sorted(chosen, key=lambda edit: edit == self.remove):
            edit()
            self.edits.append(edit.__name__)
        self.ran = []

    def _part(self, kind, inside=()):
        return Part(f"{kind}{next(self.ids)}", kind, list(inside))

    def _line(self, depth, least=1):
        return [self._draw(depth) for _ in range(least + self.rng.randint(0, 1))]

    def _draw(self, depth):
        kind = self.rng.choice([*LEAVES, *((*SUBGRAPHS, "map", "parallel") if depth < 2 else ())])
        if kind == "parallel":
            return self._part(kind, [self._draw(2), self._draw(depth + 1)])
        return self._part(kind, () if kind in LEAVES else self._with_detour(self._line(depth + 1)))

    def _with_detour(self, parts):
        if self.rng.random() < 0.3:
            parts.insert(self.rng.randrange(len(parts)), detour := self._part("node"))
            detour.bypassed = True
        return parts

    def _blocks(self, *, lines=True):
        blocks = [self.new, *(part for part, _, _ in self.new.walk() if part.inside)]
        return [block for block in blocks if not lines or block.kind != "parallel"]

    def rename(self):
        for part, _, _ in self.new.walk():
            part.name = f"{part.id}_renamed" if self.rng.random() < 0.4 else part.name

    def insert(self):
        block, part = self.rng.choice(self._blocks(lines=False)), self._draw(2)
        block.inside.insert(self.rng.randint(0, len(block.inside)), part)
        self.rulings[part.id] = self.rng.choice(["catch_up", "catch_up", "catch_up", "skip", None])

    def remove(self):
        block, old = self.rng.choice(self._blocks()), {p.id for p, _, _ in self.old.walk()}
        leaves = [part for part in block.inside if part.id in old and not part.inside]
        if leaves and len(block.inside) > 1:
            index = block.inside.index(part := self.rng.choice(leaves))
            del block.inside[index]
            later = (each.id for each in block.inside[index:] if not each.bypassed)
            if (following := next(later, None)) in old and not part.bypassed:
                self.removed[part.id] = following

    def wrap(self):
        block = self.rng.choice(self._blocks())
        start = self.rng.randrange(len(block.inside))
        span = slice(start, start + self.rng.randint(1, 2))
        block.inside[span] = [self._part(self.rng.choice(SUBGRAPHS), block.inside[span])]

    def inline(self):
        found = [(b, p) for b in self._blocks() for p in b.inside if p.kind in SUBGRAPHS]
        if found:
            block, part = self.rng.choice(found)
            index = block.inside.index(part)
            block.inside[index : index + 1] = part.inside

    def swap(self):
        parts = self.rng.choice([b for b in self._blocks() if len(b.inside) > 1]).inside
        index = self.rng.randrange(len(parts) - 1)
        parts[index], parts[index + 1] = parts[index + 1], parts[index]
        self.swapped = {p.id for p, _, _ in Part("", "own", parts[index : index + 2]).walk()}

    def rename_field(self):
        self.state = Renamed

    def reword(self):
        for part, _, _ in self.new.walk():
            part.question = "Are you sure?"

    def first(self):
        return self._graph(self.old, 1, Old)

    def second(self):
        was, now = ({p.id: path for p, path, _ in tree.walk()} for tree in (self.old, self.new))
        nodes = {path: now[id] for id, path in was.items() if now.get(id, path) != path}
        nodes |= {was[id]: now[to] for id, to in self.removed.items()}
        if nodes and self.rng.random() < 0.2:
            del nodes[self.rng.choice(sorted(nodes))]
        ruled = {
            ruling: [now[id] for id, given in self.rulings.items() if given == ruling]
            for ruling in ("catch_up", "skip")
        }
        return self._graph(self.new, 2, self.state, nodes=nodes, **ruled)

    def _graph(self, block, version, state, **declared):
        graph = Strategy(block.id, state, version=version)
        sources = [START]
        for part in block.inside:
            name = self._add(graph, part, version, state)
            for source in sources[:1] if part.bypassed else sources:
                graph.edge(source, name, when=(lambda _: False) if part.bypassed else None)
            sources = [*sources, name] if part.bypassed else [name]
        for source in sources:
            graph.edge(source, END)
        if version == 2:
            migration = graph.migration(from_version=1, **declared)
            if self.converts and block.kind != "shared":
                [new] = state.model_fields
                migration(lambda old, inner: {new: old["trail"] + (inner or {}).get("trail", [])})
        return graph

    def _add(self, graph, part, version, state):
        def sign(state):
            state.trail.append(part.id)
            self.ran.append(part.id)

        def gather(state, results):
            for result in results if isinstance(results, list) else [results]:
                state.trail.extend(result.trail)

        name = part.name or part.id
        body = self._graph(part, version, state) if part.kind in (*SUBGRAPHS, "map") else None
        match part.kind:
            case "node" | "effect":
                getattr(graph, part.kind)(name=name)(sign)
            case "approval":
                graph.approval(name, question=part.question)
            case "shared":
                graph.subgraph(name, body)
            case "own":
                graph.subgraph(name, body, input=lambda _: state(), output=gather)
            case "map":
                items = [state() for _ in range(ITEMS)]
                graph.map(name, body, over=lambda _: items, into=gather, concurrency=1)
            case "parallel":
                graph.parallel(name, *(self._add(graph, p, version, state) for p in part.inside))
        return name
