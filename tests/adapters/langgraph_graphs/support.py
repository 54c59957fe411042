"""Small ways to build a graph, and to run it both natively and through the adapter."""

import operator
from itertools import pairwise
from typing import Annotated, TypedDict

from langgraph.graph import END, START, StateGraph

from perdure.adapters import from_langgraph
from perdure.testing import Harness


class Log(TypedDict, total=False):
    log: Annotated[list, operator.add]
    amount: int
    ok: bool


def logs(name):
    return lambda state: {"log": [name]}


def graph_of(nodes, *paths, state=Log, **options):
    """A node that is not in `nodes` logs its name. Each path is a chain, such as "START a b"."""
    builder, ends = StateGraph(state), {"START": START, "END": END}
    named = [name for path in paths for part in path.split() for name in part.split("+")]
    for name in dict.fromkeys([*nodes, *named]):
        if name not in ends:
            builder.add_node(name, nodes.get(name) or logs(name), **options.get(name, {}))
    for source, target in (pair for path in paths for pair in pairwise(path.split())):
        sources = source.split("+") if "+" in source else ends.get(source, source)
        builder.add_edge(sources, ends.get(target, target))
    return builder


async def adapted_result(graph, input, **options):
    async with Harness() as harness:
        run = await harness.start(from_langgraph("graph", graph, **options), input)
        return dict(await run.result())


async def same_result(graph, input, **options):
    result = await adapted_result(graph, input, **options)
    assert result == await graph.ainvoke(input)
    return result


async def blocked(run):
    status = await run.wait()
    assert status.status == "blocked", status
    return status.reason


async def asked(run):
    """The value that each open request shows, by its node."""
    status = await run.wait()
    assert status.status == "waiting", status.reason
    return {each.node: each.shown.get("value", each.shown) for each in status.approvals}
