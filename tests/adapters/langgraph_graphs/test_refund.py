"""One unchanged graph: natively, through the adapter, under crashes, and under a real SIGKILL."""

import asyncio
import threading
from decimal import Decimal

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from perdure import Worker
from perdure.adapters import from_langgraph
from perdure.testing import crash_everywhere
from tests.adapters.langgraph_graphs import refunds
from tests.adapters.langgraph_graphs.support import asked, graph_of
from tests.support.waiting import eventually

INPUT = {"skus": ["hat", "scarf"]}
APP = """
import os
from perdure.adapters import from_langgraph
from tests.adapters.langgraph_graphs.refunds import graph
from tests.support import bank

def look_up(state):
    return bank.calls("refund") and {"receipt": "receipt"}

refund = from_langgraph(os.environ["STRATEGY"], graph, effects={"pay": {"reconcile": look_up}})
"""


def natively(answer):
    graph, thread = refunds.builder.compile(InMemorySaver()), {"configurable": {"thread_id": "1"}}
    graph.invoke(INPUT, thread)
    return graph.invoke(Command(resume=answer), thread)


@pytest.mark.parametrize("answer", ["yes", "no"])
async def test_it_gives_what_it_gives_natively(harness, bank, answer):
    run = await harness.start(from_langgraph("refund", refunds.graph, effects=["pay"]), INPUT)
    assert await asked(run) == {"review": {"question": "Refund this?", "total": "4.0"}}
    assert (await run.status()).approvals[0].question == "Refund this?"
    await run.approve(answer=answer)
    result = await run.result()
    assert len(bank.done()) == (answer == "yes")
    assert dict(result) == natively(answer)
    assert result.total == result["total"] == Decimal(4)


async def test_no_crash_changes_the_result_or_pays_twice(bank):
    async def scenario(harness):
        before = len(bank.done())

        def look_up(state):
            return len(bank.done()) > before and {"receipt": "receipt"}

        effects = {"pay": {"reconcile": look_up}}
        run = await harness.start(from_langgraph("refund", refunds.graph, effects=effects), INPUT)
        await run.wait()
        await run.approve(answer="yes")
        return dict(await run.result()), len(bank.done()) - before

    drill = await crash_everywhere(scenario)
    assert drill.outcome == (natively("yes"), 1)
    assert not drill.in_doubt
    assert {"crash after pay", "crash after price[1]", "crash before letter/draft"} < {
        *drill.passed
    }


async def test_a_worker_killed_just_after_it_paid_pays_once(project, client, bank):
    project.write("app.py", APP)
    worker = await project.worker("app.py")
    run = await client.start(project.name, INPUT)
    await asked(run)
    bank.hold("refund")
    assert (await project.perdure("approve", run.id, "--answer", '"yes"')).code == 0
    await eventually(lambda: bank.done("refund"))
    worker.kill()
    bank.release("refund")
    _, result = await asyncio.gather(project.worker("app.py"), run.result())
    assert [call["total"] for call in bank.calls("refund")] == ["4.0"]
    assert result["notes"] == ["archived", "wrote about the receipt"]
    assert [effect.status for effect in await run.effects()] == ["done"]


async def test_the_nodes_of_a_superstep_run_at_the_same_time(client, name):
    met = threading.Barrier(3, timeout=60)
    nodes = dict.fromkeys("abc", lambda state: {"log": [met.wait()]})
    strategy = from_langgraph(name, graph_of(nodes, "START a", "START b", "START c").compile())
    async with Worker(client, [strategy]):
        assert sorted((await (await client.start(strategy, {})).result()).log) == [0, 1, 2]
