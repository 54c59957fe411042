"""Version 1 of the refund agent. It counts in dollars."""

from pydantic import BaseModel

from perdure import END, START, Context, Message, Strategy
from perdure.demo import agent, shop


class Proposal(BaseModel):
    dollars: float
    reason: str


class Claim(BaseModel):
    order_id: str
    messages: list[Message]
    proposal: Proposal | None = None
    receipt: str | None = None


refund = Strategy("refund", Claim, version=1)

assess = refund.agent(
    "assess",
    model=agent.MODEL,
    instructions=agent.INSTRUCTIONS,
    tools=agent.TOOLS,
    output="proposal",
)
approve = refund.approval("approve", question="Refund this order?", show=["order_id", "proposal"])


@refund.effect(idempotent=True)
def pay(claim: Claim, ctx: Context) -> None:
    assert claim.proposal
    claim.receipt = shop.ask("refund", cents=round(claim.proposal.dollars * 100), key=ctx.key)


refund.chain(START, assess, approve, pay, END)
