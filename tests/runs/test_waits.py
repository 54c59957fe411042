"""Nodes that wait: for a message, or for a time."""

from datetime import UTC, datetime, timedelta

from pydantic import BaseModel

import perdure
from perdure import END, START
from tests.runs.helpers import Order, named, note
from tests.support.waiting import eventually


class Turn(BaseModel):
    text: str


def chat(**options):
    strategy = named(max_steps=2)

    @strategy.receive(Turn, **options)
    def listen(state, turn):
        state.notes.append(turn.text)

    strategy.node(name="think")(lambda state: None)
    strategy.chain(START, listen, "think", listen)
    strategy.edge(listen, END, when=lambda state: state.notes[-1] == "bye")
    return strategy


async def test_messages_queue_in_order_with_no_worker_and_each_is_consumed_once(serve, client):
    strategy = chat()
    run = await client.start(strategy, Order())
    for text in ("one", "two", "three"):
        assert (await run.send(Turn(text=text), command_id=text)).accepted
        await run.send(Turn(text=text), command_id=text)
    await run.send({"words": "nobody could check this yet"})
    await serve(strategy)
    assert (await run.wait()).status == "waiting"
    assert "'text' is a required property" in (await run.send({"words": "wrong"})).reason
    await run.send({"text": "bye"})
    assert (await run.result()).notes == ["one", "two", "three", "bye"]
    assert (await run.send({"text": "late"})).outcome == "refused"


async def test_a_receive_that_times_out_takes_its_expired_edge(serve, client):
    strategy = chat(timeout=0.2)
    strategy.edge("listen", note(strategy, "silence"), on="expired")
    strategy.edge("silence", END)
    await serve(strategy)
    assert (await (await client.start(strategy, Order())).result()).notes == ["silence"]


async def test_a_sleep_outlasts_its_worker(client):
    strategy, until = named(), datetime.now(UTC) + timedelta(seconds=4)
    strategy.chain(
        START, strategy.sleep("nap", lambda state: until), strategy.sleep("long", 3600), END
    )

    async def reason_has(words):
        return words in ((await run.status()).reason or "")

    async with perdure.Worker(client, [strategy]):
        run = await client.start(strategy, Order())
        await eventually(lambda: reason_has("sleeps until"))
    async with perdure.Worker(client, [strategy]):
        await eventually(lambda: reason_has("'long' sleeps until"))
        [woke] = [entry.at for entry in await run.log() if entry.node == "nap"]
        assert woke >= until - timedelta(milliseconds=1)
