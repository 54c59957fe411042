"""Builds the versions of a small refund graph."""

import operator
from typing import Annotated, TypedDict

from langgraph.types import interrupt

from perdure.adapters import from_langgraph
from tests.adapters.langgraph_graphs.support import Log, graph_of


class InText(TypedDict, total=False):
    log: Annotated[list, operator.add]
    amount: str
    ok: bool


def review(state):
    return {"ok": interrupt({"amount": state["amount"]}), "log": ["review"]}


def version(number, *paths, state=Log, paid=None, route=None, options={}, **nodes):  # noqa: B006
    def pay(state):
        paid.append(state["amount"])
        return {"log": ["pay"]}

    names = {name for path in paths for name in path.replace("+", " ").split()}
    known = {"review": review, "sign": review, "pay": pay}
    nodes = {name: known[name] for name in known if name in names} | nodes
    builder = graph_of(nodes, *paths, state=state, **options)
    for source, arguments in (route or {}).items():
        builder.add_conditional_edges(source, *arguments)
    effects = ["pay"] if "pay" in nodes else []
    return from_langgraph("refund", builder.compile(), version=number, effects=effects)


async def finish(run):
    while (status := await run.wait()).approvals and status.status == "waiting":
        await run.approve(request=status.approvals[0].id, answer=True)
    return (await run.result()).log


LINE = "START load review pay END"


FAN = ("START load review", "load audit", "review+audit pay END")
