"""The manual's code runs as it is printed, its links hold, and it leaves out no command."""

import io
import json
import logging
import os
import re
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from runpy import run_path
from typing import TypedDict
from unittest.mock import Mock

import pytest
from typer.main import get_command

import perdure
from perdure.cli.app import build_app
from perdure.standin import StandIn, calls
from perdure.testing import Harness
from perdure_workflows.temporal.embedded import EmbeddedServer
from tests.agents.scripts import turns
from tests.conftest import ROOT
from tests.support.manual import blocks, python_of
from tests.support.processes import PERDURE

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def follow(page, folder):
    """Saves the page's files and types its commands, in order. Returns what they print."""
    script = ["set -e", "trap 'kill $(jobs -p) 2>/dev/null || true' EXIT"]
    for language, text in blocks(page):
        if language == "python":
            script.append(f"cat >> {re.match(r'# ([a-z0-9]+.py)', text)[1]} <<'END'\n{text}\nEND")
        elif not text.startswith("make"):
            script.append(text)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with (folder / "output").open("w") as output:
        try:
            done = subprocess.run(
                ["bash", "-c", "\n".join(script)],
                cwd=folder,
                env=os.environ | {"PATH": path},
                stdout=output,
                stderr=output,
            )
        finally:
            EmbeddedServer(folder / ".perdure").stop()
    printed = (folder / "output").read_text()
    assert done.returncode == 0, printed
    return printed


def test_the_readme_gets_a_run_to_completion(tmp_path):
    assert "completed" in follow("README.md", tmp_path)


@pytest.mark.slow
def test_the_tutorial_does_what_it_says(tmp_path):
    printed = follow("docs/tutorial.md", tmp_path)
    assert "Field 'amount' holds a value" in printed and "Not yet." in printed
    assert (tmp_path / "bank.txt").read_text().splitlines() == [
        "paid 4250 cents",
        "took back 4250 cents",
        "paid 2000 cents",
    ]


def run_code(page, **outside):
    namespace = {"__name__": __name__, **outside}
    exec("\n".join(python_of(page)), namespace)
    return namespace


async def test_the_strategies_pages_report_passes_through_every_block():
    page = run_code("docs/strategies.md")
    async with Harness() as harness:
        run = await harness.start(page["report"], {"topic": "owls"})
        await run.send({"text": "thanks"})
        notes = (await run.result()).notes
    assert notes == ["OWLS 0", "OWLS 1", "OWLS 2", "facts hold", "reads well", "thanks"]


async def test_the_effects_pages_order_survives_a_crash_and_a_rollback():
    payments, mail = Mock(**{"charge.return_value": "re_1"}), Mock()
    carrier = Mock(**{"book.return_value": "p_1", "find.return_value": "p_1"})
    page = run_code("docs/effects.md", payments=payments, carrier=carrier, mail=mail)
    async with Harness() as harness:
        harness.crash(at="ship")
        run = await harness.start(page["order"], {"cents": 900})
        await run.result()
        verdict = await run.rollback("pay", keep=["ship"], repeat=["email"], set={"cents": 500})
        assert verdict.accepted
        await run.result()
    assert [(name, args) for name, args, _ in payments.mock_calls] == [
        ("charge", (900,)),
        ("reverse", ("re_1",)),
        ("charge", (500,)),
    ]
    assert (carrier.book.call_count, mail.send.call_count) == (1, 2)


async def test_the_approvals_pages_refund_escalates_and_pays_what_was_edited():
    chat, payments, orders = Mock(), Mock(), Mock(**{"refunded.return_value": False})
    page = run_code("docs/approvals.md", chat=chat, payments=payments, orders=orders)
    async with Harness() as harness:
        run = await harness.start(page["refund"], {"order_id": "A1", "cents": 3000})
        await harness.advance(timedelta(hours=5))
        assert (await run.approve(by="finance-lead", edit={"cents": 1500})).accepted
        await run.result()
    assert [len(each.args[0]) for each in chat.post.mock_calls] == [1, 2]
    assert [each.args for each in payments.refund.mock_calls] == [("A1", 1500)]


async def test_the_agents_pages_desk_asks_before_it_refunds():
    """The model is scripted."""
    payments = Mock(**{"refund.return_value": "re_1"})
    page = {"__name__": __name__, "orders": {"A1": 4200}, "payments": payments, "model": "m"}
    exec(python_of("docs/agents.md")[0], page)

    def model(request):
        if not request.results:
            return calls(("order_total", {"order_id": "A1"}))
        if request.results == ["re_1"]:
            return "Refunded."
        return calls(("refund", {"order_id": "A1", "amount_cents": int(request.results[0])}))

    async with Harness(model=model) as harness:
        run = await harness.start(page["desk"], {"messages": [perdure.Message.user("Refund A1.")]})
        assert (await run.wait()).approvals and not payments.mock_calls
        await run.approve()
        assert (await run.result()).reply == "Refunded."
    assert [each.args for each in payments.refund.mock_calls] == [("A1", 4200)]


async def test_the_agents_pages_fragments_do_what_they_say():
    """The model is scripted."""
    example = run_path(str(ROOT / "examples/researcher.py"))
    names = {name: example[name] for name in ("researcher", "Research")}
    page = run_code("docs/agents.md", Model=perdure.Model, model="m", **names)
    assert isinstance(page["research"], perdure.Tool)
    assert page["model"].base_url == page["standin"].url
    jam, check_out = ("add", {"item": "jam"}), ("check_out", {})
    model = turns(calls(("add", {"item": "tea"})), calls(jam, check_out), calls(check_out))
    async with Harness(model=model) as harness:
        run = await harness.start(page["shop"], {"messages": [perdure.Message.user("Breakfast.")]})
        assert (await run.result()).reply == "You have 2 items."


