"""The strategies of the recorded runs. They use public names alone, so any release can serve them.

Only the model is faked: `script` writes its replies.
"""

import json
from decimal import Decimal

from pydantic import BaseModel

from perdure import END, START, MCPTools, Message, Plan, Strategy, Summary, tool
from perdure.standin import calls
from tests.agents.scripts import MCP_SERVER

KEYS = "recorded:" + "A" * 43 + "="
"""It guards nothing but these records."""


class Desk(BaseModel):
    messages: list[Message] = []
    plan: Plan = Plan()


class Account(BaseModel):
    amount: Decimal = Decimal("12.50")
    pages: list[str] = []


class Page(BaseModel):
    text: str


@tool
def order_total(order: str) -> int:
    """Looks up an order's total, in cents."""
    return 4200


@tool.effect(approval=True, idempotent=True)
def refund(cents: int) -> str:
    """Refunds that much."""
    return f"Refunded {cents}."


def script(request):
    prompt = request.messages[0]["content"]
    if "Break the goal" in prompt:
        return json.dumps({"tasks": ["Find the total", "Refund it"]})
    if "Assess the work" in prompt:
        more = "Remaining tasks" in request.messages[-1]["content"]
        return json.dumps({"action": "continue"} if more else {"action": "finish", "answer": "Ok."})
    if request.results or not request.tools:
        return "Done."
    if "notes__add" in request.tools:
        return calls(("notes__count", {}), ("notes__add", {"text": "Buy milk"}))
    return calls(("order_total", {"order": "A1"}), ("refund", {"cents": 4200}))


def _alone(name, add):
    strategy = Strategy(name, Desk)
    strategy.chain(START, add(strategy), END)
    return strategy


_TOOLS = {"model": "stand-in", "tools": [order_total, refund]}
_NOTES = MCPTools("notes", command=[*MCP_SERVER, "notes"], read_only=["count"], approval=True)

agent = _alone("agent", lambda s: s.agent("desk", history=Summary(messages=3), **_TOOLS))
planner = _alone("planner", lambda s: s.planner("solve", goal="Refund A1.", **_TOOLS))
mcp = _alone("mcp", lambda s: s.agent("desk", model="stand-in", tools=[_NOTES]))

account = Strategy("account", Account)


@account.receive(Page)
def read(state: Account, page: Page) -> None:
    state.pages.append(page.text)


@account.effect(idempotent=True, undo=lambda state: None)
def pay(state: Account) -> None:
    state.pages.append(f"paid {state.amount}")


review = account.approval("review", question="Pay?", show=["amount"], editable=["amount"])
account.chain(START, read, review, pay, END)
account.edge(read, read, when=lambda state: state.pages[-1] != "last")

STRATEGIES = [agent, planner, mcp, account]
