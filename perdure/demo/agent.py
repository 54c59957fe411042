"""What both versions of the agent share, and the script of its stand-in model."""

import json
import os
from typing import Any

from perdure import tool
from perdure.demo import shop
from perdure.standin import Reply, Request, calls

MODEL_SETTING = "DEMO_MODEL"
MODEL = os.environ.get(MODEL_SETTING, "stand-in")
INSTRUCTIONS = (
    "You assess refund claims. First look the order up. Then check its delivery. Then propose a "
    "refund of what was paid, with a reason of one short sentence."
)


@tool
def look_up_order(order_id: str) -> Any:
    """Tells what was ordered and what was paid."""
    return shop.ask("order", order_id=order_id)


@tool
def check_delivery(order_id: str) -> Any:
    """Tells what the courier recorded."""
    return shop.ask("delivery", order_id=order_id)


TOOLS = [look_up_order, check_delivery]


def stand_in(request: Request) -> Reply:
    """This is no model: it calls each tool once, and proposes what the order cost."""
    results = [message["content"] for message in request.messages if message["role"] == "tool"]
    if len(results) < len(TOOLS):
        return calls((request.tools[len(results)], {"order_id": "A1"}))
    paid = json.loads(results[0])["paid_dollars"]
    return json.dumps({"dollars": paid, "reason": "It was damaged in transit."})
