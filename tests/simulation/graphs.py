"""Random strategies. A shape is drawn from a seed, and built as version 1 and as version 2.

Version 2 renames a field of every state and some of the nodes, and may put a new node in the way.
Either version may be deployed again with a stricter rule for its approvals.
Each node signs the state's trail with the name it has in the shape, whatever it is called.
"""

import random
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, reduce
from itertools import count
from operator import or_

from pydantic import BaseModel

from perdure import END, START, Strategy
from perdure_protocol.manifest import leaf
from perdure_strategies.graph.compiler import compile_strategy
from tests.simulation.children import Chore, chore
from tests.simulation.world import WORLD

APPLICATION = 100_000
"""Shapes from this seed on also have keys, children, queues and others' activities."""
EFFECTS = ("idempotent", "reconciled", "bare")
GRAPHS = ("root", "shared", "subgraph", "map")
SETTLE_SECONDS = 30
NEWCOMER = "newcomer"
ROW = "row"
STRICT = {"approvers": ["a", "b"], "quorum": 2}


class Base(BaseModel):
    where: str = ""
    lap: int = 0
    amount: int = 1
    ballast: str = ""


class Old(Base):
    trail: list[str] = []


class New(Base):
    signed: list[str] = []

    @property
    def trail(self):
        return self.signed


class Note(BaseModel):
    text: str


class Alert(BaseModel):
    code: str


class Yes(BaseModel):
    word: str


class No(BaseModel):
    """Only its name tells it from a `Yes`."""

    word: str


MESSAGES = {cls.__name__: cls for cls in (Note, Alert, Yes, No)}


@dataclass
class Part:
    kind: str
    name: str
    inside: list["Part"] = field(default_factory=list)
    renamed: bool = False
    handled: bool = False
    """Its failure, rejection or expiry has an edge, to a node that signs `name!`."""
    undo: bool = False
    local: bool = False
    timed: bool = False
    """A wait that expires, or a map that skips the items that fail."""
    quorum: int = 1
    gate: str | None = None
    """The approval that guards this effect."""
    named: bool = False
    """An approval that names the effect it guards."""
    editable: bool = False
    looped: bool = False
    items: int = 0
    takes: tuple[str, ...] = ()
    """The classes of message that a receive node takes."""
    checkpoint_every: int = 1
    """Of the graph that it is, or else of the one that it is in."""
    keyed: bool = False
    queued: bool = False
    foreign: bool = False
    """Someone else's activity does its work."""
    awaited: bool = True
    """Of a child. It sleeps if it is `timed`, and has a child of its own if it is `local`."""

    def key(self, where, version):
        """Few keys, so that nodes and items compete. A renamed node changes its key."""
        return f"{'new' if self.renamed and version == 2 else 'key'}{len(where) % 2}"

    def walk(self):
        yield self
        for part in self.inside:
            yield from part.walk()


@dataclass
class Shape:
    root: Part
    newcomer: Part
    place: int
    ruling: str | None
    diverts: bool
    """The newcomer's edge leads to END."""
    options: dict

    def __post_init__(self):
        self.parts = {part.name: part for part in (*self.root.walk(), self.newcomer)}
        self.programs = [compile_strategy(_Builder(self, v).root()) for v in (1, 2)]

    def takes(self, node):
        """The classes of message that a node takes, by its name in either version."""
        return part.takes if (part := self.part(node)) else ()

    def part(self, node):
        return self.parts.get(leaf(node).removesuffix("_v2"))

    @cached_property
    def strict_programs(self):
        return [compile_strategy(_Builder(self, v, STRICT).root()) for v in (1, 2)]


