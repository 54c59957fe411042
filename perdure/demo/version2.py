"""Version 2 of the refund agent. It counts in cents, and its approval has a new name."""

from typing import Any

from pydantic import BaseModel

from perdure import END, START, Context, Message, Strategy
from perdure.demo import agent, shop


class Proposal(BaseModel):
    cents: int
    reason: str


class Claim(BaseModel):
    order_id: str
    messages: list[Message]
    proposal: Proposal | None = None
    receipt: str | None = None


refund = Strategy("refund", Claim, version=2)

assess = refund.agent(
    "assess",
    model=agent.MODEL,
    instructions=agent.INSTRUCTIONS,
    tools=agent.TOOLS,
    output="proposal",
)
review = refund.approval("review", question="Refund this order?", show=["order_id", "proposal"])


@refund.effect(idempotent=True)
def pay(claim: Claim, ctx: Context) -> None:
    assert claim.proposal
    claim.receipt = shop.ask("refund", cents=claim.proposal.cents, key=ctx.key)


refund.chain(START, assess, review, pay, END)


@refund.migration(from_version=1, nodes={"approve": "review"})
def dollars_to_cents(old: dict[str, Any]) -> dict[str, Any]:
    if proposal := old["proposal"]:
        proposal["cents"] = round(proposal.pop("dollars") * 100)
    return old
