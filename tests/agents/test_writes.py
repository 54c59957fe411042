"""What tools write to the state. The model is scripted."""

from datetime import date
from typing import Annotated

import pytest
from pydantic import BaseModel, field_validator

from perdure import END, DefinitionError, Merge, Message, ToolError, tool
from perdure.standin import calls
from perdure.testing import migrate_everywhere
from perdure_strategies.agents.calls import NO_RESULT
from tests.agents.scripts import HELP, agent, turns


class Shop(BaseModel):
    messages: list[Message] = []
    cart: list[str] = []
    cents: Annotated[int, Merge.sum] = 0
    address: str = ""
    due: date | None = None
    label: bytes = b""
    note: str = ""

    @field_validator("note")
    @classmethod
    def signed(cls, note):
        return f"{note} (signed)"


@tool(writes=["cart", "cents"])
def add(item: str, state: Shop) -> str:
    state.cart.append(item)
    state.cents += 100
    if item == "gun":
        raise ToolError("Not sold here.")
    return "Added."


@tool(writes=["address"])
def ship_to(address: str, state: Shop) -> None:
    state.address = address


@tool.effect(approval=True)
def pay() -> str:
    return "Paid."


def shop(*tools, **options):
    return agent("shop", *tools, state=Shop, **options)


async def test_the_writes_of_one_reply_merge_in_the_order_of_its_calls(harness):
    items = [("add", {"item": item}) for item in ("tea", "gun", "tea", "milk")]
    harness.model = turns(calls(*items), calls(("add", {"item": "jam"})), "Done.")
    harness.crash(at="support/tools/add")
    final = await (await harness.start(shop(add), HELP)).result()
    assert (final.cart, final.cents) == (["tea", "tea", "milk", "jam"], 400)


async def test_a_written_value_keeps_its_type_and_is_validated_once(harness):
    @tool(writes=["due", "label", "note"])
    async def book(state: Shop) -> None:
        state.due, state.label, state.note = date(2027, 1, 2), b"\xff\x00", "fragile"

    harness.model = turns(calls(("book", {}), ("add", {"item": "tea"})), "Done.")
    final = await (await harness.start(shop(book, add), HELP)).result()
    assert (final.due, final.label) == (date(2027, 1, 2), b"\xff\x00")
    assert final.note == "fragile (signed)"


@pytest.mark.parametrize("declared", [[], ["address"]])
async def test_a_write_that_is_not_declared_is_dropped_with_a_warning(harness, caplog, declared):
    @tool(writes=declared)
    def careless(state: Shop) -> None:
        state.cart.append("tea")
        state.cents = object()

    harness.model = turns(calls(("careless", {})), "Done.")
    final = await (await harness.start(shop(careless), HELP)).result()
    assert (final.cart, final.cents) == ([], 0)
    assert [message.split("'")[1::2][:2] for message in caplog.messages] == [
        ["careless", "cart"],
        ["careless", "cents"],
    ]


async def test_calls_that_clash_block_the_run_until_the_model_is_asked_again(harness):
    both = calls(("ship_to", {"address": "Oslo"}), ("ship_to", {"address": "Rome"}))
    harness.model = turns(both, "Done.")
    run = await harness.start(shop(ship_to), HELP, id="r")
    reason = (await run.wait()).reason
    assert "'support/tools[0]/ship_to' and 'support/tools[1]/ship_to' both changed" in reason
    assert "`perdure rollback r --to support/model`" in reason

    harness.model = turns(calls(("ship_to", {"address": "Rome"})), "Done.")
    assert (await run.rollback("support/model")).accepted
    assert (await run.result()).address == "Rome"


async def test_a_reconcile_may_write_what_its_effect_would_have(harness):
    def find(state: Shop):
        state.address = "found"
        return "Booked."

    @tool.effect(writes=["address"], reconcile=find)
    def book(state: Shop) -> str:
        state.address = "booked"
        return "Booked."

    harness.model = turns(calls(("book", {})), "Done.")
    harness.crash(at="support/tools/book")
    assert (await (await harness.start(shop(book), HELP)).result()).address == "found"


@pytest.mark.parametrize("clash", [False, True])
async def test_finished_calls_keep_their_results_and_writes_past_an_error_edge(harness, clash):
    @tool(retries=0)
    def crash() -> None:
        raise KeyError

    strategy = shop(add, ship_to, crash, pay)
    strategy.edge("support", END, on="error")
    wanted = [("ship_to", {"address": city}) for city in ["Oslo", "Rome"] * clash]
    harness.model = turns(calls(("add", {"item": "tea"}), *wanted, ("crash", {}), ("pay", {})))
    final = await (await harness.start(strategy, HELP)).result()
    told = [] if clash else ["Added.", f"Error: {NO_RESULT}", f"Error: {NO_RESULT}"]
    assert [message.text for message in final.messages[2:]] == told
    assert final.cart == ([] if clash else ["tea"])


async def test_writes_that_clash_after_an_effect_block_the_run_despite_an_error_edge(harness):
    strategy = shop(tool.effect(ship_to.function, writes=["address"]))
    strategy.edge("support", END, on="error")
    harness.model = turns(calls(*(("ship_to", {"address": city}) for city in ("Oslo", "Rome"))))
    assert "both changed 'address'" in (await (await harness.start(strategy, HELP)).wait()).reason


