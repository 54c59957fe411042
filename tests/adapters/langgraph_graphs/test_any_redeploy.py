"""Whatever a deploy does to a graph's shape, a run that goes on repeats and loses no node."""

import random
import re
from collections import Counter
from copy import deepcopy
from dataclasses import dataclass, field

import pytest
from langgraph.graph import END, START, StateGraph
from langgraph.types import interrupt

from perdure.adapters import from_langgraph
from perdure.testing import Harness
from tests.adapters.langgraph_graphs.support import Log
from tests.adapters.langgraph_graphs.test_catch_ups import answer


@dataclass
class Shape:
    """Every edge leads forward in `names`, which begins with START."""

    names: list[str]
    edges: set[tuple[str, str]] = field(default_factory=set)
    joined: set[str] = field(default_factory=set)
    """These wait for all that leads to them."""
    deferred: set[str] = field(default_factory=set)
    routers: set[str] = field(default_factory=set)
    untaken: set[tuple[str, str]] = field(default_factory=set)
    """The edges that their routers do not take."""
    head: str | None = None
    """The last node, if it is the head of a loop of one lap. It takes the edges of START,
    and then leads to "out"."""

    @classmethod
    def drawn(cls, draw):
        shape = cls([START, *(f"n{i}" for i in range(draw.randint(3, 6)))])
        for index, name in enumerate(shape.names[1:], 1):
            sources = draw.sample(shape.names[:index], min(index, draw.choice([1, 1, 2])))
            shape.edges |= {(source, name) for source in sources}
            if kind := draw.choice([None, None, None, "joined", "deferred"]):
                getattr(shape, kind).add(name)
        shape.routers = {name for name in shape.names[1:] if draw.random() < 0.25}
        routes = (edge for edge in sorted(shape.edges) if edge[0] in shape.routers)
        shape.untaken = {edge for edge in routes if draw.random() < 0.4}
        shape.head = shape.names[-1] if draw.random() < 0.5 else None
        return shape

    def edited(self, draw):
        shape = deepcopy(self)
        for number in range(draw.randint(1, 3)):
            kind = draw.choice(["insert", "insert", "branch", "gate", "defer", "join", "edge"])
            source, target = draw.choice(sorted(shape.edges))
            if kind in ("branch", "edge"):
                source = draw.choice(shape.names[: shape.names.index(target)])
            if kind in ("defer", "join"):
                (shape.deferred if kind == "defer" else shape.joined).symmetric_difference_update(
                    {target}
                )
            elif kind == "edge":
                shape.edges.add((source, target))
            else:
                shape.names.insert(shape.names.index(target), new := f"new{number}")
                sources = shape.sources(target) if kind == "gate" else [source]
                shape.edges -= {(each, target) for each in sources if kind != "branch"}
                shape.edges |= {*((each, new) for each in sources), (new, target)}
                shape.untaken |= {
                    (each, new) for each in sources if (each, target) in shape.untaken
                }
                shape.deferred |= {new} if kind == "gate" and draw.random() < 0.5 else set()
        return shape

    def sources(self, name):
        return sorted(source for source, target in self.edges if target == name)

    def strategy(self, version, ran, asking):
        def node(name):
            def run(state):
                if name in asking:
                    interrupt(name)
                ran[name] += 1
                return {"log": [name]}

            return run

        builder, routed = StateGraph(Log), {name: [] for name in self.routers}
        for name in self.names[1:]:
            builder.add_node(name, node(name), defer=name in self.deferred)
        if self.head:
            routed.pop(self.head, None)
            lap = sorted(name for source, name in self.edges if source == START)
            builder.add_node("out", node("out")).add_edge(START, self.head).add_conditional_edges(
                self.head, lambda state: lap if len(state["log"]) == 1 else "out", [*lap, "out"]
            )
        for name in self.names[1:]:
            sources = [each for each in self.sources(name) if each != START or not self.head]
            if name in self.joined and len(sources) > 1 and START not in sources:
                builder.add_edge(sources, name)
                continue
            for source in sources:
                routed[source].append(name) if source in routed else builder.add_edge(source, name)
        for source, targets in routed.items():
            taken = [name for name in targets if (source, name) not in self.untaken]
            builder.add_conditional_edges(source, lambda _, to=taken: to or END, [*targets, END])
        effects = {name: {"asks_first": True} for name in builder.nodes}
        return from_langgraph("drawn", builder.compile(), version=version, effects=effects)


async def undisturbed(shape):
    async with Harness() as harness:
        await (await harness.start(shape.strategy(1, ran := Counter(), ()), {})).result()
    return ran


async def ruled_on(harness, build, ruling):
    """The new version, with each node under `ruling` that `check` asks for, and those nodes."""
    listed = []
    while True:
        (strategy := build()).migration(from_version=1, **{ruling: listed})
        [checked] = (await harness.check(strategy)).runs
        if not (missed := re.search(r"'(\w+)' now comes before", checked.reason or "")):
            return strategy, checked.verdict, listed
        listed = [*listed, missed[1]]


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 400))]
)
async def test_it_runs_no_node_more_often_than_either_version_would_and_loses_none(seed):
    draw, ran = random.Random(seed), Counter()
    old = Shape.drawn(draw)
    new, by_old = old.edited(draw), await undisturbed(old)
    asking, ruling = draw.sample(sorted(by_old), 1), draw.choice(["catch_up", "skip"])
    async with Harness() as harness:
        run = await harness.start(old.strategy(1, ran, asking), {})
        assert (await run.wait()).status == "waiting"
        before = ran.copy()
        strategy, verdict, listed = await ruled_on(
            harness, lambda: new.strategy(2, ran, asking), ruling
        )
        harness.deploy(strategy)
        status = await answer(run)
    by_new = await undisturbed(new)
    if verdict == "blocked":
        assert (status.status, ran) == ("blocked", before)
    else:
        assert ran <= by_old | by_new
    # A passed router does not choose again.
    if status.status == "completed" and not (new.routers or new.head):
        assert by_new.keys() <= {*ran, *(listed if ruling == "skip" else ())}