@lru_cache(maxsize=4)
def shape(seed):
    rng, numbers = random.Random(f"shape {seed}"), count()

    def draw(kinds, depth, *, merged, looped):
        """With `merged`, it works on a parallel branch's copy, where only appending is safe."""
        kind = rng.choice(kinds)
        part = Part(kind, f"{kind}{next(numbers)}", looped=looped)
        part.renamed, part.handled, part.local, part.timed, part.named = (
            rng.random() < chance for chance in (0.25, 0.4, 0.4, 0.5, 0.5)
        )
        part.undo, part.items = rng.random() < 0.65, rng.choice((0, 2, 2, 3))
        if kind == "approval":
            part.editable, part.quorum = not merged, rng.choice((1, 1, 2))
            effect = draw(EFFECTS, depth, merged=merged, looped=looped)
            effect.gate = part.name
            bumps = [] if merged or rng.random() < 0.7 else [Part("bump", f"bump{next(numbers)}")]
            part.inside = [*bumps, effect]
        elif kind == "parallel":
            kinds = ("node", *EFFECTS, "shared")
            part.inside = [draw(kinds, depth + 1, merged=True, looped=looped) for _ in range(2)]
            for branch in part.inside:
                branch.handled = False
        elif kind in ("loop", "shared", "subgraph", "map"):
            merged &= kind == "shared"
            part.inside = line(kind, depth + 1, merged=merged, looped=looped or kind == "loop")
        return part

    def line(kind, depth, **where):
        kinds = ["node", "node", *EFFECTS, "approval", "approval", "receive", "sleep"]
        kinds += ["shared", "subgraph", "map", "map", "parallel"] if depth < 2 else []
        kinds += ["loop"] if kind == "root" else []
        return [draw(kinds, depth, **where) for _ in range(rng.randint(1, 2) + (kind == "root"))]

    root = Part("root", "simulated", line("root", 0, merged=False, looped=False))
    if seed % 2 and seed < APPLICATION:
        _add_rows(random.Random(f"rows {seed}"), root, numbers)
    if seed % 5 == 4:  # Where a reconcile's `Fail` meets a map that skips failed items.
        effect = Part("reconciled", f"reconciled{next(numbers)}", undo=True)
        root.inside.insert(0, Part("map", f"map{next(numbers)}", [effect], timed=True, items=2))
    _add_receives(random.Random(f"messages {seed}"), root, numbers, more=seed % 3 == 0)
    ruling = rng.choice((None, "catch_up", "catch_up", "skip"))
    newcomer = Part(rng.choice(("node", *EFFECTS)), NEWCOMER, undo=rng.random() < 0.5)
    options = {"undo_on_failure": rng.random() < 0.3, "max_steps": rng.choice((3, 100, 100))}
    place, diverts = rng.randrange(len(root.inside)), rng.random() < 0.25
    if seed >= APPLICATION:
        _add_peers(random.Random(f"peers {seed}"), root, newcomer, numbers, options)
    return Shape(root, newcomer, place, ruling, diverts, options)


def _add_rows(rng, part, numbers):
    """Puts a row of local nodes in the root, and in some of the lines inside it."""
    if part.kind in GRAPHS:
        part.checkpoint_every = rng.choice((1, 2, 2, 3, 4))
    if part.kind == "root" or (part.kind in (*GRAPHS, "loop") and rng.random() < 0.5):
        row = [Part("node", f"{ROW}{next(numbers)}", local=True) for _ in range(rng.randint(4, 9))]
        for node in row:
            node.renamed, node.handled = rng.random() < 0.25, rng.random() < 0.25
        place = rng.choice((0, rng.randint(0, len(part.inside))))  # A storm may not get far.
        part.inside[place:place] = row
    for inner in part.inside:
        inner.checkpoint_every = part.checkpoint_every
        _add_rows(rng, inner, numbers)


def _add_receives(rng, root, numbers, *, more):
    """Gives each receive node its classes. With `more`, it first adds some, in rows and abreast."""

    def receive():
        return Part("receive", f"receive{next(numbers)}", renamed=rng.random() < 0.25)

    lines = [part for part in root.walk() if part.kind in ("root", "map")]
    for line in lines if more else ():
        added = [receive(), receive()]
        if rng.random() < 0.4:
            added = [Part("parallel", f"parallel{next(numbers)}", added)]
        else:
            added[0].timed = added[0].handled = rng.random() < 0.5
        place = rng.choice((0, len(line.inside)))
        line.inside[place:place] = added
    for part in root.walk():
        if part.kind == "receive":
            part.takes = tuple(rng.sample(list(MESSAGES), rng.choice((1, 1, 2))))