async def test_one_call_at_a_time_sees_the_writes_before_it(harness):
    paid = []

    @tool.effect(writes=["cart"])
    def refund(state: Shop) -> None:
        if "refund" in state.cart:
            raise ToolError("Already refunded.")
        paid.append(1)
        state.cart.append("refund")

    harness.model = turns(calls(*[("refund", {})] * 2, ("pay", {})), calls(("refund", {})), "Done.")
    final = await (await harness.start(shop(refund, pay, concurrency=1), HELP)).result()
    told = [message.text for message in final.messages if message.role == "tool"]
    assert [text.endswith("Call again.") for text in told] == [False, True, True, False]
    assert (paid, told[3]) == ([1], "Error: Already refunded.")


@pytest.mark.parametrize("version", [1, 2])
async def test_a_kept_effect_adds_to_a_total_that_has_changed_since(harness, version):
    tools = tool.effect(add.function, writes=["cart", "cents"]), pay
    harness.model = turns(calls(("add", {"item": "tea"}), ("pay", {})), "Done.")
    run = await harness.start(shop(*tools), HELP)
    await run.wait()
    await run.rollback("support/tools", keep=["support/tools/add"], set={"cents": 5, "cart": ["a"]})
    await run.wait()
    harness.deploy(shop(*tools, version=version))
    await run.approve()
    final = await run.result()
    assert (final.cents, final.cart) == (105, ["a", "tea"])


async def test_a_kept_write_does_not_land_on_a_row_that_has_taken_its_place(harness):
    @tool.effect(writes=["cart"])
    def refund(state: Shop) -> None:
        state.cart[0] = "refunded"

    harness.model = turns(calls(("refund", {})), "Done.")
    run = await harness.start(shop(refund), {**HELP, "cart": ["B"]})
    await run.result()
    await run.rollback("support/tools", keep=["support/tools/refund"], set={"cart": ["A", "B"]})
    assert "no longer fits the state" in (await run.wait()).reason


class Counted(Shop):
    count: int = 0


@pytest.mark.parametrize(("field", "derive"), [("address", ", ".join), ("count", len)])
async def test_check_refuses_a_converter_that_entangles_waiting_writes(harness, field, derive):
    harness.model = turns(calls(("add", {"item": "tea"}), ("add", {"item": "jam"}), ("pay", {})))
    await (await harness.start(shop(add, pay), HELP)).wait()
    new = agent("shop", tool(lambda item: None, name="add"), pay, state=Counted, version=2)
    new.migration(from_version=1)(lambda old: old | {field: derive(old["cart"])})
    [run] = (await harness.check(new)).runs
    assert (run.verdict, f"values for '{field}' could not" in run.reason) == ("blocked", True)


class InEuros(BaseModel):
    messages: list[Message] = []
    basket: list[str] = []
    euros: Annotated[int, Merge.sum] = 0


def shop_in_euros(*more):
    @tool(writes=["basket", "euros"])
    def add(item: str, state: InEuros) -> str:
        state.basket.append(item.upper())
        state.euros += 1
        return "Added."

    new = agent("shop", add, pay, *more, state=InEuros, version=2)

    @new.migration(from_version=1)
    def convert(old):
        basket = [item.upper() for item in old["cart"]]
        return {"messages": old["messages"], "basket": basket, "euros": old["cents"] // 100}

    return new


async def test_writes_that_wait_for_another_call_are_migrated_with_the_state():
    async def scenario(harness):
        wanted = [("add", {"item": "tea"}), ("pay", {}), ("add", {"item": "jam"})]
        harness.model = turns(calls(*wanted), "Done.")
        harness.deploy(old := shop(add, pay))
        await harness.start(old, {**HELP, "cart": ["egg"], "cents": 500}, id="r")
        run = harness.run("r")
        await run.wait()
        await run.approve()
        final = await run.result()
        return final.get("basket"), final.get("euros")

    drill = await migrate_everywhere(scenario, to=shop_in_euros())
    assert drill.outcome == (["EGG", "TEA", "JAM"], 7)


async def test_a_kept_effect_writes_again_unless_its_writes_are_of_an_older_version(harness):
    booked = []

    def booking(state_class, field):
        @tool.effect(writes=[field])
        def book(state: state_class) -> None:
            booked.append(1)
            getattr(state, field).append("room")

        return book

    harness.model = turns(calls(("book", {})), "Done.")
    run = await harness.start(shop(add, pay, booking(Shop, "cart")), HELP, id="r")
    await run.result()
    await run.rollback("support/tools", keep=["support/tools/book"])
    assert (await run.result()).cart == ["room"]

    harness.deploy(shop_in_euros(booking(InEuros, "basket")))
    await run.rollback("support/tools", keep=["support/tools/book"])
    assert "is of an older version" in (await run.wait()).reason
    assert booked == [1]


@pytest.mark.parametrize(
    ("function", "writes", "problem"),
    [
        (add.function, ["kart"], "writes= names kart, which is not a field of Shop"),
        (add.function, ["messages"], "cannot write 'messages'"),
        (pay.function, ["cart"], "writes= needs a parameter for the state"),
    ],
)
async def test_writes_that_could_not_be_kept_are_refused(harness, function, writes, problem):
    with pytest.raises(DefinitionError, match=problem):
        harness.deploy(shop(tool(function, writes=writes)))
