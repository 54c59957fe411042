"""Graphs that are drawn at random give the same state natively and through the adapter."""

import operator
import random
from typing import Annotated, TypedDict

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_config
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Send, interrupt

from perdure import current
from perdure.adapters import from_langgraph
from perdure.testing import Harness, crash_everywhere

LOOPS_UNTIL_STEP = 5


def merged(left, right):
    return {**left, **right}


class State(TypedDict, total=False):
    log: Annotated[list, operator.add]
    total: Annotated[int, operator.add]
    seen: Annotated[dict, merged]


class Back(TypedDict, total=False):
    seen: Annotated[dict, merged]


class Drawn:
    """What a node writes depends on all that it sees, so any difference in order shows."""

    def __init__(self, seed):
        self.random, self.effects, self.paid = random.Random(seed), {}, {}
        self.adapted = False
        self.graph = self.draw("n", nested=False)

    def draw(self, prefix, *, nested):
        names = [f"{prefix}{i}" for i in range(self.random.randint(2, 3 if nested else 6))]
        builder = StateGraph(State, output_schema=Back) if nested else StateGraph(State)
        for index, name in enumerate(names):
            later, kind = names[index + 1 :], self.random.random()
            defer = self.random.random() < 0.15
            if kind < 0.12 and not nested:
                builder.add_node(name, self.draw(f"{name}s", nested=True).compile(), defer=defer)
            else:
                goto = self.router(later, names[:index]) if kind < 0.3 else None
                builder.add_node(name, self.node(name, goto, nested), defer=defer)
        for index, name in enumerate([START, *names]):
            later, kind = names[index:], self.random.random()
            if later and (kind < 0.7 or name == START):
                for target in self.some(later):
                    builder.add_edge(name, target)
            if kind > 0.5:
                ends = [*names, END] if self.random.random() < 0.5 else None
                builder.add_conditional_edges(name, self.router(later, names[:index]), ends)
            if index > 2 and self.random.random() < 0.3:
                builder.add_edge(self.random.sample(names[: index - 1], 2), name)
        return builder

    def some(self, names):
        return self.random.sample(names, min(len(names), self.random.choice([1, 1, 2])))

    def router(self, later, earlier):
        ways = [self.some(later), self.some(later), []]
        back, sends = self.some(earlier)[:1], self.random.random() < 0.4

        def route(state):
            log, step = state["log"], get_config()["metadata"]["langgraph_step"]
            if back and len(log) % 3 == 1 and step < LOOPS_UNTIL_STEP:
                return back
            way = ways[(len(log) + state.get("total", 0)) % 3]
            if sends and way:
                return [Send(way[0], {"log": log, "total": i, "seen": {"sent": i}}) for i in (1, 2)]
            return way or END

        return route

    def node(self, name, goto, nested):
        asks, acts = self.random.random() < 0.12, self.random.random() < 0.3
        if acts:
            self.effects[name] = {"idempotent": True, "asks_first": True}

        def node(state):
            mark = f"{name}:{len(state['log'])}:{state['total']}:{sorted(state['seen'].items())}"
            answer = interrupt(mark) if asks else None
            if acts:
                self.paid[current().key if self.adapted else len(self.paid)] = mark
            seen = {name: [len(mark), answer]}
            update = {"log": [f"{name}:{len(mark)}"], "total": len(mark) % 7, "seen": seen}
            return update if goto is None else Command(update=update, goto=goto(state))

        return node


INPUT = {"log": ["input"], "total": 1}


def natively(seed):
    drawn, config = Drawn(seed), {"configurable": {"thread_id": "t"}}
    graph = drawn.graph.compile(InMemorySaver())
    state = graph.invoke(INPUT, config)
    while asked := state.pop("__interrupt__", None):
        state = graph.invoke(Command(resume={each.id: len(each.value) for each in asked}), config)
    return state, sorted(drawn.paid.values())


def scenario_of(seed):
    async def scenario(harness):
        drawn = Drawn(seed)
        drawn.adapted = True
        strategy = from_langgraph("drawn", drawn.graph.compile(), effects=drawn.effects)
        run = await harness.start(strategy, INPUT)
        while (status := await run.wait()).approvals:
            request = status.approvals[0]
            await run.approve(request=request.id, answer=len(request.shown["value"]))
        return dict(await run.result()), sorted(drawn.paid.values())

    return scenario


def seeds(quick, all):
    slow = (pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, all))
    return pytest.mark.parametrize("seed", [*range(quick), *slow])


@seeds(16, 400)
async def test_a_drawn_graph_ends_as_it_does_natively_and_pays_the_same(seed):
    async with Harness() as harness:
        if seed % 2:  # It continues as new at almost every job.
            harness._services.segment_events = 5
        assert await scenario_of(seed)(harness) == natively(seed)


@seeds(1, 40)
async def test_and_so_it_does_with_a_crash_at_any_job(seed):
    drill = await crash_everywhere(scenario_of(seed))
    assert drill.outcome == natively(seed)
    assert not drill.in_doubt