def _add_peers(rng, root, newcomer, numbers, options):
    """Turns some effects into children, gives receive nodes keys, and sends work elsewhere."""
    for kind in rng.sample(("idempotent", "receive"), rng.choice((1, 2))):
        added = Part(kind, f"{kind}{next(numbers)}", takes=("Note",) * (kind == "receive"))
        added.undo, added.timed, added.handled = (rng.random() < p for p in (0.8, 0.5, 0.4))
        root.inside.insert(rng.choice((0, 1)), added)
    for part in (*root.walk(), newcomer):
        if part.kind in EFFECTS and rng.random() < (0.8 if part.kind == "idempotent" else 0.25):
            part.kind, part.awaited = "child", part is newcomer or rng.random() < 0.7
            part.name = part.name if part is newcomer else f"child{next(numbers)}"
        elif part.kind == "receive":
            part.keyed = rng.random() < 0.8
        elif part.kind in EFFECTS or (part.kind == "node" and not part.local):
            where = rng.choice(("here", "queue", "activity"))
            part.queued, part.foreign = where == "queue", where == "activity"
    if rng.random() < 0.3:
        options["exclusive"] = lambda state: "key"


class _Builder:
    def __init__(self, shape, version, rule=None):
        self.shape, self.version, self.rule = shape, version, rule
        self.state = Old if version == 1 else New

    def root(self):
        shape, parts = self.shape, list(self.shape.root.inside)
        if self.version == 2 and shape.ruling:
            parts.insert(shape.place, shape.newcomer)
        ruling = {shape.ruling: [NEWCOMER]} if shape.ruling else {}
        graph = self.graph(shape.root, parts, ruling, labels=_labels, **shape.options)
        if shape.newcomer in parts and shape.diverts:
            graph.edge(NEWCOMER, END, when=lambda state: True)
        return graph

    def graph(self, block, parts, ruling=None, **options):
        options["checkpoint_every"] = block.checkpoint_every
        graph = Strategy(block.name, self.state, version=self.version, **options)
        graph.edge(START, self.line(graph, parts, END))
        if self.version == 2:
            again = [
                self.name(part) for part in parts if part.kind == "approval" and not part.items
            ]
            migration = graph.migration(
                from_version=1, nodes=_renames(parts), ask_again=again, **ruling or {}
            )
            if block.kind != "shared":
                migration(_convert)
        return graph

    def line(self, graph, parts, following):
        """Adds parts in a row, last first, and returns the node that leads into them."""
        for part in reversed(parts):
            if part.kind == "loop":
                lap = graph.node(name=part.name, local=part.local)(_body(part))
                first = self.line(graph, part.inside, lap)
                graph.edge(lap, first, when=lambda state: state.lap % 2)
                graph.edge(lap, following)
                following = first
                continue
            node = self.node(graph, part)
            approval = part.kind == "approval"
            graph.edge(node, self.line(graph, part.inside, following) if approval else following)
            if part.handled:
                handler = graph.node(name=f"{part.name}_else")(_body(Part("node", f"{part.name}!")))
                graph.edge(handler, following)
                outcomes = {"approval": ("rejected", "expired"), "receive": ("expired",)}
                for outcome in outcomes.get(part.kind, ("error",)):
                    graph.edge(node, handler, on=outcome)
            following = node
        return following

    def name(self, part):
        return f"{part.name}_v2" if part.renamed and self.version == 2 else part.name

    def node(self, graph, part):
        name, model = self.name(part), self.state

        def child(state, index=0):
            where = f"{state.where}{part.name}@{state.lap}[{index}]/"
            return model(where=where, ballast=state.ballast[:2500])

        def take(state, results):
            for result in results:
                state.trail.extend(["(", *result.trail, ")"])

        def key(state):
            return part.key(state.where, self.version)

        queue = {"queue": "elsewhere"} if part.queued else {}
        match part.kind:
            case _ if part.foreign:
                graph.activity(name, part.name, task_queue="theirs", **_call_options(part))
            case "node" | "bump":
                graph.node(name=name, retries=1, local=part.local, **queue)(_body(part))
            case "idempotent" | "reconciled" | "bare":
                graph.effect(name=name, retries=1, **_effect_options(part), **queue)(_effect(part))
            case "child":
                graph.child(name, chore(), **_child_options(part))
            case "approval":
                graph.approval(
                    name,
                    question=part.name,
                    show=["where", "amount"],
                    editable=["amount"] if part.editable else [],
                    guards=[self.name(part.inside[-1])] if part.named else None,
                    expires=600 if part.timed else None,
                    escalate_after=100 if part.undo else None,
                    notify=_notify if part.local else None,
                    retries=1,
                    **self.rule or {"quorum": part.quorum},
                )
            case "receive":
                wait = 300 if part.timed else None
                taken = reduce(or_, (MESSAGES[each] for each in part.takes))
                options = {"timeout": wait, "key": key if part.keyed else None}
                graph.receive(taken, name=name, retries=1, **options)(_receive(part, key))
            case "sleep":
                graph.sleep(name, 45)
            case "shared":
                graph.subgraph(name, self.graph(part, part.inside))
            case "subgraph":
                body = self.graph(part, part.inside)
                graph.subgraph(name, body, input=child, output=lambda s, end: take(s, [end]))
            case "map":
                graph.map(
                    name,
                    self.graph(part, part.inside),
                    over=lambda state: [child(state, index) for index in range(part.items)],
                    into=take,
                    concurrency=2,
                    on_error="skip" if part.timed else "block",
                )
            case "parallel":
                graph.parallel(name, *(self.node(graph, branch) for branch in part.inside))
        return name


