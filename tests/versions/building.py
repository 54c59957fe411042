"""Small graphs for tests in this process, written as a line of names."""

from pydantic import BaseModel

from perdure import END, START, Strategy


class Order(BaseModel):
    amount: int = 5
    big: bool = False
    trail: list[str] = []


class World:
    """Builds graphs whose nodes sign the state, and remembers what they did."""

    def __init__(self):
        self.did, self.keys, self.undone, self.failing = [], [], [], set()

    def graph(self, version, *steps, state=Order, name="order", **asking):
        """A chain. `ask?` is an approval, `pay!` an effect, `pay!!` one with an undo, and a
        function adds a node of its own."""
        graph = Strategy(name, state, version=version)
        graph.chain(START, *(self.add(graph, step, **asking) for step in steps), END)
        return graph

    def add(self, graph, step, question="Go on?", show=("amount",), **asking):
        if callable(step):
            return step(graph)
        name = step.rstrip("?!")

        def work(state, ctx):
            self.did.append(name)
            self.keys.append(ctx.key)
            if name in self.failing:
                raise ConnectionError("down")
            state.trail.append(name)

        def undo(state):
            self.undone.append((name, state.model_dump(exclude={"trail", "big"})))

        if step.endswith("?"):
            shown = [field for field in show if field in graph.state.model_fields]
            graph.approval(name, question=question, show=shown, **asking)
        elif step.endswith("!"):
            graph.effect(name=name, idempotent=True, undo=undo if "!!" in step else None)(work)
        else:
            graph.node(name=name, backoff=60)(work)
        return name


def built(world, version, *paths, since=1, **migration):
    """A path is names, as `World` reads them. Its first edge may have options."""
    graph, names = Strategy("order", Order, version=version), {"START": START, "END": END}
    for path in paths:
        steps, options = (path, {}) if isinstance(path, str) else path
        for step in (step for step in steps.split() if step.rstrip("?!") not in names):
            names[step.rstrip("?!")] = world.add(graph, step)
        first, second, *rest = (names[step.rstrip("?!")] for step in steps.split())
        graph.edge(first, second, **options)
        graph.chain(second, *rest) if rest else None
    graph.migration(from_version=since, **migration) if migration else None
    return graph


BIG, REJECTED = {"when": lambda state: state.big}, {"on": "rejected"}


def shared(name, body):
    return lambda graph: graph.subgraph(name, body)


def own(name, body):
    return lambda graph: graph.subgraph(
        name,
        body,
        input=lambda state: body.state(),
        output=lambda state, inner: state.trail.extend(inner.trail),
    )


def each(name, body, amounts=(1, 2, 3)):
    return lambda graph: graph.map(
        name,
        body,
        over=lambda state: [body.state.model_validate({"amount": n}) for n in amounts],
        into=lambda state, items: state.trail.extend(" ".join(item.trail) for item in items),
        concurrency=1,
    )


class Cents(BaseModel):
    cents: int
    big: bool = False
    trail: list[str] = []


def to_cents(old):
    old["cents"] = old.pop("amount") * 100
    return old
