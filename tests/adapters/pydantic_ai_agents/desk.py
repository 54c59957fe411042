"""A support desk as a user of Pydantic AI writes it. It knows nothing of what runs it."""

from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal

from pydantic import BaseModel, Field
from pydantic_ai import Agent, ModelRetry, RunContext

ORDERS = {"A1": Decimal("42.50")}


@dataclass
class Shop:
    name: str
    pay: Callable[..., str]


class Order(BaseModel):
    order_id: str = Field(serialization_alias="orderId")
    total: Decimal


class Resolution(BaseModel):
    receipt: str
    refunded: Decimal


agent = Agent(
    "openai-chat:stand-in",
    defer_model_check=True,
    deps_type=Shop,
    output_type=Resolution,
    system_prompt="You settle complaints.",
)


@agent.instructions
def where_we_are(ctx: RunContext[Shop]) -> str:
    return f"You work for {ctx.deps.name}. This is step {ctx.run_step} of: {ctx.prompt}"


@agent.tool_plain
def find_order(order_id: str) -> Order:
    """Looks an order up."""
    if order_id not in ORDERS:
        raise ModelRetry(f"There is no order {order_id}.")
    return Order(order_id=order_id, total=ORDERS[order_id])


@agent.tool
def refund(ctx: RunContext[Shop], order_id: str, amount: Decimal) -> str:
    """Pays an order back."""
    return ctx.deps.pay(order=order_id, amount=str(amount))


@agent.output_validator
def has_a_receipt(resolution: Resolution) -> Resolution:
    if not resolution.receipt:
        raise ModelRetry("Give the receipt.")
    return resolution