def _renames(parts, old="", new=""):
    found = {}
    for part in parts:
        name = f"{part.name}_v2" if part.renamed and part.kind != "loop" else part.name
        if name != part.name:
            found[old + part.name] = new + name
        if part.kind == "parallel":
            found |= _renames(part.inside, f"{part.name}/", f"{name}/")
        elif part.kind in ("loop", "approval"):
            found |= _renames(part.inside)
    return found


def _labels(state):
    return {"signed": len(state.trail), "amount": state.amount}


def _convert(old):
    old["signed"] = old.pop("trail")
    return old


def _body(part):
    async def body(state, ctx):
        if part.local:
            await WORLD.get().compute_locally(part, state, ctx)
        else:
            WORLD.get().compute(part, ctx)
        state.trail.append(part.name)
        if part.kind == "loop":
            state.lap += 1
        elif part.kind == "bump":
            state.amount += 1

    return body


def _receive(part, key):
    async def body(state, message, ctx):
        [token] = dict(message).values()
        WORLD.get().asked.add((token, key(state)))
        WORLD.get().hear(part, token, type(message).__name__, ctx)
        state.trail.append(f"{part.name}={token}")

    return body


def _effect(part):
    async def body(state, ctx):
        WORLD.get().act(part, state, ctx)
        state.trail.append(f"{part.name}={ctx.key}")

    return body


def _effect_options(part):
    async def undo(state, ctx):
        WORLD.get().undo(part, state.trail[-1].partition("=")[2], ctx)

    async def reconcile(state, ctx):
        if happened := WORLD.get().look_up(ctx.key):
            state.trail.append(f"{part.name}={ctx.key}")
        return happened

    return {
        "idempotent": part.kind == "idempotent",
        "undo": undo if part.undo else None,
        "reconcile": reconcile if part.kind == "reconciled" else None,
        "settle": SETTLE_SECONDS,
    }


def _child_options(part):
    def first(state):
        life = {"undoable": part.undo, "sleeps": 90 * part.timed, "nests": part.local}
        place = state.model_dump(include={"where", "lap", "amount"})
        return Chore(part=part.name, awaited=part.awaited, **life, **place)

    def sign(state, final):
        state.trail.append(f"{part.name}={final.deed}")

    return {"input": first, "output": sign if part.awaited else None, "wait": part.awaited}


def _call_options(part):
    def arguments(state, ctx):
        return state.model_dump(include={"where", "lap", "amount"}), ctx.key

    def sign(state, key):
        state.trail.append(f"{part.name}={key}" if part.kind in EFFECTS else part.name)

    effect = {"effect": True, **_effect_options(part)} if part.kind in EFFECTS else {}
    return {"input": arguments, "output": sign, "retries": 1, **effect}


async def _notify(request):
    WORLD.get().misfortune()
