"""A support desk, written for the OpenAI Agents SDK alone."""

from dataclasses import dataclass, field

from agents import Agent, RunContextWrapper, function_tool, handoff
from pydantic import BaseModel

from tests.support import bank


@dataclass
class Customer:
    name: str
    topic: str = ""
    receipts: list[str] = field(default_factory=list)


class Topic(BaseModel):
    topic: str


class Outcome(BaseModel):
    refunded_cents: int
    note: str


@function_tool
async def order_total(order: str) -> int:
    """Looks up what an order cost, in cents."""
    return {"A1": 4200}[order]


@function_tool
def refund(ctx: RunContextWrapper[Customer], order: str, cents: int) -> str:
    """Refunds an order."""
    bank.call("refund", order=order, cents=cents)
    ctx.context.receipts.append(order)
    return f"Refunded {cents} cents."


def note_topic(ctx: RunContextWrapper[Customer], given: Topic) -> None:
    ctx.context.topic = given.topic


billing = Agent[Customer](
    name="Billing",
    model="stand-in",
    instructions=lambda ctx, agent: f"Help {ctx.context.name} with {ctx.context.topic}.",
    tools=[refund],
    output_type=Outcome,
)
triage = Agent[Customer](
    name="Triage",
    model="stand-in",
    instructions="Find the order, and pass the customer on.",
    tools=[order_total],
    handoffs=[handoff(billing, on_handoff=note_topic, input_type=Topic)],
)