async def test_the_conversations_pages_refund_is_stopped_and_its_question_answered():
    """The model is scripted."""
    refund = perdure.tool.effect(lambda: pytest.fail("It paid."), name="refund", approval=True)
    page = run_code("docs/conversations.md", model="m", refund=refund)
    wanted = {"Refund order A1.": ("refund", {}), "Help.": ("ask_user", {"question": "With?"})}

    def model(request):
        last = request.messages[-1]["content"]
        return calls(wanted[last]) if last in wanted else f"You said: {last}"

    async with Harness(model=model) as harness:
        assert await page["talk"](harness) == "You said: No wait, do not refund!"
        await (run := await harness.start(page["chat"], {})).ask({"text": "Help."})
        assert (await page["answer"](run, "Tea.")).accepted


async def test_the_memory_pages_waiter_remembers_a_guest():
    """The model is scripted."""
    page = run_code("docs/memory.md")

    def model(request):
        noting = "response_format" in request.body
        return json.dumps({"diet": ["no meat"]}) if noting else request.messages[0]["content"]

    replies = []
    async with Harness(model=model) as harness:
        for said in ("I eat no meat.", "Dinner?"):
            run = await harness.start(page["waiter"], {"said": said}, subject="guest-17")
            replies.append((await run.result()).reply)
        await page["show"](run)
    assert ["no meat" in reply for reply in replies] == [False, True]


def test_the_operations_pages_handler_has_every_field_that_it_formats():
    handler = run_code("docs/operations.md", logging=logging, perdure=perdure)["handler"]
    handler.setStream(written := io.StringIO())
    handler.handle(logging.makeLogRecord({"msg": "hello"}))
    assert written.getvalue().endswith(" hello\n")


@pytest.mark.slow
def test_the_client_pages_programs_get_a_receipt(tmp_path):
    refund, _ = python_of("README.md")
    program, blocking = python_of("docs/client.md")
    (tmp_path / "refund.py").write_text(refund)
    command = [sys.executable, "-c", f"{program}\nimport asyncio; print(asyncio.run(main()))"]
    try:
        subprocess.run([*PERDURE, "server", "start"], check=True)
        assert b"receipt='paid-" in subprocess.check_output(command)
        assert b"receipt='paid-" in subprocess.check_output([sys.executable, "-c", blocking])
    finally:
        EmbeddedServer(tmp_path / ".perdure").stop()


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_every_command_takes_json_and_is_in_the_manual():
    def leaves(group):
        for each in group.commands.values():
            yield from leaves(each) if hasattr(each, "commands") else [each]

    root, manual = get_command(build_app()), ROOT / "docs/command.md"
    assert not [c.name for c in leaves(root) if not any("--json" in p.opts for p in c.params)]
    text = manual.read_text().replace("`perdure ", "`")
    assert not [name for name in root.commands if f"`{name}" not in text]


async def test_the_langgraph_pages_refund_waits_pays_and_moves_to_its_next_version():
    payments = Mock(**{"refund.return_value": "re_1"})
    first, second = python_of("docs/langgraph.md")
    exec(first, page := {"__name__": __name__, "payments": payments})
    builder = page["StateGraph"](TypedDict("Refund", {"dollars": float, "approved": bool}))
    asks = {"question": "Refund this?", "cents": 4200}
    builder.add_node("fraud_check", lambda state: None).add_edge("fraud_check", "sign_off")
    builder.add_node("sign_off", lambda state: {"approved": page["interrupt"](asks)})
    builder.add_node("pay", lambda state: payments.refund(state["dollars"]) and None)
    builder.add_edge(page["START"], "fraud_check").add_edge("sign_off", "pay")
    async with Harness() as harness:
        runs = [await harness.start(page["refund"], {"cents": 4200}) for _ in range(2)]
        assert {(await run.wait()).approvals[0].question for run in runs} == {"Refund this?"}
        for run in runs:
            await run.approve(answer=True)
            await run.result()
            exec(second, page := page | {"new_graph": builder.compile()})
            harness.deploy(page["refund"])
    assert [each.args for each in payments.refund.mock_calls] == [(4200,), (42,)]


async def test_the_readmes_adapted_agent_asks_before_it_refunds(monkeypatch):
    """The model is a stand-in."""
    paid = []

    def order_total() -> int:
        """The total."""

    def refund(cents: int) -> None:
        """Pays back."""
        paid.append(cents)

    monkeypatch.setitem(sys.modules, "shop", Mock(order_total=order_total, refund=refund))
    with StandIn(turns(calls(("refund", {"cents": 5})), "Done.")) as standin:
        for name, value in standin.env.items():
            monkeypatch.setenv(name, value)
        exec(re.sub(r"gpt-[\w.-]+", "stand-in", python_of("README.md")[1]), page := {})
        async with Harness() as harness:
            run = await harness.start(page["desk"], {"messages": "Refund me."})
            assert (await run.wait()).approvals and not paid
            await run.approve()
            assert (await run.result()).messages[-1].content == "Done." and paid == [5]
