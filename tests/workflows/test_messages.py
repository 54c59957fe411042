"""A message waits for a receive node that takes it."""

from typing import Annotated, Literal, Union

import pytest
from pydantic import BaseModel, Field, model_validator

from perdure import END, START, DefinitionError, Strategy
from perdure_protocol import limits
from tests.runs.helpers import Order, named
from tests.workflows.helpers import machine_run, signal, upgrade_workers, write_format


class Paid(BaseModel):
    payment: str


class Shipped(BaseModel):
    parcel: str


class Approved(BaseModel):
    who: str


class Denied(BaseModel):
    who: str


def hear(strategy, name, kind, **options):
    @strategy.receive(kind, name=name, **options)
    def body(state, message):
        state.notes.append(f"{name}:{type(message).__name__}:{[*dict(message).values()][-1]}")

    return name


def in_a_row(*kinds, **options):
    strategy = Strategy("row", Order, **options)
    strategy.chain(START, *(hear(strategy, f"n{i}", kind) for i, kind in enumerate(kinds)), END)
    return strategy


async def test_each_node_gets_its_own_in_order_for_one_more_job_each(harness):
    run = await harness.start(in_a_row(Paid, Paid, Shipped, Shipped), {})
    for message in ({"parcel": "1"}, {"parcel": "2"}, {"payment": "3"}, {"payment": "4"}):
        await run.send(message)
    notes = (await run.result()).notes
    assert notes == ["n0:Paid:3", "n1:Paid:4", "n2:Shipped:1", "n3:Shipped:2"]
    assert machine_run(harness, run).jobs == 1 + 4 + 2


async def test_passing_a_message_on_is_no_attempt(harness):
    strategy = named()
    strategy.receive(Paid, name="paid")(lambda state, _, ctx: setattr(state, "amount", ctx.attempt))
    strategy.chain(START, "paid", hear(strategy, "shipped", Shipped), END)
    run = await harness.start(strategy, {})
    await run.send({"parcel": "1"})
    await run.send({"payment": "2"})
    assert (await run.result()).amount == 1


async def test_a_queued_message_says_who_sent_it_and_what_it_waits_for(harness):
    run = await harness.start(in_a_row(Paid, Shipped), {})
    await run.wait()
    signal(harness, run, "send", message={"parcel": "1"}, by="depot", type="Shipped")
    assert (await run.wait()).status == "waiting"
    [queued] = machine_run(harness, run).inbox
    assert (queued.by, queued.type, queued.takers) == ("depot", "Shipped", ["n1"])
    assert queued.at_ms == harness._server.now_ms


async def test_an_inbox_full_of_others_messages_admits_only_the_awaited_one(harness, monkeypatch):
    monkeypatch.setattr(limits, "INBOX_MESSAGES", 2)
    run = await harness.start(in_a_row(Paid, Shipped, Shipped), {})
    verdicts = []
    for message in (*(Shipped(parcel=parcel) for parcel in "123"), Paid(payment="4")):
        await run.wait()
        verdicts.append(await run.send(message))
    assert [each.outcome for each in verdicts] == ["accepted", "accepted", "refused", "accepted"]
    assert "full of messages for other nodes" in verdicts[2].reason
    assert (await run.result()).notes == ["n0:Paid:4", "n1:Shipped:1", "n2:Shipped:2"]


async def test_one_that_no_node_takes_is_refused(harness):
    run = await harness.start(in_a_row(Paid, Shipped), {})
    signal(harness, run, "send", id="junk", message={"what": "1"})
    await run.wait()
    state = machine_run(harness, run)
    assert not state.inbox and "not a valid Paid" in state.verdicts["junk"].reason


async def test_a_timeout_fires_while_other_messages_wait(harness):
    strategy = named()
    strategy.chain(START, hear(strategy, "paid", Paid, timeout=60), END)
    strategy.edge("paid", hear(strategy, "shipped", Shipped), on="expired")
    strategy.edge("shipped", END)
    run = await harness.start(strategy, {})
    await run.send({"parcel": "1"})
    await harness.advance(60)
    assert (await run.state()).notes == ["shipped:Shipped:1"]


