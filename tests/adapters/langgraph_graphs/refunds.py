"""A refund as a LangGraph user would write it. Nothing here knows of Perdure."""

import operator
from decimal import Decimal
from typing import Annotated, Literal, TypedDict

from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Send, interrupt
from pydantic import BaseModel

from tests.support import bank


class Line(BaseModel):
    sku: str
    price: Decimal


class Refund(TypedDict, total=False):
    skus: list[str]
    lines: Annotated[list[Line], operator.add]
    total: Decimal
    receipt: str
    notes: Annotated[list[str], operator.add]


class Letter(TypedDict, total=False):
    receipt: str
    notes: Annotated[list[str], operator.add]


class Sent(TypedDict):
    notes: Annotated[list[str], operator.add]


def price(order: dict) -> Refund:
    return {"lines": [Line(sku=order["sku"], price=Decimal(len(order["sku"])) / 2)]}


def review(state: Refund) -> Command[Literal["pay", "__end__"]]:
    if interrupt({"question": "Refund this?", "total": state["total"]}) == "yes":
        return Command(goto="pay")
    return Command(goto=END, update={"notes": ["declined"]})


def pay(state: Refund) -> Refund:
    return {"receipt": bank.call("refund", total=str(state["total"])).partition("-")[0]}


letter = StateGraph(Letter, output_schema=Sent)
letter.add_node("draft", lambda state: {"notes": [f"wrote about the {state['receipt']}"]})
letter.add_edge(START, "draft")

builder = StateGraph(Refund)
builder.add_node(price).add_node(review).add_node(pay).add_node("letter", letter.compile())
builder.add_node("add_up", lambda state: {"total": sum(line.price for line in state["lines"])})
builder.add_node("archive", lambda state: {"notes": ["archived"]})
builder.add_conditional_edges(
    START, lambda state: [Send("price", {"sku": sku}) for sku in state["skus"]], ["price"]
)
builder.add_edge("price", "add_up").add_edge("add_up", "review")
builder.add_edge("pay", "letter").add_edge("pay", "archive")
graph = builder.compile()
