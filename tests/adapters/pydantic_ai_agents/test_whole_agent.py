"""One agent that does not import Perdure: natively, under every crash, and under a real kill."""

import json
import subprocess
import sys
from decimal import Decimal

import pytest

from perdure.adapters import from_pydantic_ai
from perdure.testing import crash_everywhere
from perdure_strategies.graph.compiler import compile_strategy
from tests.adapters.pydantic_ai_agents import desk
from tests.adapters.pydantic_ai_agents.scripts import ASK, both_ways, model, start, turns
from tests.conftest import ROOT
from tests.support.waiting import eventually

FIND = ("find_order", {"order_id": "A1"})
PAY = ("refund", {"order_id": "A1", "amount": "42.50"})
RESOLVED = desk.Resolution(receipt="receipt-0", refunded=Decimal("42.50"))


def resolve(request):
    receipt = next((m["content"] for m in request.messages if m["content"] == "receipt-0"), "")
    return "final_result", {"receipt": receipt, "refunded": "42.50"}


async def test_it_sends_and_answers_what_it_does_natively_and_is_left_as_it_was(harness, standin):
    standin.script = turns(
        [("find_order", {"order_id": "B2"}), ("refund", {"amount": "all"}), ("shout", {})],
        FIND,
        PAY,
        ("final_result", {"receipt": "", "refunded": "42.50"}),
        resolve,
    )
    shop, before = desk.Shop("Acme", lambda **_: "receipt-0"), dict(vars(desk.agent))
    run, state = await both_ways(harness, standin, desk.agent, deps=shop, read_only=["find_order"])
    assert state.output == RESOLVED and vars(desk.agent) == before
    assert len({(each.run_id, each.conversation_id) for each in state.all_messages()}) == 1
    assert [(e.node, e.status) for e in await run.effects()] == [("tools[0]/refund", "done")]


@pytest.mark.parametrize(
    "replies",
    [[PAY], pytest.param([FIND, [FIND, PAY]], marks=pytest.mark.slow)],
    ids=["pay", "all"],
)
async def test_no_crash_changes_its_answer_or_pays_twice(replies, standin):
    standin.script = turns(*replies, resolve)

    async def scenario(harness):
        paid = []
        shop = desk.Shop("Acme", lambda **payment: paid.append(payment) or "receipt-0")
        effects = {"refund": {"reconcile": lambda: "receipt-0" if paid else None}}
        options = {"read_only": ["find_order"], "effects": effects, "model": model()}
        run = await start(harness, desk.agent, deps=shop, **options)
        return (await run.result()).output, paid

    drill = await crash_everywhere(scenario)
    assert drill.outcome == (RESOLVED, [{"order": "A1", "amount": "42.50"}])
    assert f"crash after tools[{len(replies) - 1}]/refund" in drill.passed and not drill.in_doubt


APP = """
    import os
    from functools import partial

    from perdure.adapters import from_pydantic_ai
    from tests.adapters.pydantic_ai_agents.desk import Shop, agent
    from tests.support import bank

    def find(order_id):
        return next((c["receipt"] for c in bank.calls() if c["order"] == order_id), None)

    desk = from_pydantic_ai(
        os.environ["STRATEGY"],
        agent,
        deps=Shop("Acme", partial(bank.call, "pay")),
        read_only=["find_order"],
        effects={"refund": {"reconcile": find}},
    )
"""


async def test_a_worker_that_is_killed_just_after_paying_has_paid_once(
    project, bank, client, standin
):
    standin.script = turns(FIND, PAY, resolve)
    app = project.write("app.py", APP)
    bank.hold("pay")
    first = project.spawn("worker", app, env=standin.env)
    await client.start(project.name, ASK, id=project.name)
    await eventually(bank.calls, timeout=60)
    first.kill()
    bank.release("pay")
    project.spawn("worker", app, env=standin.env)
    final = await client.run(project.name).result()
    assert desk.Resolution(**final["output"]) == RESOLVED
    assert len(bank.calls()) == 1 and len(standin.requests) == 3


@pytest.mark.slow
async def test_the_command_starts_a_run_from_json(project, client, standin):
    standin.script = turns(PAY, resolve)
    await project.worker(project.write("app.py", APP), env=standin.env)
    given = json.dumps(ASK)
    started = await project.perdure("start", project.name, "--id", project.name, "--input", given)
    assert started.code == 0, started.err
    assert desk.Resolution(**(await client.run(project.name).result())["output"]) == RESOLVED


@pytest.mark.slow
def test_the_agents_file_loads_nothing_of_perdure():
    code = f"import sys, {desk.__name__}; sys.exit(any('perdure' in name for name in sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_each_tool_is_a_node_of_a_flat_graph():
    strategy = from_pydantic_ai("desk", desk.agent, read_only=["find_order"])
    kinds = {name: spec.kind for name, spec in compile_strategy(strategy).manifest.nodes.items()}
    assert kinds == {
        "model": "node",
        "tools": "map",
        "tools/find_order": "node",
        "tools/refund": "effect",
        "tools/other_tool": "effect",
        "tools/declined": "node",
    }