async def test_a_branch_does_not_overtake_a_message_that_its_sibling_is_looking_at(harness):
    strategy = named()
    both = strategy.parallel("both", hear(strategy, "a", Paid), hear(strategy, "b", Shipped))
    strategy.chain(START, both, hear(strategy, "c", Shipped), END)
    run = await harness.start(strategy, {})
    for message in ({"parcel": "1"}, {"parcel": "2"}, {"payment": "3"}):
        await run.send(message)
    assert (await run.result()).notes == ["a:Paid:3", "b:Shipped:1", "c:Shipped:2"]


async def test_the_items_of_a_map_share_the_messages(harness):
    strategy = named()
    each = strategy.map(
        "each",
        in_a_row(Paid, Shipped),
        over=lambda _: [Order(), Order()],
        into=lambda state, items: state.notes.extend(n[-1] for each in items for n in each.notes),
    )
    strategy.chain(START, each, END)
    run = await harness.start(strategy, {})
    for message in ({"parcel": "1"}, {"parcel": "2"}, {"payment": "3"}, {"payment": "4"}):
        await run.send(message)
    assert (await run.result()).notes == ["3", "1", "4", "2"]


@pytest.mark.parametrize(
    ("kinds", "notes"),
    [
        ((Approved, Denied), ["n0:Approved:b", "n1:Denied:a"]),
        ((Approved | Denied,) * 2, ["n0:Denied:a", "n1:Approved:b"]),
        ((Union[Approved, Denied],) * 2, ["n0:Denied:a", "n1:Approved:b"]),  # noqa: UP007
    ],
)
async def test_a_declared_class_name_decides_between_look_alikes(harness, kinds, notes):
    run = await harness.start(in_a_row(*kinds), {})
    signal(harness, run, "send", message={"who": "a"}, type="Denied")
    signal(harness, run, "send", message={"who": "b"}, type="SomeSubclass")
    assert (await run.result()).notes == notes


async def test_a_discriminator_chooses(harness):
    class Cat(BaseModel):
        kind: Literal["cat"] = "cat"

    class Dog(BaseModel):
        kind: Literal["dog"] = "dog"

    run = await harness.start(in_a_row(Annotated[Cat | Dog, Field(discriminator="kind")]), {})
    signal(harness, run, "send", message={})
    await run.send({"kind": "dog"})
    assert (await run.result()).notes == ["n0:Dog:dog"]


async def test_a_union_holds_only_models(harness):
    with pytest.raises(DefinitionError, match="message type of 'n0'"):
        harness.deploy(in_a_row(Paid | None))


async def test_a_validator_that_breaks_on_another_type_does_not_block(harness):
    class Careless(Paid):
        @model_validator(mode="before")
        @classmethod
        def tidy(cls, given):
            return {"payment": given["payment"].strip()}

    run = await harness.start(in_a_row(Careless, Shipped), {})
    await run.send({"parcel": "1"})
    await run.send({"payment": "2"})
    assert (await run.result()).notes == ["n0:Careless:2", "n1:Shipped:1"]


@pytest.mark.parametrize("version", [1, 2])
async def test_a_deploy_lets_another_node_take_a_waiting_message(harness, version):
    run = await harness.start(in_a_row(Paid, Paid, Shipped), {})
    await run.send({"parcel": "1"})
    await run.wait()
    harness.deploy(in_a_row(Paid, Shipped, Shipped, version=version))
    await run.send({"payment": "2"})
    await run.wait()
    assert "n1:Shipped:1" in (await run.state()).notes


@pytest.mark.parametrize("moves", [0, 1, 2])
async def test_a_run_of_format_1_keeps_it_once_a_worker_is_to_upgrade_it(harness, moves):
    """After one move its delivery is scheduled, and after two it has been refused unseen."""
    write_format(harness, 1)
    run = await harness.start(in_a_row(Paid, Shipped), {})
    await run.wait()
    signal(harness, run, "send", message={"parcel": "1"})
    for _ in range(moves):
        await harness._move()
    upgrade_workers(harness)
    await run.send({"payment": "2"})
    assert (await run.result()).notes == ["n0:Paid:2", "n1:Shipped:1"]


async def test_format_1_refuses_a_type_as_any_unknown_key(harness):
    write_format(harness, 1)
    run = await harness.start(in_a_row(Paid), {})
    for key in ("type", "kind"):
        signal(harness, run, "send", id=key, message={"payment": "1"}, **{key: None})
    await run.wait()
    verdicts = machine_run(harness, run).verdicts
    assert verdicts["type"].reason == verdicts["kind"].reason.replace("kind", "type")
