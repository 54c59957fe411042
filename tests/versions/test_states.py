"""The state changes under a run, and with it what a person was shown."""

from datetime import timedelta

import pytest
from pydantic import BaseModel

from perdure import RunRejected
from tests.versions.building import Cents, Order, to_cents
from tests.versions.driving import finished, moved, parked, refusal


class Line(BaseModel):
    sku: str
    price: int = 0


class Cart(Order):
    lines: dict[str, list[Line]] = {}
    note: str | None = None


class CentsLine(BaseModel):
    sku: str
    cents: int = 0


class CentsCart(Order):
    lines: dict[str, list[CentsLine]] = {}


async def test_a_field_at_any_depth_is_never_dropped(harness, world):
    lines = {"eu": [{"sku": f"s{n}", "price": n} for n in range(2000)]}  # So it is in the store.
    run = await parked(harness, world.graph(1, "ask?", state=Cart), {"lines": lines})
    new = world.graph(2, "ask?", state=CentsCart)
    assert "field 'lines.eu.0.price' holds a value" in await refusal(harness, new)

    @new.migration(from_version=1)
    def convert(old):
        for line in old["lines"]["eu"]:
            line["cents"] = line.pop("price") * 100
        return old

    await moved(harness, new)
    assert (await finished(run))["lines"]["eu"][-1] == {"sku": "s1999", "cents": 199_900}


async def test_a_new_field_with_a_default_and_a_removed_empty_one_need_no_migration(harness, world):
    class Noted(Order):
        note: str | None = None

    class Tagged(Order):
        tag: str = "none"

    run = await parked(harness, world.graph(1, "ask?", state=Noted))
    await moved(harness, world.graph(2, "ask?", state=Tagged))
    assert await finished(run) == {"amount": 5, "big": False, "trail": [], "tag": "none"}


@pytest.mark.parametrize(
    "converter, cause",
    [
        (lambda old: None, "returned NoneType. It must return the new state as a dict"),
        (lambda old: old, "field 'cents': Field required"),
        (lambda old: {"cents": object()}, "does not fit Cents"),
        (lambda old: exit(3), "raised SystemExit"),
    ],
)
async def test_a_faulty_converter_is_named_with_its_mend(harness, world, converter, cause):
    await parked(harness, world.graph(1, "ask?"))
    new = world.graph(2, "ask?", state=Cents)
    new.migration(from_version=1)(converter)
    assert cause in await refusal(harness, new)


def in_cents(world, *steps, **options):
    ruling = {key: options.pop(key) for key in ("ask_again", "catch_up") if key in options}
    new = world.graph(2, *steps, state=Cents, show=["cents"], **options)
    new.migration(from_version=1, **ruling)(to_cents)
    return new


async def test_a_request_keeps_its_id_its_votes_and_its_deadline(harness, world):
    rules = {"quorum": 2, "expires": timedelta(days=1)}
    run = await parked(harness, world.graph(1, "ask?", "pay!", **rules))
    await run.approve(by="ada")
    [before] = (await run.wait()).approvals
    await harness.advance(timedelta(hours=23))
    await moved(harness, in_cents(world, "ask?", "pay!", **rules))
    [after] = (await run.status()).approvals
    assert (after.id, after.votes, after.shown) == (before.id, ["ada"], {"cents": 500})
    await harness.advance(timedelta(hours=2))
    assert (await run.status()).status == "rejected"


@pytest.mark.parametrize("ask_again", [[], ["ask"]])
async def test_a_yes_that_is_given_holds_unless_the_migration_says_to_ask_again(
    harness, world, ask_again
):
    def hold(graph):
        graph.receive(Order, name="hold")(lambda state, message: None)
        return "hold"

    run = await parked(harness, world.graph(1, "ask?", hold, "pay!"))
    await run.approve()
    await run.wait()
    await moved(harness, in_cents(world, "ask?", hold, "pay!", ask_again=ask_again))
    await run.send({})
    status = await run.wait()
    assert [each.node for each in status.approvals] == ask_again
    assert world.did == ([] if ask_again else ["pay"])
    assert (await finished(run))["trail"] == ["pay"]


async def test_a_migration_with_no_converter_does_not_vouch_for_values_nobody_saw(harness, world):
    run = await parked(harness, world.graph(1, "ask?", "pay!"))
    await run.approve()
    new = world.graph(2, "review?", "pay!", show=["amount", "big"])
    new.migration(from_version=1, nodes={"ask": "review"})
    harness.deploy(new)
    assert [each.shown for each in (await run.wait()).approvals] == [{"amount": 5, "big": False}]


async def test_a_catch_up_that_changes_what_was_shown_asks_again(harness, world):
    def add_fee(state):
        state.cents += 50

    run = await parked(harness, world.graph(1, "ask?", "pay!"))
    await run.approve()
    harness.deploy(in_cents(world, lambda g: g.node(add_fee), "ask?", "pay!", catch_up=["add_fee"]))
    assert ([a.shown for a in (await run.wait()).approvals], world.did) == ([{"cents": 550}], [])


async def test_an_edit_in_the_old_unit_is_never_applied_to_the_new_state(harness, world):
    run = await parked(harness, world.graph(1, "ask?", "pay!", editable=["amount"]))
    new = world.graph(2, "ask?", "pay!", editable=["amount"])
    new.migration(from_version=1)(lambda old: {**old, "amount": old["amount"] * 100})
    harness.deploy(new)
    verdict = await run.approve(edit={"amount": 3})
    assert (verdict.outcome, "void" in verdict.reason) == ("refused", True)
    assert [each.shown for each in (await run.wait()).approvals] == [{"amount": 500}]


async def test_a_no_stays_a_no_whatever_the_question_becomes(harness, world):
    run = await parked(harness, world.graph(1, "ask?", "pay!"))
    await run.reject(by="ada")
    removed = world.graph(2, "pay!")
    removed.migration(from_version=1, nodes={"ask": "pay"})
    assert "it was rejected, and that would be forgotten" in await refusal(harness, removed)
    harness.deploy(world.graph(2, "ask?", "pay!", question="Really?"))
    with pytest.raises(RunRejected, match="by ada"):
        await run.result()


async def test_a_node_reads_a_carried_decision_under_the_approvals_new_name(harness, world):
    def note(state, ctx):
        state.trail.append(ctx.decision.node)

    run = await parked(harness, world.graph(1, "ask?"))
    await run.approve()
    new = world.graph(2, "review?", lambda graph: graph.node(note))
    new.migration(from_version=1, nodes={"ask": "review"})
    harness.deploy(new)
    assert (await run.result())["trail"] == ["review"]


async def test_an_input_for_the_old_version_is_converted_when_a_new_worker_takes_it(harness, world):
    run = await harness.start(world.graph(1, "pay!"), {"amount": 7})
    new = in_cents(world, "pay!")
    [checked] = (await harness.check(new)).runs
    assert (checked.verdict, checked.version) == ("migrates", None)
    assert "field 'cents'" in await refusal(harness, world.graph(2, "pay!", state=Cents))
    harness.deploy(new)
    assert (await harness.run(run.id).result())["cents"] == 700
