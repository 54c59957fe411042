"""A user's program, which the release and this code both run.

As a program it does one thing to some runs through the public client, and prints the result.
"""

import asyncio
import json
import os
import sys
from decimal import Decimal

from bank import call
from pydantic import BaseModel

import perdure
from perdure import END, START, Message, Strategy


class Order(BaseModel):
    id: str
    amount: Decimal = Decimal("12.50")
    items: list[str] = []
    messages: list[Message] = []
    bulk: str = ""


def effect(strategy, name):
    def act(order):
        call(f"{name} {order.id}")

    def undo(order):
        call(f"undo {name} {order.id}")

    strategy.effect(name=name, undo=undo, retries=0)(act)
    return name


def items_of(order):
    return [Order(id=f"{order.id}/{item}") for item in order.items]


item = Strategy("item", Order)
item.chain(START, item.approval("pack", question="Pack it?"), effect(item, "ship"), END)

shop = Strategy(os.environ["STRATEGY"], Order)
shop.chain(
    START,
    shop.approval("review", question="Pay?", show=["amount"]),
    effect(shop, "reserve"),
    effect(shop, "pay"),
    shop.map("each", item, over=items_of),
    shop.approval("close", question="Close it?"),
    END,
)


async def start(run, client):
    items = list("abcd") if "map" in run.id else []
    order = Order(id=run.id, items=items, bulk="bulk " * 4_000)
    await client.start(shop, order, id=run.id, pinned="pinned" in run.id)
    return await rest(run, client)


async def rest(run, client):
    return (await run.wait()).status


async def approve(run, client):
    """Its first open request, and waits for what follows."""
    assert (await run.approve((await run.wait()).approvals[0].id, by="finance")).accepted
    return await rest(run, client)


async def finish(run, client):
    while (status := await run.wait()).approvals:
        for request in status.approvals:
            assert (await run.approve(request.id, by="finance")).accepted
    return status.status


async def roll_back(run, client):
    assert (await run.rollback("reserve")).accepted
    return await rest(run, client)


async def export(run, client):
    return await run.export()


async def read(run, client):
    return {
        "status": (await run.status()).model_dump(mode="json"),
        "state": await run.state(),
        "log": [entry.model_dump(mode="json") for entry in await run.log(changes=True)],
        "effects": [each.model_dump(mode="json") for each in await run.effects()],
    }


async def main(verb, *ids):
    client = await perdure.connect()

    async def one(id):
        try:
            return await globals()[verb](client.run(id), client)
        except perdure.PerdureError as error:
            return f"{type(error).__name__}: {error}"

    print(json.dumps(dict(zip(ids, await asyncio.gather(*map(one, ids)), strict=True))))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
