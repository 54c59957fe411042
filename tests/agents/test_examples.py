"""Each example runs as it is, with a stand-in for its model, and is type-checked."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

from perdure.standin import calls
from tests.agents.scripts import HELP, approvals, in_order, turns

ROOT = Path(__file__).parents[2]
EXAMPLES = {
    name: ROOT / "examples" / f"{name}.py"
    for name in ("support", "researcher", "chat", "planner", "desk")
}


def example(name):
    return runpy.run_path(str(EXAMPLES[name]))[name]


async def test_the_support_agent_refunds_once_approved(start, standin):
    standin.script = turns(
        calls(("order_total", {"order_id": "B7"}), ("order_total", {"order_id": "A1"})),
        calls(("refund", {"order_id": "A1", "amount_cents": 4200})),
        "You have your refund.",
    )
    run = await start(example("support"), {"customer": "ada", **HELP})
    [request] = await approvals(run)
    assert request.question == "Refund this order?"
    assert standin.requests[-1].results == ["Error: This customer has no order B7.", "4200"]
    await run.approve()
    assert (await run.result()).reply == "You have your refund."
    assert [effect.status for effect in await run.effects()] == ["done"]


async def test_the_desk_hands_off_asks_and_refunds_once_approved(harness):
    harness.model = turns(
        calls(("to_billing", {})),
        calls(("orders", {}), ("ask_user", {"question": "Which order?"})),
        calls(("refund", {"order_id": "A2"})),
        "You have your refund.",
    )
    program = runpy.run_path(str(EXAMPLES["desk"]))
    run = await harness.start(program["desk"], {"customer": "ada"})
    await run.ask({"text": "An order arrived broken."})
    for question, answer in [("Which order?", "A2"), ("Refund this order?", None)]:
        [request] = await approvals(run)
        assert (request.question, program["PAYMENTS"]) == (question, {})
        await run.approve(request.id, answer=answer)
    await run.wait()
    assert ((await run.state()).refunded, program["PAYMENTS"]) == (["A2"], {"ada/A2": 990})
    assert len(EXAMPLES["desk"].read_text().splitlines()) <= 80


async def test_the_researcher_reports_from_the_sources_that_it_can_read(start, standin):
    def script(request):
        if "response_format" in request.body:
            return json.dumps({"facts": request.messages[-1]["content"].splitlines()[-1:]})
        return "A report."

    standin.script = script
    facts = {f"{number}.txt": [f"Fact {number}"] for number in range(10)}
    for path, [fact] in facts.items():
        Path(path).write_text(fact)
    run = await start(example("researcher"), {"question": "Why?", "paths": ["absent", *facts]})
    final = await run.result()
    assert (final.facts, final.report) == (facts, "A report.")


async def test_the_chat_goes_on_past_a_summary(start, standin):
    standin.script = lambda request: "Go on." if request.body["stream"] else "Much was said."
    earlier = [{"role": role, "content": "Hm."} for role in ["user", "assistant"] * 9]
    run = await start(example("chat"), {"messages": earlier})
    for text in ("One", "Two", "/bye"):
        await run.send({"text": text})
    said = [message.text for message in (await run.result()).messages]
    assert said[0].endswith("Much was said.")
    assert said[-5:] == ["One", "Go on.", "Two", "Go on.", "/bye"]


async def test_the_planner_answers_from_its_folder_alone(start, standin):
    Path("notes").mkdir()
    Path("notes/a.txt").write_text("Tea at five.")
    standin.script = in_order(
        json.dumps({"tasks": ["Read the notes"]}),
        calls(("read_file", {"name": "a.txt"}), ("read_file", {"name": "../store.db"})),
        "They say five.",
        json.dumps({"action": "finish", "answer": "At five."}),
    )
    run = await start(example("planner"), {"folder": "notes", "question": "When is tea?"})
    assert (await run.result()).plan.answer == "At five."
    inside, outside = standin.requests[2].results
    assert inside == "Tea at five."
    assert "no file named" in outside


MISTAKES = """\
from pydantic import BaseModel
from perdure import Context, Strategy, tool
class Ticket(BaseModel): customer: str
class Other(BaseModel): pass
class Shop: pass
desk = Strategy("desk", Ticket, deps=Shop)
def right(state: Ticket, ctx: Context[Shop]) -> None: pass
def wrong_state(state: Other) -> None: pass
def wrong_deps(state: Ticket, ctx: Context[int]) -> None: pass
def brief(state: Other) -> str: return ""
@tool.effect(approval=True)
def pay(cents: int) -> str: return ""
desk.node(right)
desk.agent("a", model="m", tools=[pay], instructions=lambda ticket: ticket.customer)
desk.node(wrong_state)  # wrong
desk.node(wrong_deps)  # wrong
desk.agent("b", model="m", instructions=brief)  # wrong
desk.llm("c", model="m", output="customer", prompt=lambda ticket: ticket.order)  # wrong
desk.agent("d", model="m", tools=[brief])  # wrong
desk.as_tool(output=str)(lambda: Other())  # wrong
tool(approval=True)  # wrong
pay("ten")  # wrong
"""


def test_mypy_passes_the_examples_and_fails_a_wrong_state_or_dependency_type(tmp_path):
    mistakes = tmp_path / "mistakes.py"
    mistakes.write_text(MISTAKES)
    command = [sys.executable, "-m", "mypy", "--strict", *EXAMPLES.values(), mistakes]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    # By name alone, since mypy's cache may give the folder of an earlier copy of the file.
    places = (line.partition(": error")[0] for line in report.splitlines() if ": error" in line)
    lines = enumerate(MISTAKES.splitlines(), 1)
    wrong = {f"mistakes.py:{n}" for n, line in lines if line.endswith("# wrong")}
    assert {place.rpartition("/")[2] for place in places} == wrong, report
